"""A kernel's tile IR, from which its variants are built."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from treadle.binary import Binary
from treadle.ir import Function
from treadle.options import Options
from treadle.passes.accesses import access_widths, apply_widths, load_repeats_once
from treadle.passes.prepare import name_printing_programs, prepare
from treadle.passes.row_lengths import measured_parameters, value_range
from treadle.passes.simplify import simplify
from treadle.targets import target_named


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Lowering makes many small objects, and each full collection that they set off walks all of torch's too."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Program:
    """One kernel for one signature and one set of constexprs. The interpreter runs `function`."""

    def __init__(self, function: Function, options: Options) -> None:
        self.function, self.options = function.clone(), options
        prepare(self.function, options.enable_fp_fusion)
        if load_repeats_once(self.function):
            simplify(self.function)
        self.measured = measured_parameters(self.function)

    def access_widths(self, divisors: Sequence[int]) -> tuple[int, ...]:
        """What the accesses may assume, given a power of two up to 16 that divides each parameter.

        A pointer's divisor is in bytes, and -1 stands for an integer that may be negative. After the divisors
        may come the steps of each of `measured` (see `value_range`). Launches with equal answers share one variant.
        """
        count = len(self.function.params)
        parts = tuple(divisors[count:]) or (0,) * len(self.measured)
        return parts + access_widths(self.function, divisors[:count])

    def compile(self, target: str, widths: tuple[int, ...], cautious: bool = False) -> Binary:
        """A `cautious` variant asks nothing of a launch: it has no tensor maps and no disjoint pairs."""
        from treadle.compiler.pipeline import Compilation

        function = self.function.clone()
        function.name = target_named(target).entry_name(function.name)
        function.ranges = {
            position: value_range(function.params[position], step, parts)
            for (position, step), parts in zip(self.measured, widths, strict=False)
        }
        apply_widths(function, widths[len(self.measured) :])
        name_printing_programs(function)
        with _collector_paused():
            return Compilation(function, target_named(target), self.options, cautious).run()
