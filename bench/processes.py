"""Whole programs, each in a process of its own, so that its peak memory can be told."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from page import table

QUANTIZE = """
import json, sys, time, numpy, narrowcast
x = numpy.random.default_rng(0).standard_normal((int(sys.argv[1]), 4096), numpy.float32)
y = numpy.empty_like(x)
for number in range(9):
    start = time.perf_counter()
    narrowcast.quantize(x, "mxfp8", out=y)
    print(json.dumps({"step": number + 1, "seconds": time.perf_counter() - start}))
"""
# A child's peak starts from its parent's size, so a small process stands between.
MEASURED = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


@dataclass
class Run:
    output: str
    seconds: float
    mebibytes: float

    def steps(self) -> list[float]:
        lines = map(json.loads, self.output.splitlines())
        return [line["seconds"] for line in lines if "step" in line]

    def usual_step(self) -> float:
        return median(self.steps()[1:])


def run(*command: object, **variables: str) -> Run:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", MEASURED, *map(str, command)],
        env=os.environ | variables,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed: {done.stderr}")
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    return Run(output, time.perf_counter() - start, int(peak) / 1024)


def train(build: Path, *options: object, **variables: str) -> Run:
    return run(build / "bin/narrowcast", "train", "--json", *options, **variables)


def _stores(build: Path, folder: Path, count: int) -> tuple[Run, Run]:
    """Imports that many results, and then starts a program that looks its problems up."""
    program, store = build / "bin/narrowcast", {"NARROWCAST_STORE": str(folder / f"{count}.sqlite")}
    train(build, "--steps", 1, **store)
    export = json.loads(run(program, "store", "export", **store).output)
    sample = export["results"][0]
    export["results"] = [sample | {"problem": f"{sample['problem']} #{i}"} for i in range(count)]
    (folder / "export.json").write_text(json.dumps(export))
    imported = run(program, "store", "import", folder / "export.json", **store)
    return imported, train(build, "--steps", 1, **store)


def scaling(build: Path) -> str:
    casts = [run(sys.executable, "-c", QUANTIZE, rows) for rows in (4096, 40960)]
    for batch in (16, 160):  # tunes
        train(build, "--steps", 1, "--batch", batch)
    batches = [train(build, "--steps", 9, "--batch", batch) for batch in (16, 160)]
    with tempfile.TemporaryDirectory() as folder:
        imports, starts = zip(*(_stores(build, Path(folder), n) for n in (500, 5000)), strict=True)
    cases = [
        ("`quantize` to `mxfp8`, 4096 and 40960 rows of 4096", casts, Run.usual_step),
        ("A step of `tiny`, batches of 16 and 160", batches, Run.usual_step),
        ("`store import`, 500 and 5000 results", imports, lambda r: r.seconds),
        ("The first step of `tiny`, with those stores", starts, lambda r: r.steps()[0]),
    ]
    rows = [
        [
            name,
            " and ".join(f"{seconds(r) * 1e3:.0f}" for r in pair),
            " and ".join(f"{r.mebibytes:.0f}" for r in pair),
        ]
        for name, pair, seconds in cases
    ]
    return table(["Work", "Time, ms", "Peak memory, MiB"], rows)


def tuner(build: Path) -> str:
    return run(build / "bin/narrowcast_bench_tuning").output


def grouped(build: Path) -> str:
    return run(build / "bin/narrowcast_bench_grouped").output
