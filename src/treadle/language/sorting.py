"""Sorting networks.

An axis of extent 2**n is viewed as n axes of extent 2, one for each bit of the index. An element then meets its
partner in a reduction over one of them, which the back end does in registers or by one shuffle. A bitonic
sort first merges pairs, then fours, and so on, each across the bits of the index from the highest to the lowest:

    3 1 2 4     across bit 0, the first pair upward and the second downward
    1 3 4 2     across bit 1: 1 meets 4, and 3 meets 2
    1 2 4 3     across bit 0
    1 2 3 4
"""

from __future__ import annotations

import math
from typing import Any

from treadle.errors import CompilationError
from treadle.ir.types import is_power_of_two, padded
from treadle.language import checks
from treadle.language.arithmetic import compare, minimum, where
from treadle.language.combining import reduce
from treadle.language.conversion import along, as_tensor, at_least_32_bits, constant, reinterpret, reshaped, stretched
from treadle.language.dtypes import get_int_dtype
from treadle.language.shapes import arange, gather
from treadle.language.subscripts import sliced
from treadle.language.trace import method, operation
from treadle.language.values import tensor

xor_combine = operation(lambda a, b: a ^ b)


def _axis(tile: tensor, dim: Any) -> int:
    return checks.axis(-1 if dim is None else dim, len(tile.shape), "dim")


class _Cube:
    """A tile viewed as [outer, 2, ..., 2, inner]."""

    def __init__(self, tile: tensor, axis: int) -> None:
        self.before, self.after = tile.shape[:axis], tile.shape[axis + 1 :]
        self.bits = tile.shape[axis].bit_length() - 1
        self.x = reshaped(tile, (math.prod(self.before), *[2] * self.bits, math.prod(self.after)))

    def tile(self) -> tensor:
        return reshaped(self.x, (*self.before, 1 << self.bits, *self.after))

    def partners(self, bit: int) -> tensor:
        """Each element's neighbour across `bit` of the index."""
        raw = reinterpret(self.x, get_int_dtype(self.x.dtype.primitive_bitwidth, True))
        both = reduce(raw, self.bits - bit, xor_combine, keep_dims=True)
        return reinterpret(raw ^ both, self.x.dtype)

    def index_bit(self, bit: int) -> tensor:
        return along(arange(0, 2), self.bits - bit, self.bits + 2) > 0

    def merge(self, bits: int, descending: bool) -> None:
        """Sort bitonic runs of 2**bits. Unless one run is all, they alternate in direction for the next merge."""
        downward = descending if bits == self.bits else self.index_bit(bits)
        for bit in reversed(range(bits)):
            other = self.partners(bit)
            wants_greater = self.index_bit(bit) ^ downward
            if self.x.dtype.is_floating():
                # Both of a pair come to the same decision, so NaNs and zeros of either sign are moved and never lost.
                swaps = where(wants_greater, other > self.x, other < self.x)
            else:  # equal integers may as well change places
                swaps = (other < self.x) ^ wants_greater
            self.x = where(swaps, other, self.x)

    def sort(self, kept_bits: int, descending: bool) -> tensor:
        """The first 2**kept_bits elements of the sorted order."""
        for bits in range(1, kept_bits + 1):
            self.merge(bits, descending)

        @operation
        def first(a: tensor, b: tensor) -> tensor:
            is_ahead = compare("gt" if descending else "lt", a, b)
            other_is_nan = compare("ne", b, b)
            return where(is_ahead | other_is_nan, a, b)

        while self.bits > kept_bits:  # the better of each pair, from two opposed runs, form a bitonic run
            self.x = reduce(self.x, self.bits - kept_bits, first)
            self.bits -= 1
            self.merge(kept_bits, descending)
        return self.tile()


def _sort_keys(x: tensor) -> tensor:
    """Of floats, integers that are in the same order, with NaNs at the ends. Of those integers, the floats' bits."""
    width = x.dtype.primitive_bitwidth
    bits = reinterpret(x, get_int_dtype(width, True))
    return where(bits < 0, bits ^ (2 ** (width - 1) - 1), bits)


def _first_in_order(x: tensor, axis: int, count: int, descending: bool) -> tensor:
    """An axis that is no power of two is filled up with what comes last. Among floats, only their keys have such."""
    extent = x.shape[axis]
    if is_power_of_two(extent):
        return sliced(_Cube(x, axis).sort((count - 1).bit_length(), descending), axis, slice(count))
    if x.dtype.is_floating():
        return reinterpret(_sort_keys(_first_in_order(_sort_keys(x), axis, count, descending)), x.dtype)
    shape = (*x.shape[:axis], *padded((extent,)), *x.shape[axis + 1 :])
    positions = stretched(along(arange(0, shape[axis]), axis, len(shape)), shape)
    least, greatest = x.dtype.ir.limits
    filler = constant(least if descending else greatest, x.dtype)
    filled = where(positions < extent, gather(x, minimum(positions, extent - 1), axis), filler)
    return _first_in_order(filled, axis, count, descending)


@method
def sort(x: Any, dim: int | None = None, descending: bool = False) -> tensor:
    """Sort along `dim`, which is the last axis by default."""
    tile = as_tensor(x)
    axis = _axis(tile, dim)
    return _first_in_order(tile, axis, tile.shape[axis], checks.flag(descending, "`descending`"))


@operation
def topk(x: Any, k: int, dim: int | None = None, descending: bool = True) -> tensor:
    """The `k` greatest elements along `dim`, in order; or the least, if not `descending`. It widens as `max` does."""
    tile = as_tensor(x)
    axis, (count,) = _axis(tile, dim), checks.shape(checks.integer(k, "`k`"))
    if count > tile.shape[axis]:
        raise CompilationError(f"an axis of extent {tile.shape[axis]} has no top {count}")
    top = _first_in_order(tile, axis, count, checks.flag(descending, "`descending`"))
    return at_least_32_bits(top) if count == 1 or count < tile.shape[axis] else top


@operation
def bitonic_merge(x: Any, dim: int | None = None, descending: bool = False) -> tensor:
    """Sort an axis that already rises and then falls."""
    tile = as_tensor(x)
    axis = _axis(tile, dim)
    if not is_power_of_two(tile.shape[axis]):
        return sort(tile, axis, descending)
    cube = _Cube(tile, axis)
    cube.merge(cube.bits, checks.flag(descending, "`descending`"))
    return cube.tile()


@method
def flip(x: Any, dim: int | None = None) -> tensor:
    """Reverse `dim`, which is the last axis by default."""
    tile = as_tensor(x)
    axis = _axis(tile, dim)
    if not is_power_of_two(tile.shape[axis]):
        return sliced(tile, axis, slice(None, None, -1))
    cube = _Cube(tile, axis)
    for bit in range(cube.bits):
        cube.x = cube.partners(bit)
    return cube.tile()
