"""Tokens a second of the `gpt2` model on one rank and on several, each on one core."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

SEQUENCES_PER_PASS = 4
LENGTH = 256


def step_seconds(program: str, ranks: int, batch: int, steps: int, data: Path) -> list[float]:
    command = ["mpirun", "-n", ranks, "--bind-to", "core", "--allow-run-as-root", program, "train"]
    command += ["--model", "gpt2", "--data", data, "--batch", batch, "--seq", LENGTH, "--json"]
    command += ["--micro-batch", SEQUENCES_PER_PASS, "--steps", steps + 1]
    output = subprocess.check_output([str(word) for word in command], text=True)
    lines = [json.loads(line) for line in output.splitlines()]
    # The first step tunes, and touches the memory for the first time.
    return [line["seconds"] for line in lines if line.get("step", 0) > 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bin/narrowcast")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    batch = SEQUENCES_PER_PASS * options.ranks
    rates = []
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data")
        data.write_bytes(random.Random(0).randbytes(20 * LENGTH))
        for ranks in (1, options.ranks):
            seconds = step_seconds(options.program, ranks, batch, options.steps, data)
            rates.append(batch * LENGTH / statistics.median(seconds))
            print(
                f"{ranks} rank(s): {rates[-1]:.0f} tokens/s, {rates[-1] / rates[0]:.2f} times one; "
                f"steps of {min(seconds):.2f} to {max(seconds):.2f} s"
            )


if __name__ == "__main__":
    main()
