"""Which variant of a kernel a launch gets. Launches that allow the same accesses share one."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from treadle.abi.scale import USUAL_SCALE, Scale
from treadle.analysis.accesses import AccessAnalysis
from treadle.analysis.integers.alignment import Claim
from treadle.analysis.integers.bounds import MAX_GRID
from treadle.analysis.integers.claims import LaunchTest, ordinary_launch
from treadle.analysis.integers.dividends import claims_on_dividends
from treadle.analysis.row_lengths import measured_parameters, parts_of
from treadle.compiler.scales import Scales
from treadle.ir import Function
from treadle.ir.records import Access

Values = Mapping[int, int] | Sequence[int]  # of the parameters, by position


class Widths(NamedTuple):
    row_parts: tuple[int, ...]  # for each parameter that bounds a long row: see `row_lengths.value_range`
    accesses: tuple[Access, ...]
    coarsened: bool = False  # whether those are the accesses of the kernel whose loops' trips are merged
    scale: Scale = USUAL_SCALE
    unsigned: tuple[int, ...] = ()  # the positions of the `signed_divisions` whose dividends are never negative


class Coarse(NamedTuple):
    """The kernel with its loops' trips merged, and the test that a launch must pass to get it."""

    function: Function
    test: LaunchTest


class Variants:
    """Those for launches in which these powers of two divide the parameters (in bytes, for a pointer).

    `by_program` lets a launch prove its claims by working out the scalars of each of its programs.
    """

    def __init__(
        self,
        function: Function,
        coarse: Coarse | None,
        divisors: Sequence[int],
        scales: Scales,
        unspecialised: Container[int] = (),
        by_program: bool = False,
    ) -> None:
        self._plain = self._usual = _WidthsOfOneFunction(function, divisors, unspecialised, by_program)
        self.scales = scales
        self._trips: LaunchTest | None = None
        if coarse:
            merged = _WidthsOfOneFunction(coarse.function, divisors, unspecialised, by_program, coarsened=True)
            pairs = zip(merged.choose(None, None).accesses, self._plain.choose(None, None).accesses, strict=True)
            if all(ours.copied >= plain.copied for ours, plain in pairs):  # a hint about one trip may be lost
                self._usual, self._trips = merged, coarse.test
        tests = [test for test in (self._plain.test, self._usual.test, self._trips, scales.trips) if test]
        tested = {at for test in tests for at in test.positions}
        self.positions = tuple(sorted(tested | self._plain.measured | self._usual.measured))
        self.reads_grid = any(test.reads_grid for test in tests)

    def choose(self, values: Values | None = None, grid: Sequence[int] | None = None) -> Widths:
        """Only the values at `positions` are read. Without them or the grid, it is that of an ordinary launch."""
        widths = (self._plain if _refuted(self._trips, values, grid) else self._usual).choose(values, grid)
        return widths._replace(scale=self.scales.of(values, grid))

    def choose_of_two(self, values: Values | None, grid: Sequence[int] | None) -> Widths:
        """That of an ordinary launch of its scale if that is right for this one, and else the narrowest."""
        own, ordinary = self.choose(values, grid), self.choose()
        ordinary = ordinary._replace(scale=own.scale)
        return ordinary if own._replace(row_parts=ordinary.row_parts) == ordinary else self.narrowest

    def for_any_launch(self, max_grid: Sequence[int]) -> Widths:
        """The one that is right whatever the values are, in any grid that is no larger than this."""
        may_fail = self._trips and self._trips.unproved_within(max_grid)
        return (self._plain if may_fail else self._usual).for_any_launch(max_grid)

    @cached_property
    def narrowest(self) -> Widths:
        return self.for_any_launch([MAX_GRID[0]] * 3)


def _refuted(test: LaunchTest | None, values: Values | None, grid: Sequence[int] | None) -> frozenset[Claim]:
    if test is None or values is None or (grid is None and test.reads_grid):
        return frozenset()
    return test.refuted(values, grid or (1, 1, 1))


class _WidthsOfOneFunction:
    def __init__(
        self,
        function: Function,
        divisors: Sequence[int],
        unspecialised: Container[int],
        by_program: bool,
        coarsened: bool = False,
    ) -> None:
        self._analysis, self._coarsened = AccessAnalysis(function, divisors), coarsened
        self._rows = measured_parameters(function)
        self.measured = {at for at, _ in self._rows if at not in unspecialised}
        certain, asked = self._analysis.decide(lambda claim: False)
        hoped, claims = self._claims_that_help(function, certain, by_program) if asked else (certain, [])
        self._accesses = {frozenset[Claim](): hoped}  # by the claims that a launch fails to prove
        self._dividends = claims_on_dividends(function)
        claims = list(dict.fromkeys([*claims, *self._dividends.values()]))
        self.test = LaunchTest(function, claims, by_program) if claims else None

    def _claims_that_help(
        self, function: Function, certain: tuple[Access, ...], by_program: bool
    ) -> tuple[tuple[Access, ...], list[Claim]]:
        ordinary = ordinary_launch(function, by_program)

        def is_likely(claim: Claim) -> bool:
            return claim.need.is_met(claim.value, ordinary[claim.value])

        hoped, asked = self._analysis.decide(is_likely)
        return hoped, list(filter(is_likely, asked)) if hoped != certain else []

    def choose(self, values: Values | None, grid: Sequence[int] | None) -> Widths:
        parts = tuple(
            parts_of(values[at], step) if values is not None and at in self.measured else 0 for at, step in self._rows
        )
        return self._without(_refuted(self.test, values, grid), parts)

    def for_any_launch(self, max_grid: Sequence[int]) -> Widths:
        refuted = self.test.unproved_within(max_grid) if self.test else frozenset()
        return self._without(refuted, (0,) * len(self._rows))

    def _without(self, refuted: frozenset[Claim], row_parts: tuple[int, ...]) -> Widths:
        unsigned = tuple(at for at, claim in self._dividends.items() if claim not in refuted)
        return Widths(row_parts, self._accesses_without(refuted), self._coarsened, unsigned=unsigned)

    def _accesses_without(self, refuted: frozenset[Claim]) -> tuple[Access, ...]:
        if self.test and refuted not in self._accesses:
            proved = set(self.test.claims) - refuted
            self._accesses[refuted], _ = self._analysis.decide(proved.__contains__)
        return self._accesses[refuted]
