"""The records that ops carry as attributes. All are plain, frozen data, so the IR can be printed and read back."""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir.layouts import Columns, SharedLayout
from treadle.ir.types import Shape, Space

VECTOR_BYTES = 16  # the most that one thread moves with one instruction
WORD_BYTES = 4  # of a register
LONGEST_BOX_SIDE, MAX_BOX_AXES = 256, 5  # TMA's limits

Formula = tuple[tuple[int, tuple[int, ...]], ...]
"""A sum of terms over a list of integers: each is a coefficient times the integers at those positions."""


class Access(NamedTuple):
    """How wide an access of global memory is. Lengths count elements along `axis`, and none is more than a vector."""

    axis: int  # the one along which addresses are adjacent, if any
    contiguity: int  # how many are likely to be adjacent
    aligned: int  # how many may be moved as one, for the address's part
    whole: int  # how many of those are also masked as one
    realigned: bool = False  # whole vectors are moved all the same: a load is then shifted and masked at run time
    repeats: tuple[int, ...] = ()  # along each axis, how many elements share one load; empty if none do
    hoped: bool = False  # whole vectors can be copied if a pointer that was read from memory turns out to be aligned

    @property
    def width(self) -> int:
        return min(self.aligned, self.whole)

    @property
    def vector(self) -> int:
        """How many a thread would move at once, if it held them."""
        return self.contiguity if self.realigned else self.width

    @property
    def copied(self) -> int:
        """How many a thread copies to shared memory at once."""
        return self.contiguity if self.hoped else self.width


class Condition(NamedTuple):
    """Holds if `least`, plus those of `slopes` that are negative, is at least zero."""

    least: Formula
    slopes: tuple[Formula, ...]
    at_edge: bool  # whether ordinary launches have tiles that fail it; if not, it takes an overflow


class Box(NamedTuple):
    """A tile as a box in a strided array, which TMA can copy wherever the conditions hold.

    Axes run from the innermost. One more than the tile has takes what is left of the offset, in granules. Extents and
    strides are formulas over the kernel's parameters; coordinates and conditions, over the op's last operands.
    """

    base: int  # the position of a parameter
    axes: tuple[int, ...]  # the tile's axis for each
    extents: tuple[Formula, ...]
    strides: tuple[Formula, ...]  # in bytes, without the innermost
    coordinates: tuple[Formula, ...]
    granule: int  # in elements: the innermost coordinate, and the extra one before dividing, must be multiples of it
    conditions: tuple[Condition, ...]
    inputs: int  # how many operands those are

    @property
    def has_edges(self) -> bool:
        return any(condition.at_edge for condition in self.conditions)


class Pieces(NamedTuple):
    """How each warp stores its part of a tile by TMA: box after box, each staged in shared memory first."""

    shape: Shape  # of one box, along the tile's axes
    shared: SharedLayout  # of one box, by the tile's index bits
    bits: Columns  # the index bits that tell a warp's boxes apart
    bytes: int


class Conversion(NamedTuple):
    """Each round writes a part of a tile to scratch memory, and reads it back in another layout."""

    shared: SharedLayout
    rounds: Columns  # the index bits that tell the rounds apart
    within_warps: bool  # then each warp has its own scratch, and only waits for itself
    round_bytes: int
    scratch_bytes: int


class Role(NamedTuple):
    """Warps that run the same code. Of `reserved` warps, the first `warps` work, and the rest only give registers."""

    name: str
    first_warp: int
    warps: int
    reserved: int


class Ring(NamedTuple):
    """A queue of slots in memory, which one role fills and another, or the same, empties."""

    number: int
    name: str
    space: Space
    slot_bytes: int
    slots: int
    swizzled: bool
    producer: Role
    consumer: Role
