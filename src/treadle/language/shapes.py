"""Making tiles, and moving their elements."""

from __future__ import annotations

import math
from typing import Any

from treadle.errors import CompilationError
from treadle.language import checks
from treadle.language.arithmetic import boolean
from treadle.language.conversion import as_tensor, coerce, constant, convert, promote, reshaped, stretched, together
from treadle.language.dtypes import int32
from treadle.language.trace import current, emit, method, operation
from treadle.language.values import tensor


def _grid_query(opcode: str, axis: Any) -> tensor:
    if checks.integer(axis, "the axis") not in (0, 1, 2):
        raise CompilationError(f"{opcode} axis must be 0, 1, or 2, but is {axis}")
    return emit(opcode, int32, (), axis=int(axis))


@operation
def program_id(axis: int) -> tensor:
    """This program's place in the grid, along `axis`."""
    return _grid_query("program_id", axis)


@operation
def num_programs(axis: int) -> tensor:
    """The extent of the grid along `axis`."""
    return _grid_query("num_programs", axis)


@operation
def arange(start: int, end: int) -> tensor:
    """The int32 tile start, ..., end - 1."""
    start, end = checks.integer(start, "the start of tl.arange"), checks.integer(end, "the end of tl.arange")
    if start < -(2**31) or end > 2**31:
        raise CompilationError(f"tl.arange({start}, {end}) does not fit in int32")
    return emit("arange", int32, checks.shape(end - start), start=start)


@operation
def full(shape: Any, value: Any, dtype: Any) -> tensor:
    """A tile that holds the scalar `value` in every element."""
    if isinstance(value, tensor):
        value = item(value)
    return coerce(value, checks.element_type(dtype), checks.shape(shape))


@operation
def zeros(shape: Any, dtype: Any) -> tensor:
    return full(shape, 0, dtype)


@operation
def zeros_like(input: Any) -> tensor:
    x = as_tensor(input)
    return constant(0, x.dtype, x.shape)


