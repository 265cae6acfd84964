"""Tells the launches by which a tuner times configurations from the program's own."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, Literal

from treadle.runtime import Autotuner
from treadle.runtime.launch.dispatch import forget_launches

Purpose = Literal["configuration", "choice"]

timing: ContextVar[Purpose | None] = ContextVar("timing", default=None)
"""Whether this thread is timing a configuration of one kernel, or a choice among kernels."""


def watch_treadles() -> None:
    _watch(Autotuner, "_bench", "configuration")


def watch_inductors() -> None:
    """As far as Inductor has been imported."""
    if heuristics := sys.modules.get("torch._inductor.runtime.triton_heuristics"):
        _watch(heuristics.CachingAutotuner, "bench", "configuration")
    if benchmarking := sys.modules.get("torch._inductor.runtime.benchmarking"):
        for name in "benchmark", "benchmark_cpu", "benchmark_gpu":
            _watch(type(benchmarking.benchmarker), name, "choice")


def _watch(owner: type, name: str, purpose: Purpose) -> None:
    method: Callable[..., Any] = getattr(owner, name)
    if hasattr(method, "is_watched"):
        return

    @wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        token = timing.set(timing.get() or purpose)
        try:
            return method(*args, **kwargs)
        finally:
            timing.reset(token)
            forget_launches()  # timed runs take the shortcut, or the tuner would time the host; the program's must not

    vars(watched)["is_watched"] = True
    setattr(owner, name, watched)
