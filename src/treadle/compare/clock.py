"""How long kernels take on the GPU."""

from __future__ import annotations

from collections.abc import Callable
from statistics import median
from typing import Any

from treadle.runtime.tuning import timing

_ROUNDS = 3


def microseconds(prepare: Callable[[], object], *launches: Callable[[], object]) -> list[float]:
    """The median time of each, with L2 emptied. They take turns, so that a drifting clock treats all alike."""
    times: list[list[float]] = [[] for _ in launches]
    for _ in range(_ROUNDS):
        for launch, own in zip(launches, times, strict=True):
            work: Any = timing.Prepared(prepare, launch)
            own += timing.do_bench(work, warmup=1, rep=4, return_mode="all")
    return [1000 * median(own) for own in times]
