"""A kernel's tile IR, from which its variants are built."""

from __future__ import annotations

import gc
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

from treadle.abi.binary import Binary
from treadle.abi.contract import Guards
from treadle.abi.options import Options
from treadle.compiler import pipeline
from treadle.compiler.driver import Compilation
from treadle.compiler.variants import Variants, Widths
from treadle.ir import Function
from treadle.passes.manager import observe, run_passes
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


class PreparedKernel:
    """One kernel for one signature and one set of constexprs."""

    def __init__(self, function: Function, options: Options) -> None:
        self.function, self.options = function.clone(), options
        observe(self.function, "front_end")
        run_passes(self.function, pipeline.preparation(options))

    def variants(self, divisors: Sequence[int], unspecialised: Container[int] = ()) -> Variants:
        return Variants(self.function, divisors, unspecialised)

    def compilation(self, target: str, widths: Widths) -> Compilation:
        function = self.function.clone()
        function.name = target_named(target).entry_name(function.name)
        run_passes(function, pipeline.specialisation(widths))
        return Compilation(function, target_named(target), self.options)

    def compile(self, target: str, widths: Widths, failed: Guards = frozenset()) -> Binary:
        """With guards that have `failed`, it is the fallback variant for the launches that fail those."""
        with _collector_paused():
            return self.compilation(target, widths).binary(failed)
