"""Inductor's own tuner, which times users' kernels too."""

from __future__ import annotations

import functools
import math
from typing import Any

from treadle.runtime.tuning import trials
from treadle.runtime.tuning.snapshots import CannotRestore


def restore_after_trials(heuristics: Any) -> None:
    """Inductor times a user's kernel on the program's own tensors, and copies only those in `restore_value`."""
    tuner = heuristics.CachingAutotuner
    bench, reset = tuner.bench, tuner.reset_to_zero_args

    @functools.wraps(bench)
    def bench_in_trials(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.custom_kernel:  # Inductor knows what its own kernels change
            return bench(self, *args, **kwargs)
        try:
            with trials.Trials():
                return bench(self, *args, **kwargs)
        except CannotRestore as reason:
            trials.warn_not_tuned(self.fn.__name__, reason)
            return math.inf

    @functools.wraps(reset)
    def restore_and_reset(self: Any, *args: Any, **kwargs: Any) -> None:
        """This comes before each trial."""
        if under_way := trials.current.get():
            under_way.restore()
        reset(self, *args, **kwargs)

    tuner.bench, tuner.reset_to_zero_args = bench_in_trials, restore_and_reset
