"""The `narrowcast` command line."""

import os
import signal
import sys

from narrowcast import _core


def main() -> int:
    # Python's handlers would wait for the command to return.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # `tune` starts its workers so. With -m they would import from the working directory.
    start = f"import sys; sys.path[:] = {sys.path!a}; import narrowcast.__main__ as program; "
    program = [sys.executable, "-c", start + "sys.exit(program.main())"]
    return _core.run_command([*map(os.fsencode, sys.argv[1:])], [*map(os.fsencode, program)])


if __name__ == "__main__":
    sys.exit(main())
