"""A launch's grid: what may be given as one, and how large each vendor lets it be."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from treadle.abi.binary import Binary
from treadle.abi.contract import Grid
from treadle.abi.options import Options
from treadle.runtime.errors import ArgumentError
from treadle.runtime.targets import family_of


def grid_of(sizes: Any) -> Grid:
    try:
        x, *rest = map(operator.index, sizes)
        missing = [1] * (2 - len(rest))
        y, z = rest + missing
    except (TypeError, ValueError):
        raise ArgumentError(f"a grid is a tuple of one to three integers, not {sizes!r}") from None
    if min(x, y, z) < 0 or max(x, y, z) >= 2**31:
        raise ArgumentError(f"each size of a grid is from 0 to 2**31 - 1, unlike {sizes!r}")
    return x, y, z


def threads_of_a_program(binary: Binary, options: Options) -> int:
    """Programs that share a block count as they would alone."""
    if binary.contract.programs_per_block == (1, 1, 1):
        return binary.threads
    return options.num_warps * family_of(binary.target).warp_size


def check_limits(grid: Sequence[int], target: str, threads: int) -> None:
    """Refuse what the target's driver would, wherever the kernel runs and whichever schedule it has."""
    x, y, z = grid_of(grid)
    family = family_of(target)
    if 0 in grid:
        return
    if max(y, z) > family.max_grid_yz:
        raise ArgumentError(
            f"a GPU takes at most {family.max_grid_yz:,} programs on a grid's second and third axes, unlike "
            f"{(x, y, z)}: put the long axis first"
        )
    if family.max_threads_x and x * threads > family.max_threads_x:
        raise ArgumentError(
            f"{target} takes at most {family.max_threads_x:,} threads on a grid's first axis, and the grid {(x, y, z)} "
            f"has {threads} for each program: give each program more work, or use the other axes"
        )
