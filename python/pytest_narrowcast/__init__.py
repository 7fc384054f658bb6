"""`pytest --pin-devices`: each worker keeps to one device of those that the job was given.

pytest loads this in every project, so it stands outside the `narrowcast` package. It asks the
command line for the choice, and the process under test loads no native code of ours.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pytest

# "index count", from the controller to a worker. xdist's own numbers are never reused.
_SEAT = "NARROWCAST_PYTEST_SEAT"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("narrowcast")
    group.addoption(
        "--pin-devices",
        action="store_true",
        help="Confine each worker to one GPU of the job's own, or to its part of the CPUs",
    )
    group.addoption(
        "--pin-vendor",
        metavar="VENDOR",
        help="amd, nvidia, metax or cpu; by default this host's GPUs, else the CPU",
    )


def _choose(vendor: str | None, *arguments: str) -> Any:
    start = f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; import runpy; "
    start += "runpy.run_module('narrowcast', run_name='__main__')"
    words = ["pin", "--json", *arguments, *(["--vendor", vendor] if vendor else [])]
    done = subprocess.run(
        [sys.executable, "-c", start, *words], capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        cause = done.stderr.strip().removeprefix("narrowcast: ")
        raise pytest.UsageError(f"--pin-devices: {cause}")
    return json.loads(done.stdout)


def _confine(choice: Any) -> None:
    os.environ.update(choice["env"])
    for thread in os.listdir("/proc/self/task") if choice["cpus"] else []:
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), choice["cpus"])


class _Controller:
    """Gives each new worker the first seat on its host that is free."""

    def __init__(self, header: list[str]) -> None:
        self._header = header
        self._counts: Counter[str] = Counter()
        self._seats: dict[object, tuple[str, int]] = {}

    @staticmethod
    def _host(spec: Any) -> str:
        return str(spec.ssh or spec.socket or spec.via or "").partition(":")[0]

    def pytest_report_header(self) -> list[str]:
        return self._header

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        self._counts = Counter(map(self._host, specs))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        host = self._host(node.gateway.spec)
        index = next(i for i in itertools.count() if (host, i) not in self._seats.values())
        self._seats[node] = host, index
        # `workerinput` would arrive after the first conftest.py.
        seat = f"{index} {self._counts[host]}"
        node.gateway.remote_exec(f"import os; os.environ[{_SEAT!r}] = {seat!r}").waitclose()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._seats.pop(node, None)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    options = early_config.known_args_namespace
    if not options.pin_devices:
        return
    if seat := os.environ.pop(_SEAT, None):
        index, count = seat.split()
        _confine(_choose(options.pin_vendor, "--worker", index, "--workers", count))
        return

    processes = getattr(options, "numprocesses", None)
    if getattr(options, "usepdb", False):  # xdist then starts no workers
        processes = 0
    header = []
    # The workers that --tx names may be on hosts with other devices.
    if processes is not None or not getattr(options, "tx", None):
        # A controller only checks the masks: its workers must inherit them whole.
        choice = _choose(options.pin_vendor)
        if not processes:
            _confine(choice)
        device = "a device for each worker" if processes else choice["device"]
        header = [f"pin-devices: {line}" for line in choice["warnings"]]
        header.append(f"pin-devices: {choice['vendor']}, {device}")
    early_config.pluginmanager.register(_Controller(header))
