"""A kernel's tile IR, from which its variants are built."""

from __future__ import annotations

import gc
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from treadle.abi.binary import Binary
from treadle.abi.contract import Guards
from treadle.abi.options import Options
from treadle.analysis.integers.alignment import Claim
from treadle.analysis.integers.claims import LaunchTest, ordinary_launch
from treadle.analysis.integers.strides import Need
from treadle.compiler import pipeline
from treadle.compiler.driver import Compilation
from treadle.compiler.scales import Scales, axes_of, trips_test
from treadle.compiler.variants import Coarse, Variants, Widths
from treadle.hardware.rates import card_for
from treadle.ir import Function
from treadle.passes.coarsening import coarsenings, condition_of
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

    @cached_property
    def coarse(self) -> Coarse | None:
        """None unless some loop is worth it, and has enough trips in an ordinary launch."""
        entries = self.options.schedule
        is_ruled_out = bool(entries) and not any(entry.allows(coarsened=True) for entry in entries)
        if is_ruled_out or "coarsen" in self.options.without or not coarsenings(self.function, self.options):
            return None
        tested, function = self.function.clone(), self.function.clone()
        claims = [Claim(condition_of(each, tested), Need.TRUE) for each in coarsenings(tested, self.options)]
        ordinary = ordinary_launch(tested)
        pairs = zip(claims, coarsenings(function, self.options), strict=True)
        likely = {claim: each for claim, each in pairs if claim.need.is_met(claim.value, ordinary[claim.value])}
        if not likely:
            return None
        run_passes(function, pipeline.coarsening(list(likely.values())))
        return Coarse(function, LaunchTest(tested, list(likely)))

    @cached_property
    def trips(self) -> LaunchTest | None:
        return trips_test(self.function)

    @cached_property
    def axes(self) -> frozenset[int]:
        return axes_of(self.function)

    def variants(self, target: str, divisors: Sequence[int], unspecialised: Container[int] = ()) -> Variants:
        machine = target_named(target).machine
        # Where tiles pass through registers on their way, longer ones would crowd those.
        coarse = self.coarse if machine.has_async_copies else None
        scales = Scales(card_for(target).processors, self.trips, self.axes, self.options.expected_programs)
        return Variants(self.function, coarse, divisors, scales, unspecialised, by_program=machine.stages_operands)

    def compilation(self, target: str, widths: Widths) -> Compilation:
        function = (self.coarse.function if widths.coarsened and self.coarse else self.function).clone()
        function.name = target_named(target).entry_name(function.name)
        run_passes(function, pipeline.specialisation(widths, self.options))
        return Compilation(function, target_named(target), self.options, widths.scale)

    def compile(self, target: str, widths: Widths, failed: Guards = frozenset()) -> Binary:
        """With guards that have `failed`, it is the fallback variant for the launches that fail those."""
        with _collector_paused():
            return self.compilation(target, widths).binary(failed)
