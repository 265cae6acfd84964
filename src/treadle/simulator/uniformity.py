"""Checks that threads agree on a value that must be uniform, within a warp and between warps.

Warps come to an instruction at different times. So the first one leaves its values, and each later one is compared
with what was left on the same pass.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.ir.types import dtype_named
from treadle.simulator.clocks import Actor
from treadle.simulator.code import Array, Mask
from treadle.simulator.faults import SimulationError
from treadle.support.numerics import numpy_type

_ROLES = {
    "reduction": "the result of a reduction",
    "condition": "the condition of a branch or a loop",
    "bound": "a bound of a loop",
    "operand": "a scalar with which one thread accesses memory for all",
}


class Claim(NamedTuple):
    what: str
    copies: int  # threads whose numbers differ only in these bits must agree
    dtype: np.dtype[np.generic]

    @classmethod
    def remarked(cls, role: str, copies: str, type: str) -> Claim:
        """From the words of the compiler's comment."""
        return cls(_ROLES[role], int(copies), numpy_type(dtype_named(type)))

    def values(self, registers: Array) -> Array:
        """A narrow value is in the low bits of its register."""
        return registers.astype(f"u{self.dtype.itemsize}").view(self.dtype)


@dataclass(slots=True)
class _Left:
    warp: int
    values: Array
    awaited: int  # warps that have yet to compare theirs


class Agreements:
    """Of one block."""

    def __init__(self, width: int, checks: bool) -> None:
        self.width, self.lanes, self.checks = width, np.arange(width), checks
        self.passes: Counter[Hashable] = Counter()
        self.parted: set[Hashable] = set()  # the lanes came separately, so they may be on different passes ever after
        self.left: dict[Hashable, _Left] = {}

    def require(self, warp: Actor, mask: Mask, claim: Claim, registers: Array) -> None:
        place = warp.index, warp.instruction, claim.what
        if mask is not None:
            self.parted.add(place)
        if not self.checks or place in self.parted:
            return
        values, threads = claim.values(registers), warp.index * self.width + self.lanes
        firsts = self.lanes & ~claim.copies
        _compare(claim.what, values, values.take(firsts), threads, threads.take(firsts))
        if not (warp_bits := claim.copies // self.width):
            return
        self.passes[place] += 1
        key = warp.index & ~warp_bits, warp.instruction, claim.what, self.passes[place]
        left = self.left.setdefault(key, _Left(warp.index, values, 1 << warp_bits.bit_count()))
        _compare(claim.what, values, left.values, threads, left.warp * self.width + self.lanes)
        left.awaited -= 1
        if not left.awaited:
            del self.left[key]


def agreed_value(warp: Actor, lanes: Array, what: str, values: Array) -> int:
    """The value of an operand that the hardware takes from any one of these lanes."""
    own = values.take(lanes)
    if len(set(own.tolist())) > 1:
        threads = warp.index * len(values) + lanes
        _compare(what, own, np.full_like(own, own[0]), threads, np.full_like(threads, threads[0]))
    return int(own[0])


def _compare(what: str, values: Array, others: Array, threads: Array, other_threads: Array) -> None:
    """Bit by bit, but that all NaNs are alike: which one an instruction gives is not simulated."""
    if values.tobytes() == others.tobytes():
        return
    bits = f"u{values.itemsize}"
    both_nan = (values != values) & (others != others)
    differing = np.flatnonzero((values.view(bits) != others.view(bits)) & ~both_nan)
    if len(differing):
        at = differing[0]
        ours, theirs = f"thread {threads[at]} has {values[at]}", f"thread {other_threads[at]} has {others[at]}"
        raise SimulationError("not uniform", f"threads disagree about {what}: {ours}, and {theirs}")
