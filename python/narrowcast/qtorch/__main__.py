"""Runs an unchanged QPyTorch program on narrowcast."""

import os
import runpy
import sys

from narrowcast.qtorch._install import STAND_IN_FOLDER, install

_USAGE = """\
usage: python -m narrowcast.qtorch (SCRIPT | -m MODULE) [ARGUMENTS...]

Runs a program in which `import qtorch` gives narrowcast.qtorch.

example: python -m narrowcast.qtorch train.py --epochs 10"""


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    is_module = arguments[:1] == ["-m"]
    words = arguments[1:] if is_module else arguments
    if not words:
        print(_USAGE, file=sys.stderr)
        return 2
    if not is_module and not os.path.exists(words[0]):
        print(f"narrowcast.qtorch: there is no script {words[0]!r}", file=sys.stderr)
        return 2
    if not is_module and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))
    install()
    # For the interpreters that the program starts, as torchrun does.
    folders = STAND_IN_FOLDER, os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    sys.argv = words
    if is_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
