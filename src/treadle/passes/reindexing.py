"""Computes an index tile again at other coordinates, so that its slices and reshapes are index tiles too."""

from __future__ import annotations

import math
from functools import reduce

from treadle.ir import Builder, Op, Shape, Value, tile
from treadle.ir.layouts import log2
from treadle.ir.types import i32

Point = tuple[Value, ...]  # for each axis of a source, a tile of positions along it


def along(builder: Builder, vector: Value, axis: int, shape: Shape) -> Value:
    """`vector`, laid along one axis of `shape`, and repeated along the others."""
    line = tuple(extent if other == axis else 1 for other, extent in enumerate(shape))
    return builder.broadcast(builder.reshape(vector, line), shape)


def arange(builder: Builder, extent: int) -> Value:
    return builder.emit("arange", type=tile(i32, (extent,)), start=0)


class Reindexer:
    """Builds tiles of one shape."""

    def __init__(self, builder: Builder, shape: Shape) -> None:
        self.builder, self.shape = builder, shape
        self.own = tuple(along(builder, arange(builder, extent), axis, shape) for axis, extent in enumerate(shape))
        self._zero = builder.const(0, i32, shape)
        self._made: dict[tuple[Value, Point], Value] = {}

    def apply(self, opcode: str, positions: Value, number: int) -> Value:
        return self.builder.emit(opcode, positions, self.builder.const(number, i32, self.shape))

    def flattened(self, point: Point, shape: Shape) -> Value:
        """The row-major index of `point` in a tile of that shape."""
        terms = [self.apply("mul", at, math.prod(shape[axis + 1 :])) for axis, at in enumerate(point)]
        return reduce(lambda a, b: self.builder.emit("add", a, b), terms)

    def in_source_of(self, part: Op, point: Point) -> Point:
        """Where a `slice` takes the elements at `point` from."""
        axis = part.attrs["axis"]
        moved = self.apply("add", self.apply("mul", point[axis], part.attrs["step"]), part.attrs["start"])
        return (*point[:axis], moved, *point[axis + 1 :])

    def elements(self, value: Value, point: Point) -> Value:
        """Those of `value`, which is a scalar or an index tile, at `point`."""
        if not value.shape:
            return self.builder.broadcast(value, self.shape)
        if (value, point) not in self._made:
            assert value.op is not None
            self._made[value, point] = self._recomputed(value.op, point)
        return self._made[value, point]

    def _recomputed(self, op: Op, point: Point) -> Value:
        if op.opcode == "arange":
            return self.apply("add", point[0], op.attrs["start"])
        if op.opcode in ("broadcast", "reshape", "permute", "slice", "hint"):  # a hint speaks of the old positions
            return self.elements(op.operands[0], self._source(op, point))
        operands = [self.elements(value, point) for value in op.operands]
        return self.builder.emit(op.opcode, *operands, type=tile(op.result.dtype, self.shape), **op.attrs)

    def _source(self, view: Op, point: Point) -> Point:
        old = view.operands[0].shape
        match view.opcode:
            case "broadcast":
                return tuple(at if extent > 1 else self._zero for at, extent in zip(point, old, strict=False))
            case "permute":
                return tuple(point[view.attrs["order"].index(axis)] for axis in range(len(old)))
            case "slice":
                return self.in_source_of(view, point)
            case "reshape":
                return self._reshaped(point, view.result.shape, old)
        return point

    def _reshaped(self, point: Point, shape: Shape, into: Shape) -> Point:
        """The extents are powers of two by now."""
        if [extent for extent in shape if extent > 1] == [extent for extent in into if extent > 1]:
            moving = (at for at, extent in zip(point, shape, strict=True) if extent > 1)
            return tuple(next(moving) if extent > 1 else self._zero for extent in into)
        index = self.flattened(point, shape)
        shifted = (self.apply("shr", index, log2(math.prod(into[axis + 1 :]))) for axis in range(len(into)))
        return tuple(self.apply("and", at, extent - 1) for at, extent in zip(shifted, into, strict=True))
