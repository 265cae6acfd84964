"""The common reductions and scans, and other functions that are made of simpler operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.language import checks, math
from treadle.language.arithmetic import compare, maximum, minimum, where
from treadle.language.combining import associative_scan, reduce
from treadle.language.conversion import along, as_tensor, at_least_32_bits, convert, literal_type, reshaped, stretched
from treadle.language.dtypes import int32, uint32
from treadle.language.shapes import arange, interleave, ravel, zeros, zeros_like
from treadle.language.sorting import bitonic_merge, flip, sort, topk, xor_combine
from treadle.language.trace import method, operation
from treadle.language.values import tensor, tensors_in
from treadle.language.widening import follows_36, widened_bfloat16

__all__ = [
    "argmax",
    "argmin",
    "bitonic_merge",
    "cdiv",
    "cumprod",
    "cumsum",
    "flip",
    "interleave",
    "max",
    "min",
    "ravel",
    "reduce_or",
    "sigmoid",
    "softmax",
    "sort",
    "sum",
    "swizzle2d",
    "topk",
    "xor_sum",
    "zeros",
    "zeros_like",
]

# Libraries import these by their names in Triton.
_sum_combine = operation(lambda a, b: a + b)
_prod_combine = operation(lambda a, b: a * b)
_xor_combine = xor_combine
_or_combine = operation(lambda a, b: a | b)
_elementwise_max, _elementwise_min = maximum, minimum


@operation
def _log2(i: int) -> int:
    return checks.integer(i, "the argument of _log2").bit_length() - 1 if i else 0


@method
def cdiv(x: Any, div: Any) -> Any:
    """x / div, rounded up. Of two constexprs it is a constexpr."""
    for value in (x, div):
        type = value.dtype if isinstance(value, tensor) else literal_type(value)
        if not type.is_int() and tensors_in((x, div)):
            raise checks.expected("each argument of tl.cdiv", "an integer", value)
    return (x + (div - 1)) // div


@method
def sigmoid(x: Any) -> tensor:
    """1 / (1 + exp(-x))."""
    return 1 / (1 + math.exp(-as_tensor(x)))


@method
def softmax(x: Any, dim: int | None = None, keep_dims: bool = False, ieee_rounding: bool = False) -> tensor:
    """The softmax along `dim`, which is 0 by default. The result has the shape of `x`."""
    axis = 0 if dim is None else dim
    weights = math.exp(as_tensor(x) - max(x, axis, keep_dims=True))
    return math.fdiv(weights, sum(weights, axis, keep_dims=True), ieee_rounding)


@operation
def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[tensor, tensor]:
    """Where the row-major position (i, j) lands if each band of `size_g` rows is walked by columns."""
    position = as_tensor(i) * size_j + j
    band = size_g * size_j
    top = position // band * size_g
    within = position % band
    height = minimum(size_i - top, size_g)
    return top + within % height, within // height


def _with_index(x: tensor, axis: Any, better: str, leftmost: bool, keep_dims: bool) -> Any:
    @operation
    def pick(value: tensor, index: tensor, other: tensor, other_index: tensor) -> tuple[tensor, tensor]:
        wins = compare(better, value, other)
        if leftmost:
            wins = wins | (compare("eq", value, other) & (index < other_index))
        return where(wins, value, other), where(wins, index, other_index)

    if axis is None:
        indices = reshaped(arange(0, x.numel), x.shape)
    else:
        axis = checks.axis(axis, len(x.shape))
        positions = along(arange(0, x.shape[axis]), axis, len(x.shape))
        indices = stretched(positions, x.shape)
    return reduce((x, indices), axis, pick, keep_dims)


def _extreme(name: str, combine: Callable[..., tensor], better: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def value(
        input: Any,
        axis: int | None = None,
        return_indices: bool = False,
        return_indices_tie_break_left: bool = True,
        keep_dims: bool = False,
    ) -> Any:
        """The extreme along `axis`, ignoring NaN, in at least 32 bits; or the pair of it and its index."""
        x = as_tensor(input)
        if checks.flag(return_indices, "`return_indices`"):
            leftmost = checks.flag(return_indices_tie_break_left, "the tie rule")
            return _with_index(widened_bfloat16(x), axis, better, leftmost, keep_dims)
        return reduce(at_least_32_bits(x), axis, combine, keep_dims)

    def index(input: Any, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> Any:
        """The index of the extreme along `axis`: of equal ones, the lowest."""
        return value(input, axis, True, tie_break_left, keep_dims)[1]

    value.__name__ = value.__qualname__ = name
    index.__name__ = index.__qualname__ = f"arg{name}"
    return method(value), method(index)


max, argmax = _extreme("max", maximum, "gt")
min, argmin = _extreme("min", minimum, "lt")


def _summand(x: tensor, dtype: Any) -> tensor:
    if dtype is not None:
        return convert(x, checks.element_type(dtype))
    if x.dtype.is_int() and x.dtype.primitive_bitwidth < 32:
        return convert(x, int32 if x.dtype.is_int_signed() else uint32)
    return x


@method
def sum(input: Any, axis: int | None = None, keep_dims: bool = False, dtype: Any = None) -> Any:
    """The sum along `axis`, in `dtype`. By default narrow integers widen to 32 bits, and floats keep their type."""
    return reduce(_summand(as_tensor(input), dtype), axis, _sum_combine, keep_dims)


@method
def xor_sum(input: Any, axis: int | None = None, keep_dims: bool = False) -> Any:
    return reduce(as_tensor(input), axis, _xor_combine, keep_dims)


@method
def reduce_or(input: Any, axis: int | None = None, keep_dims: bool = False) -> Any:
    return reduce(as_tensor(input), axis, _or_combine, keep_dims)


@method
def cumsum(input: Any, axis: int = 0, reverse: bool = False, dtype: Any = None) -> Any:
    """Running sums, with the types of `sum`."""
    return associative_scan(_summand(widened_bfloat16(as_tensor(input)), dtype), axis, _sum_combine, reverse)


@method
def cumprod(input: Any, axis: int = 0, reverse: bool = False, dtype: Any = None) -> Any:
    """Running products, with the types of `sum`."""
    x = widened_bfloat16(as_tensor(input))
    keeps_integers = dtype is None and x.dtype.is_int() and follows_36()
    return associative_scan(x if keeps_integers else _summand(x, dtype), axis, _prod_combine, reverse)