def _spread(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A list that is given either as one tuple or as several arguments."""
    return checks.sequence(arguments[0]) if len(arguments) == 1 else arguments


@operation
def broadcast(input: Any, other: Any) -> tuple[tensor, ...]:
    """Both tiles, stretched to their common shape."""
    return tuple(together((input, other)))


@method
def broadcast_to(input: Any, *extents: Any, shape: Any = None) -> tensor:
    return stretched(as_tensor(input), checks.shape(_spread(extents) if shape is None else shape))


@method
def reshape(input: Any, *extents: Any, shape: Any = None, can_reorder: bool = False) -> tensor:
    """The same elements in row-major order, in another shape."""
    x, shape = as_tensor(input), checks.shape(_spread(extents) if shape is None else shape)
    if math.prod(shape) != x.numel:
        raise CompilationError(f"a reshape must keep the number of elements, but {list(x.shape)} is not {list(shape)}")
    return reshaped(x, shape)


@method
def view(input: Any, *shape: Any, _semantic: object = None) -> tensor:
    """The old name of `reshape`. Inductor reads this signature to learn how builtins are called."""
    return reshape(input, *shape)


@method
def ravel(x: Any, can_reorder: bool = False) -> tensor:
    """All elements along one axis."""
    return reshape(x, as_tensor(x).numel)


@method
def item(input: Any) -> tensor:
    """The only element of a tile, as a scalar."""
    x = as_tensor(input)
    if x.numel != 1:
        raise checks.expected("this value", "a scalar, or a tile of one element", x)
    return reshaped(x, ())


@method
def expand_dims(input: Any, axis: Any) -> tensor:
    """Add an axis of extent 1 at `axis`, or at each of several, counted in the result."""
    x, wanted = as_tensor(input), checks.sequence(axis)
    rank = len(x.shape) + len(wanted)
    axes = [checks.axis(each, rank) for each in wanted]
    if len(set(axes)) != len(axes):
        raise CompilationError(f"tl.expand_dims got duplicate axes: {axes}")
    old = iter(x.shape)
    shape = checks.shape(tuple(1 if each in axes else next(old) for each in range(rank)))
    return reshaped(x, shape) if x.shape else stretched(x, shape)


@method
def unsqueeze(x: Any, dim: int) -> tensor:
    return expand_dims(x, checks.integer(dim, "`dim`"))


@method
def squeeze(x: Any, dim: int) -> tensor:
    """Drop an axis of extent 1."""
    shape = as_tensor(x).shape
    axis = checks.axis(dim, len(shape), "dim")
    return reshape(x, shape[:axis] + shape[axis + 1 :])


@method
def permute(input: Any, *order: Any, dims: Any = None) -> tensor:
    """Axis i of the result is axis dims[i] of the input."""
    x = as_tensor(input)
    axes = tuple(checks.axis(axis, len(x.shape)) for axis in _spread(order if dims is None else (dims,)))
    if sorted(axes) != list(range(len(x.shape))):
        raise CompilationError(f"{list(axes)} is not a permutation of the {len(x.shape)} axes of this tile")
    if list(axes) == sorted(axes):
        return x
    return emit("permute", x.dtype, tuple(x.shape[axis] for axis in axes), x, order=axes)


@method
def trans(input: Any, *dims: Any) -> tensor:
    """`permute`, which by default swaps the last two axes."""
    rank = len(as_tensor(input).shape)
    if not _spread(dims) and rank < 2:
        raise checks.expected("what is transposed", "a tile of two or more axes", input)
    return permute(input, _spread(dims) or (*range(rank - 2), rank - 1, rank - 2))


setattr(tensor, "T", property(trans))  # noqa: B010


@operation
def join(a: Any, b: Any) -> tensor:
    """Stack two tiles along a new last axis."""
    a, b = together((a, b))
    if a.dtype is not b.dtype:
        raise CompilationError(f"tl.join needs tiles of one type, but got {a.dtype} and {b.dtype}")
    return emit("join", a.dtype, checks.shape((*a.shape, 2)), a, b)


@method
def split(a: Any) -> tuple[tensor, ...]:
    """The two halves of a last axis of extent 2."""
    x = as_tensor(a)
    if x.shape[-1:] != (2,):
        raise checks.expected("what is split", "a tile whose last axis has extent 2", x)
    return tuple(tensor(half, x.dtype) for half in current().op("split", [x.handle]).results)


@operation
def interleave(a: Any, b: Any) -> tensor:
    """Alternate the elements of two tiles along their last axis."""
    pairs = join(a, b)
    return reshaped(pairs, (*pairs.shape[:-2], math.prod(pairs.shape[-2:])))


@operation
def cat(input: Any, other: Any, can_reorder: bool = False, dim: int = 0) -> tensor:
    """Two tiles of one shape, end to end along `dim`."""
    a, b = as_tensor(input), as_tensor(other)
    if a.shape != b.shape:
        raise CompilationError(f"tl.cat needs tiles of one shape, but got {list(a.shape)} and {list(b.shape)}")
    rank = len(a.shape)
    type = a.dtype if a.dtype is b.dtype else promote(a, b)
    axis = checks.axis(dim, rank, "dim")
    pairs = join(convert(a, type), convert(b, type))
    stacked = permute(pairs, (*range(axis), rank, *range(axis, rank)))
    return reshaped(stacked, (*a.shape[:axis], 2 * a.shape[axis], *a.shape[axis + 1 :]))


@method
def gather(src: Any, index: Any, axis: int) -> tensor:
    """The elements of `src` at `index` along `axis`. The other axes of the two must match."""
    src, index = as_tensor(src), as_tensor(index)
    axis = checks.axis(axis, len(src.shape))
    if not index.dtype.is_int():
        raise checks.expected("the index of tl.gather", "integer", index)
    others = [x.shape[:axis] + x.shape[axis + 1 :] for x in (src, index)]
    if len(index.shape) != len(src.shape) or others[0] != others[1]:
        shapes = f"{list(src.shape)} and {list(index.shape)}"
        raise CompilationError(f"source and index may only differ along axis {axis}, but have shapes {shapes}")
    return emit("gather", src.dtype, index.shape, src, convert(index, int32), axis=axis)


@method
def histogram(input: Any, num_bins: int, mask: Any = None) -> tensor:
    """How often each of 0, ..., num_bins - 1 occurs in a tile of integers."""
    x, bins = as_tensor(input), checks.shape(checks.integer(num_bins, "`num_bins`"))
    if len(x.shape) != 1 or not x.dtype.is_int():
        raise checks.expected("the input of tl.histogram", "a tile of integers with one axis", x)
    mask = stretched(boolean(True if mask is None else mask, "the mask"), x.shape)
    if x.dtype.primitive_bitwidth == 64:
        mask = mask & (x >= 0) & (x < bins[0])
    return emit("histogram", int32, bins, convert(x, int32), mask)
