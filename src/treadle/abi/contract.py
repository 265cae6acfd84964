"""What a binary asks of each launch. The launcher and the simulator both go by this.

Each thing that the code assumes is a guard, which the launch tests. If some fail, it runs a fallback variant, which is
planned again with just those guards waived. A portable variant has all of them waived, so that anyone can launch it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from treadle.ir.records import Formula

Grid = tuple[int, int, int]
Storage = tuple[int, int]  # the first address of the memory behind a pointer, and the one after its last

MAX_PERSISTENT_PROGRAMS = 2**32 - 1  # a persistent block counts programs in 32 bits


class Guard(NamedTuple):
    failure: str  # what a launch that fails it is like, with a {} for each parameter's name
    parameters: tuple[int, ...] = ()

    def describe(self, names: Sequence[str]) -> str:
        return self.failure.format(*(names[position] for position in self.parameters))


Guards = frozenset[Guard]
FEW_PROGRAMS = Guard("the grid is huge")
OWN_LAUNCHER = Guard("the launcher is not treadle's")  # which alone can give a block other warps than `num_warps`


def disjoint(first: int, second: int) -> Guard:
    """Two pointer parameters share no storage."""
    return Guard("{} overlaps {}", (min(first, second), max(first, second)))


def is_about_overlap(guard: Guard) -> bool:
    return len(guard.parameters) == 2


def describable(pointer: int) -> Guard:
    """Each tensor map of this parameter can be made."""
    return Guard("{} has no tensor map", (pointer,))


def within_reach(pointer: int) -> Guard:
    """Short offsets reach all of this parameter's storage."""
    return Guard("{} is large", (pointer,))


def guards_on(pointers: Sequence[int]) -> Guards:
    """All that a kernel with these pointer parameters could ask of its arguments."""
    pairs = (disjoint(*pair) for pair in combinations(pointers, 2))
    return frozenset((*pairs, *map(describable, pointers), *map(within_reach, pointers)))


class TensorMap(NamedTuple):
    """A recipe filled in for one launch."""

    address: int
    element_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, ...]
    swizzle_bytes: int


class TensorMapRecipe(NamedTuple):
    """How the launcher builds one tensor map. Axes run from the innermost; no stride is given for that one.

    Rows may overlap: an unbounded axis has a huge extent.
    """

    base: int  # the position of the pointer parameter
    element_bytes: int
    extents: tuple[Formula, ...]  # in elements
    strides: tuple[Formula, ...]  # in bytes
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128

    def filled(self, arguments: Any) -> TensorMap | None:
        """The map for these arguments (by position, with pointers as addresses), or None if TMA cannot take it."""
        address = arguments[self.base]
        extents = tuple(_evaluate(extent, arguments) for extent in self.extents)
        strides = tuple(_evaluate(stride, arguments) for stride in self.strides)
        if address == 0 or address % 16 or any(not 0 < extent < 2**31 for extent in extents):
            return None
        if any(stride % 16 or not 0 < stride < 2**40 for stride in strides):
            return None
        return TensorMap(address, self.element_bytes, extents, strides, self.box, self.swizzle_bytes)


def _evaluate(formula: Formula, arguments: Any) -> int:
    return sum(coefficient * math.prod(int(arguments[at]) for at in factors) for coefficient, factors in formula)


class Contract(NamedTuple):
    tensor_maps: tuple[TensorMapRecipe, ...] = ()
    disjoint: tuple[tuple[int, int], ...] = ()  # pairs of pointer parameters whose storage must not overlap
    reach: tuple[tuple[int, int], ...] = ()  # pointer parameters, each with the most bytes that its storage may have
    resident_blocks: int = 0  # on each SM, if the kernel is persistent
    programs_per_block: Grid = (1, 1, 1)  # along each axis, if it is not
    is_dependent: bool = False  # whether it waits for the launch before it, and so may start while that one ends

    @property
    def takes_grid(self) -> bool:
        """Whether the grid of programs is not the hardware's, and is passed as the last three parameters."""
        return bool(self.resident_blocks) or self.programs_per_block != (1, 1, 1)

    @property
    def has_guards(self) -> bool:
        """On the arguments."""
        return bool(self.tensor_maps or self.disjoint or self.reach)

    def failed_guards(self, arguments: Sequence[Any], storage: Callable[[int], Storage], grid: Grid) -> Guards:
        """`storage` gives that of the parameter at a position. A GPU's launcher has the same tests built in."""
        failed = {describable(recipe.base) for recipe in self.tensor_maps if recipe.filled(arguments) is None}
        failed.update(disjoint(*pair) for pair in self.disjoint if overlap(*map(storage, pair)))
        for pointer, max_bytes in self.reach:
            start, end = storage(pointer)
            if end - start > max_bytes:
                failed.add(within_reach(pointer))
        if self.resident_blocks and math.prod(grid) > MAX_PERSISTENT_PROGRAMS:
            failed.add(FEW_PROGRAMS)
        return frozenset(failed)

    def blocks_to_launch(self, grid: Grid, sms: int) -> Grid:
        """The hardware's grid."""
        if self.resident_blocks:
            return min(math.prod(grid), sms * self.resident_blocks), 1, 1
        x, y, z = (-(-programs // each) for programs, each in zip(grid, self.programs_per_block, strict=True))
        return x, y, z


def overlap(first: Storage, second: Storage) -> bool:
    return first[0] < second[1] and second[0] < first[1]
