"""Works out the scale of a launch, from its grid and its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle.abi.scale import FEW_TRIPS, USUAL_SCALE, Scale, scale_of
from treadle.analysis.flow import Flow
from treadle.analysis.integers.alignment import Claim
from treadle.analysis.integers.claims import LaunchTest
from treadle.analysis.integers.strides import Need
from treadle.analysis.queries import blocks_in, holds_dot, is_innermost_loop
from treadle.analysis.trips import fixed_trips
from treadle.ir import Block, Builder, Function, Op


class Scales(NamedTuple):
    """Of one kernel's launches on one target."""

    sms: int  # of the target's usual card, so that a variant does not depend on the machine that compiles it
    few_trips: LaunchTest | None
    axes: frozenset[int]  # along which programs can differ, and the first
    expected_programs: int = 0  # which then stand for every launch's

    def of(self, values: Mapping[int, int] | Sequence[int] | None, grid: Sequence[int] | None) -> Scale:
        if self.expected_programs:
            return scale_of((self.expected_programs, 1, 1), self.sms, has_few_trips=False)
        if grid is None:
            return USUAL_SCALE
        has_few_trips = self.few_trips is not None and values is not None and not self.few_trips.refuted(values, grid)
        scale = scale_of(tuple(grid), self.sms, has_few_trips)
        return scale if scale.long_axis in self.axes else scale._replace(long_axis=0)


def axes_of(function: Function) -> frozenset[int]:
    return frozenset({0, *(op.attrs["axis"] for op in function.walk() if op.opcode == "program_id")})


def _is_open(op: Op) -> bool:
    return op.opcode == "for" and holds_dot(op) and is_innermost_loop(op) and not fixed_trips(op)


def few_trips_test(function: Function) -> LaunchTest | None:
    """For the loops with dots whose trips are not fixed. None if there are none, or if some trips are in memory."""
    counts = [op.operands[1] for op in function.walk() if _is_open(op)]
    if not counts or any(value.made_by("load") for value in Flow(function.body).upstream(counts)):
        return None
    tested, claims = function.clone(), []
    for block in list(blocks_in(tested.body)):
        builder = Builder(Block())
        for op in block.ops:
            if _is_open(op):
                trips = op.operands[1]
                claims.append(Claim(builder.emit("lt", trips, builder.const(FEW_TRIPS, trips.dtype)), Need.TRUE))
            builder.block.ops.append(op)
        block.ops = builder.block.ops
    return LaunchTest(tested, claims)
