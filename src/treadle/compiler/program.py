"""A kernel's tile IR, from which its variants are built."""

from __future__ import annotations

import gc
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

from treadle.abi.binary import Binary
from treadle.abi.options import Options
from treadle.analysis.accesses import apply_widths
from treadle.analysis.row_lengths import measured_parameters, value_range
from treadle.compiler.variants import Variants, Widths
from treadle.ir import Function
from treadle.passes.prepare import name_printing_programs, prepare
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
    """One kernel for one signature and one set of constexprs."""

    def __init__(self, function: Function, options: Options) -> None:
        self.function, self.options = function.clone(), options
        prepare(self.function, options.enable_fp_fusion)

    def variants(self, divisors: Sequence[int], unspecialised: Container[int] = ()) -> Variants:
        return Variants(self.function, divisors, unspecialised)

    def specialised(self, widths: Widths) -> Function:
        function = self.function.clone()
        function.ranges = {
            position: value_range(function.params[position], step, parts)
            for (position, step), parts in zip(measured_parameters(function), widths.row_parts, strict=True)
        }
        apply_widths(function, widths.accesses)
        name_printing_programs(function)
        return function

    def compile(self, target: str, widths: Widths, cautious: bool = False) -> Binary:
        """A `cautious` variant asks nothing of a launch: it has no tensor maps and no disjoint pairs."""
        from treadle.compiler.pipeline import Compilation

        function = self.specialised(widths)
        function.name = target_named(target).entry_name(function.name)
        with _collector_paused():
            return Compilation(function, target_named(target), self.options, cautious).run()
