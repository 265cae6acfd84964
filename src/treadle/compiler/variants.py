"""Which variant of a kernel a launch gets. Launches that allow the same accesses share one."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from treadle.analysis.accesses import AccessAnalysis
from treadle.analysis.integers.alignment import Claim
from treadle.analysis.integers.claims import LaunchTest, ordinary_launch
from treadle.analysis.row_lengths import measured_parameters, parts_of
from treadle.ir import Function
from treadle.ir.records import Access

Values = Mapping[int, int] | Sequence[int]  # of the parameters, by position


class Widths(NamedTuple):
    row_parts: tuple[int, ...]  # for each parameter that bounds a long row: see `row_lengths.value_range`
    accesses: tuple[Access, ...]


class Variants:
    """Those for launches in which these powers of two divide the parameters (in bytes, for a pointer)."""

    def __init__(self, function: Function, divisors: Sequence[int], unspecialised: Container[int] = ()) -> None:
        self._analysis = AccessAnalysis(function, divisors)
        self._measured, self._unspecialised = measured_parameters(function), unspecialised
        certain, asked = self._analysis.decide(lambda claim: False)
        hoped, claims = self._claims_that_help(function, certain) if asked else (certain, [])
        self.narrowest = Widths((0,) * len(self._measured), certain)  # right whatever the values and the grid are
        self._accesses = {frozenset[Claim](): hoped}  # by the claims that a launch fails to prove
        self._test = LaunchTest(function, claims) if claims else None
        positions = {at for at, _ in self._measured if at not in unspecialised}
        self.positions = tuple(sorted(positions.union(self._test.positions if self._test else ())))
        self.reads_grid = self._test is not None

    def _claims_that_help(
        self, function: Function, certain: tuple[Access, ...]
    ) -> tuple[tuple[Access, ...], list[Claim]]:
        ordinary = ordinary_launch(function)

        def is_likely(claim: Claim) -> bool:
            return claim.need.is_met(claim.value, ordinary[claim.value])

        hoped, asked = self._analysis.decide(is_likely)
        return hoped, list(filter(is_likely, asked)) if hoped != certain else []

    def choose(self, values: Values | None = None, grid: Sequence[int] | None = None) -> Widths:
        """Only the values at `positions` are read. Without them or the grid, it is that of an ordinary launch."""
        parts = tuple(
            0 if values is None or at in self._unspecialised else parts_of(values[at], step)
            for at, step in self._measured
        )
        refuted = frozenset[Claim]()
        if self._test and values is not None and grid is not None:
            refuted = self._test.refuted(values, grid)
        return Widths(parts, self._accesses_without(refuted))

    def choose_of_two(self, values: Values | None, grid: Sequence[int] | None) -> Widths:
        """That of an ordinary launch if it is right for this one, and else the narrowest."""
        ordinary = self.choose()
        return ordinary if self.choose(values, grid).accesses == ordinary.accesses else self.narrowest

    def for_any_launch(self, max_grid: Sequence[int]) -> Widths:
        """The one that is right whatever the values are, in any grid that is no larger than this."""
        refuted = self._test.unproved_within(max_grid) if self._test else frozenset()
        return Widths((0,) * len(self._measured), self._accesses_without(refuted))

    def _accesses_without(self, refuted: frozenset[Claim]) -> tuple[Access, ...]:
        if self._test and refuted not in self._accesses:
            proved = set(self._test.claims) - refuted
            self._accesses[refuted], _ = self._analysis.decide(proved.__contains__)
        return self._accesses[refuted]
