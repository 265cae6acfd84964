"""Works out the scale of a launch, from its grid and its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle.abi.scale import MANY_TRIPS, MOST_TRIPS, USUAL_SCALE, Scale, scale_of
from treadle.analysis.integers.alignment import Claim
from treadle.analysis.integers.claims import LaunchTest
from treadle.analysis.integers.strides import Need
from treadle.analysis.queries import blocks_in
from treadle.analysis.trips import loops_set_by_the_launch
from treadle.ir import Block, Builder, Function


class Scales(NamedTuple):
    """Of one kernel's launches on one target."""

    sms: int  # of the target's usual card, so that a variant does not depend on the machine that compiles it
    trips: LaunchTest | None
    axes: frozenset[int]  # along which programs can differ, and the first
    expected_programs: int = 0  # which then stand for every launch's

    def of(self, values: Mapping[int, int] | Sequence[int] | None, grid: Sequence[int] | None) -> Scale:
        if self.expected_programs:
            return scale_of((self.expected_programs, 1, 1), self.sms)
        if grid is None:
            return USUAL_SCALE
        scale = scale_of(tuple(grid), self.sms, self._class_of_trips(values, grid))
        return scale if scale.long_axis in self.axes else scale._replace(long_axis=0)

    def _class_of_trips(self, values: Mapping[int, int] | Sequence[int] | None, grid: Sequence[int]) -> int:
        if self.trips is None or values is None:
            return MANY_TRIPS
        refuted, claims = self.trips.refuted(values, grid), self.trips.claims
        return sum(not refuted.isdisjoint(claims[at :: len(MOST_TRIPS)]) for at in range(len(MOST_TRIPS)))


def axes_of(function: Function) -> frozenset[int]:
    return frozenset({0, *(op.attrs["axis"] for op in function.walk() if op.opcode == "program_id")})


def trips_test(function: Function) -> LaunchTest | None:
    """Its claims are, loop by loop, that the trips are within each of MOST_TRIPS."""
    tested, claims = function.clone(), []
    loops = loops_set_by_the_launch(tested)
    for block in list(blocks_in(tested.body)):
        builder = Builder(Block())
        for op in block.ops:
            for most in MOST_TRIPS if op in loops else ():
                trips = op.operands[1]
                claims.append(Claim(builder.emit("le", trips, builder.const(most, trips.dtype)), Need.TRUE))
            builder.block.ops.append(op)
        block.ops = builder.block.ops
    return LaunchTest(tested, claims) if claims else None
