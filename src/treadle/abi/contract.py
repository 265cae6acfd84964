"""What a binary asks of a launch, worked out from the arguments. The launcher and the simulator share it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.abi.binary import Binary, Formula, TensorMapRecipe

Grid = tuple[int, int, int]


class TensorMap(NamedTuple):
    """A recipe filled in for one launch. Axes run from the innermost; no stride is given for that one."""

    address: int
    element_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, ...]
    swizzle_bytes: int


def evaluate(formula: Formula, arguments: Sequence[Any]) -> int:
    return sum(coefficient * math.prod(int(arguments[at]) for at in factors) for coefficient, factors in formula)


def tensor_map(recipe: TensorMapRecipe, arguments: Sequence[Any]) -> TensorMap | None:
    """The map for these arguments (pointers as addresses), or None if the copy engine cannot describe it."""
    address = arguments[recipe.base]
    extents = tuple(evaluate(extent, arguments) for extent in recipe.extents)
    strides = tuple(evaluate(stride, arguments) for stride in recipe.strides)
    if (
        address == 0
        or address % 16
        or any(stride % 16 or not 0 < stride < 2**40 for stride in strides)
        or any(not 0 < extent < 2**31 for extent in extents)
    ):
        return None
    return TensorMap(address, recipe.element_bytes, extents, strides, recipe.box, recipe.swizzle_bytes)


def blocks_to_launch(binary: Binary, grid: Grid, multiprocessors: int) -> Grid:
    """The hardware's grid. A persistent kernel gets the user's grid as its last three parameters."""
    if not binary.resident_blocks:
        return grid
    return min(math.prod(grid), multiprocessors * binary.resident_blocks), 1, 1
