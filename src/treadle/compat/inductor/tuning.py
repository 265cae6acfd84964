"""Inductor's own tuner, which times users' kernels too."""

from __future__ import annotations

import functools
import math
from typing import Any

from treadle.abi.binary import Binary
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


def keep_blocks_of_planned_reductions(heuristics: Any) -> None:
    """Inductor halves a reduction's block, and compiles it again, for as long as it takes more than 32 registers.

    Where the plan has spent registers on loads in flight, it would spend them again on each smaller block.
    """
    tuner = heuristics.CachingAutotuner
    precompile = tuner._precompile_config

    @functools.wraps(precompile)
    def precompile_and_look(self: Any, config: Any) -> Any:
        result = precompile(self, config)
        if _spends_registers_on_loads(result.kernel.binary):
            self.inductor_meta["dynamic_scale_rblock"] = False
        return result

    tuner._precompile_config = precompile_and_look


def _spends_registers_on_loads(binary: Binary | None) -> bool:
    if not binary or not binary.summary:
        return False
    plan = binary.summary.plan
    return plan.grid.packed > 1 or any(loop.batch > 1 for loop in plan.loops)
