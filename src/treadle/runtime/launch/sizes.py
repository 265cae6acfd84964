"""How large a launch is. A compiled kernel keeps that of its last one, from which `explain` works out its cost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.abi.contract import Grid
from treadle.runtime.launch.arguments import Leaf, values_of
from treadle.runtime.launch.arrays import Array


class Sizes(NamedTuple):
    grid: Grid | None  # None where a warm-up has not said
    values: Sequence[int | float]  # of the parameters
    storages: dict[int, tuple[int, int]]  # by the positions of the pointers, where that is known


def sizes_of(grid: Grid | None, leaves: Sequence[Leaf]) -> Sizes:
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, Array) and leaf.has_known_storage}
    return Sizes(grid, values_of(leaves), {at: (array.start, array.end) for at, array in arrays.items()})
