"""Timing on a noisy machine: the sides take turns, and each ratio comes from one turn."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import narrowcast as nc

Work = Callable[[], object]


@dataclass
class Side:
    work: Work
    kernel: str = field(default="", kw_only=True)  # as NARROWCAST_KERNEL


def time_in_turns(sides: Mapping[str, Side], turns: int, calls: int = 1) -> dict[str, list[float]]:
    """Returns the seconds of one call of each side, in each turn."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    switches = any(side.kernel for side in sides.values())
    shuffle = random.Random(0).sample
    for turn in range(turns):
        for name in shuffle(list(sides), len(sides)):
            with nc.settings(kernel=sides[name].kernel):
                work = sides[name].work
                if turn == 0 or switches or calls > 1:
                    work()  # tunes, or finds the stored kernel again
                start = time.perf_counter()
                for _ in range(calls):
                    work()
                times[name].append((time.perf_counter() - start) / calls)
    return times


def speed_up(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
