"""The ops that make tiles, move their elements and multiply them."""

from __future__ import annotations

import numpy as np

from treadle.analysis.queries import scales_of
from treadle.interpreter.machine import Kernel, computes
from treadle.ir import Op, Shape, types
from treadle.support import numerics
from treadle.support.numerics import Array, numpy_type


def _stretch(x: Array, shape: Shape) -> Array:
    """`np.broadcast_to`, which takes several times as long to reach the same view."""
    if x.ndim and not x.flags.c_contiguous:
        return np.broadcast_to(x, shape)
    x = np.asarray(x)
    strides = [0 if extent == 1 else stride for extent, stride in zip(x.shape, x.strides, strict=True)]
    return np.ndarray(shape, x.dtype, x, 0, strides or [0] * len(shape))


@computes("const")
def _const(op: Op) -> Kernel:
    number, type = op.attrs["value"], numpy_type(op.result.dtype)
    value = np.array(number if op.result.dtype.is_float else number % 2**64).astype(type)
    tile = _stretch(value, op.result.shape)[()]
    return lambda: tile


@computes("arange")
def _arange(op: Op) -> Kernel:
    tile = (np.arange(op.result.type.size) + op.attrs["start"]).astype(np.int32)
    return lambda: tile


@computes("broadcast")
def _broadcast(op: Op) -> Kernel:
    shape = op.result.shape
    return lambda x: _stretch(x, shape)


@computes("reshape")
def _reshape(op: Op) -> Kernel:
    shape = op.result.shape
    return lambda x: x.reshape(shape)[()]


@computes("permute")
def _permute(op: Op) -> Kernel:
    return lambda x: x.transpose(op.attrs["order"])


@computes("slice")
def _slice(op: Op) -> Kernel:
    axis = op.attrs["axis"]
    positions = op.attrs["start"] + op.attrs["step"] * np.arange(op.result.shape[axis])
    return lambda x: x.take(positions, axis)


@computes("join")
def _join(op: Op) -> Kernel:
    return lambda a, b: np.stack([a, b], -1)


@computes("split")
def _split(op: Op) -> Kernel:
    return lambda x: (x[..., 0][()], x[..., 1][()])


@computes("gather")
def _gather(op: Op) -> Kernel:
    axis = op.attrs["axis"]
    extent = op.operands[0].shape[axis]
    # An index out of range gives an arbitrary element on a GPU, and kernels mask such results afterwards.
    return lambda source, indices: np.take_along_axis(source, indices.astype(np.int64) % extent, axis)


@computes("histogram")
def _histogram(op: Op) -> Kernel:
    bins = op.result.type.size
    return lambda x, mask: np.bincount(x[mask & (x >= 0) & (x < bins)].astype(np.intp), minlength=bins).astype(np.int32)


def _scaled_dot(a: Array, b: Array, acc: Array, a_scales: Array, b_scales: Array) -> Array:
    def numbers(stored: Array, scales: Array) -> Array:
        is_narrow = stored.dtype == np.uint8 and a.dtype != b.dtype
        return numerics.microscaled(stored[..., ::2] if is_narrow else stored, scales)

    rows, columns = numbers(a, a_scales), numbers(b.swapaxes(-1, -2), b_scales)
    total: Array = rows @ columns.swapaxes(-1, -2) + acc
    return total.astype(acc.dtype)


@computes("dot")
def _dot(op: Op) -> Kernel:
    operand, result = op.operands[0].dtype, numpy_type(op.result.dtype)
    if scales_of(op):
        return _scaled_dot
    if operand.is_integer:  # sums of int8 products are exact in float64, where the product is fast
        return lambda a, b, acc: (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(result) + acc
    truncates = operand is types.f32 and op.attrs.get("precision") == "tf32"

    def read(x: Array) -> Array:
        """In float32, BLAS would round a row's sum by its place in the tile, which no GPU does."""
        return np.ascontiguousarray(numerics.truncate_tf32(x) if truncates else x, np.float64)

    return lambda a, b, acc: (read(a) @ read(b) + acc).astype(result, copy=False)
