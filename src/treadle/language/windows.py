"""Block pointers and tensor descriptors: windows onto a strided array.

They exist only while a kernel is built. Each access becomes a plain tile of pointers and a mask, in which the
analysis of addresses finds the box again. With a block of 4 x 8, `descriptor.load([r, c])` is

    rows, columns = r + arange(4)[:, None], c + arange(8)[None, :]
    load(base + rows * stride + columns, mask=(0 <= rows < height) & (0 <= columns < width))
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from treadle.errors import CompilationError
from treadle.ir import Attributes, Shape
from treadle.language import access, checks
from treadle.language.arithmetic import maximum, minimum, offset_pointer
from treadle.language.conversion import along, as_tensor, constant, convert, reinterpret, stretched
from treadle.language.dtypes import block_type, dtype, in_memory, int16, int32, int64, pointer_type
from treadle.language.hints import multiple_of
from treadle.language.shapes import arange, item
from treadle.language.source import KernelSource
from treadle.language.trace import current, must_use_result, operation
from treadle.language.values import Composite, tensor

DESCRIPTOR_ALIGNMENT = 16  # bytes, of the base and of every stride but the last


def _scalars(values: Any, rank: int, what: str, type: dtype | None) -> tuple[tensor, ...]:
    """One integer for each axis, as `type`; or, without one, as an int32 unless it needs an int64."""
    scalars = [item(value) for value in checks.sequence(values)]
    if len(scalars) != rank:
        raise CompilationError(f"a block of {rank} axes needs {rank} {what}, but got {len(scalars)}")
    if wrong := [x for x in scalars if not x.dtype.is_int()]:
        raise checks.expected(f"each of the {what}", "an integer", wrong[0])
    return tuple(convert(x, type or _signed_type_for(x)) for x in scalars)


def _signed_type_for(x: tensor) -> dtype:
    return int32 if x.dtype.get_int_max_value() < 2**31 else int64


def _offsets(values: Any, rank: int) -> tuple[tensor, ...]:
    offsets = _scalars(values, rank, "offsets", None)
    for offset, given in zip(offsets, checks.sequence(values), strict=True):
        if offset.dtype is int64 and as_tensor(given).dtype.primitive_bitwidth == 64:
            raise CompilationError("offsets of a block are int32: add `.to(tl.int32)`, or move the base pointer")
    return tuple(convert(offset, int32) for offset in offsets)


def _base(base: Any) -> tensor:
    access.pointee(base)
    if base.shape:
        raise checks.expected("the base", "one pointer", base)
    return base  # type: ignore[no-any-return]


def _padding(option: Any, element: dtype) -> str:
    padding = checks.choice(option, "`padding_option`", "zero", "nan")
    if padding == "nan" and not element.is_floating():
        raise CompilationError(f"padding with NaN needs floats, not {element}")
    return padding


@dataclass(eq=False)
class Window(Composite):
    base: tensor
    shape: tuple[tensor, ...]
    strides: tuple[tensor, ...]
    block_shape: Shape

    @property
    def block_type(self) -> block_type:
        return block_type(access.pointee(self.base), self.block_shape)

    def _indices(self, offsets: Sequence[tensor]) -> list[tensor]:
        return [offset + arange(0, extent) for offset, extent in zip(offsets, self.block_shape, strict=True)]

    def _addresses(self, indices: Sequence[tensor], checked: Sequence[int]) -> tuple[tensor, tensor | None]:
        """The pointers at the product of `indices`, and the mask that keeps the `checked` axes in bounds."""
        rank = len(indices)
        steps = [along(convert(index, int64) * self.strides[axis], axis, rank) for axis, index in enumerate(indices)]
        inside = [along((indices[axis] >= 0) & (indices[axis] < self.shape[axis]), axis, rank) for axis in checked]
        pointers = reduce(offset_pointer, steps, self.base)
        mask = reduce(tensor.__and__, inside) if inside else None
        return pointers, mask

    def _read(self, indices: Sequence[tensor], checked: Sequence[int], padding: str, attrs: Attributes) -> tensor:
        pointers, mask = self._addresses(indices, checked)
        return access.read(pointers, mask, math.nan if padding == "nan" and checked else None, attrs)

    def _block(self, value: Any, shape: Shape) -> tensor:
        x = as_tensor(value)
        if x.shape not in ((), shape):
            raise checks.expected("the value", f"a tile of the block's shape, {list(shape)}", x)
        return stretched(x, shape)


@dataclass(eq=False)
class block_pointer(Window):
    offsets: tuple[tensor, ...]
    fields = ("base", "shape", "strides", "block_shape", "offsets")

    @property
    def type(self) -> pointer_type:
        return pointer_type(self.block_type)

    dtype = type

    def _checked(self, boundary_check: Any) -> list[int]:
        axes = () if boundary_check is None else checks.sequence(boundary_check)
        return sorted({checks.axis(axis, len(self.block_shape), "axis in `boundary_check`") for axis in axes})

    def read(self, boundary_check: Any, padding_option: Any, attrs: Attributes) -> tensor:
        padding = _padding(padding_option, access.pointee(self.base))
        return self._read(self._indices(self.offsets), self._checked(boundary_check), padding, attrs)

    def write(self, value: Any, boundary_check: Any, attrs: Attributes) -> None:
        pointers, mask = self._addresses(self._indices(self.offsets), self._checked(boundary_check))
        access.write(pointers, self._block(value, self.block_shape), mask, attrs)


@operation
def make_block_ptr(base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> block_pointer:
    """A pointer to the block at `offsets` in an array of this shape and these strides."""
    base, block = _base(base), checks.shape(block_shape)
    rank = len(block)
    if not rank or sorted(checks.integer(axis, "`order`") for axis in checks.sequence(order)) != list(range(rank)):
        raise checks.expected("`order`", f"a permutation of the block's {rank} axes", order)
    if (stored := in_memory(access.pointee(base))) is not access.pointee(base):
        base = reinterpret(base, pointer_type(stored))
    extents, steps = _scalars(shape, rank, "extents", None), _scalars(strides, rank, "strides", int64)
    return block_pointer(base, extents, steps, block, _offsets(offsets, rank))


@operation
def advance(base: Any, offsets: Any) -> block_pointer:
    """A block pointer, moved by `offsets` elements along each axis."""
    if not isinstance(base, block_pointer):
        raise checks.expected("what is advanced", "a block pointer", base)
    moves = _offsets(offsets, len(base.offsets))
    moved = (old if move.handle.constant == 0 else old + move for old, move in zip(base.offsets, moves, strict=True))
    return replace(base, offsets=tuple(moved))


must_use_result(advance, "tl.advance leaves its argument as it is, and returns the moved pointer.")
setattr(block_pointer, "advance", advance)  # noqa: B010


@KernelSource
def _swap_until_stored(pointers: Any, values: Any, pending: Any, update: Any) -> None:
    """An atomic update of 16-bit floats that no instruction makes."""
    old = values
    while pending.max():
        seen = access.atomic("cas", pointers, (old, update(old, values)), pending, "relaxed", "gpu")
        pending &= seen.to(int16, bitcast=True) != old.to(int16, bitcast=True)
        old = seen


@dataclass(frozen=True)
class tensor_descriptor_type:
    block_type: block_type


@dataclass(eq=False)
class tensor_descriptor(Window):
    """An array that is read and written in blocks. What lies outside it reads as padding, and is not written."""

    padding: str
    fields = ("base", "shape", "strides", "block_shape", "padding")

    @property
    def dtype(self) -> dtype:
        return access.pointee(self.base)

    @property
    def type(self) -> tensor_descriptor_type:
        return tensor_descriptor_type(self.block_type)

    def _at(self, offsets: Any) -> list[tensor]:
        return self._indices(_scalars(offsets, len(self.shape), "offsets", int32))

    def _rows(self, x_offsets: Any, y_offset: Any) -> list[tensor]:
        rows = as_tensor(x_offsets)
        if len(self.block_shape) != 2 or self.block_shape[0] != 1:
            raise CompilationError(f"rows are gathered with a block of shape [1, n], not {list(self.block_shape)}")
        if len(rows.shape) != 1 or not rows.dtype.is_int():
            raise checks.expected("the row numbers", "a tile of integers with one axis", rows)
        return [convert(rows, int32), self._at((0, y_offset))[1]]

    def _target(self, indices: list[tensor], value: Any) -> tuple[tensor, tensor, tensor | None]:
        pointers, mask = self._addresses(indices, range(len(indices)))
        return pointers, self._block(value, pointers.shape), mask

    @operation
    def load(self, offsets: Any) -> tensor:
        return self._read(self._at(offsets), range(len(self.shape)), self.padding, {})

    @operation
    def store(self, offsets: Any, value: Any) -> None:
        access.write(*self._target(self._at(offsets), value), {})

    @operation
    def gather(self, x_offsets: Any, y_offset: Any) -> tensor:
        return self._read(self._rows(x_offsets, y_offset), (0, 1), self.padding, {})

    @operation
    def scatter(self, value: Any, x_offsets: Any, y_offset: Any) -> None:
        access.write(*self._target(self._rows(x_offsets, y_offset), value), {})

    def _combine(self, offsets: Any, value: Any, *, kind: str) -> None:
        pointers, block, mask = self._target(self._at(offsets), value)
        if kind not in ("min", "max") or not self.dtype.is_floating():
            access.atomic(kind, pointers, (block,), mask, "relaxed", "gpu")
        elif self.dtype.primitive_bitwidth == 16:
            update = minimum if kind == "min" else maximum
            current().call(_swap_until_stored, [pointers, convert(block, self.dtype), mask, update], {})
        else:
            raise CompilationError(f"a descriptor has no atomic_{kind} for {self.dtype}: use tl.atomic_{kind}")


for _kind in ("add", "min", "max", "and", "or", "xor"):
    setattr(tensor_descriptor, f"atomic_{_kind}", operation(partial(tensor_descriptor._combine, kind=_kind)))


@operation
def make_tensor_descriptor(
    base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
) -> tensor_descriptor:
    """A descriptor of the array at `base`. The base and the outer strides must be multiples of 16 bytes."""
    base, block = _base(base), checks.shape(block_shape)
    rank, element = len(block), access.pointee(base)
    if not 1 <= rank <= 5:
        raise CompilationError(f"a descriptor has 1 to 5 axes, not {rank}")
    per_unit = DESCRIPTOR_ALIGNMENT // element.ir.bytes
    if block[-1] < per_unit:
        raise CompilationError(
            f"a descriptor's block needs at least 16 bytes in its last axis, not {block[-1]} {element}"
        )
    *outer, _ = _scalars(strides, rank, "strides", int64)
    *given_outer, last = checks.sequence(strides)
    if as_tensor(last).handle.constant != 1:
        raise checks.expected("the last stride of a descriptor", "the constant 1", last)
    for stride in given_outer:
        if isinstance(stride, int) and stride % per_unit:
            raise CompilationError(f"a descriptor's strides must be multiples of 16 bytes, not {stride} {element}")
    steps = (*(multiple_of(stride, per_unit) for stride in outer), constant(1, int64))
    extents = _scalars(shape, rank, "extents", int32)
    return tensor_descriptor(
        multiple_of(base, DESCRIPTOR_ALIGNMENT), extents, steps, block, _padding(padding_option, element)
    )


def _descriptor(value: Any) -> tensor_descriptor:
    if not isinstance(value, tensor_descriptor):
        raise checks.expected("the first argument", "a tensor descriptor", value)
    return value


@operation
def load_tensor_descriptor(desc: Any, offsets: Any) -> tensor:
    return _descriptor(desc).load(offsets)


@operation
def store_tensor_descriptor(desc: Any, offsets: Any, value: Any) -> None:
    _descriptor(desc).store(offsets, value)
