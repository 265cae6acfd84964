"""Draws where a tile lies in an array of its own: extents, strides, masks, and how the tile moves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.fuzz.builder import Builder, Index, along
from treadle.fuzz.kernel import NOT_A_NUMBER, Buffer, Feature, Kind, Statement, Value
from treadle.ir.types import Shape

Moves = dict[Index, int]  # the axis along which each program's or loop's index moves the tile


def draw_moves(b: Builder, shape: Shape, indices: Sequence[Index]) -> Moves:
    return {index: b.random.randrange(max(len(shape), 1)) for index in indices}


@dataclass
class Axis:
    side: int
    indices: list[Index]  # those that move the tile along this axis, the slowest first
    extent: int = 0
    stride: int = 1
    before: int = 0  # how far before the array the first tile starts

    @property
    def cover(self) -> int:
        return self.side * math.prod(index.extent for index in self.indices)

    def step(self, index: Index) -> int:
        return self.side * math.prod(later.extent for later in self.indices[self.indices.index(index) + 1 :])

    def start(self, without: Index | None = None) -> str:
        terms = [f"{index.text} * {self.step(index)}" for index in self.indices if index != without]
        if self.before:
            terms.append(str(-self.before))
        return " + ".join(terms) or "0"

    def position(self, without: Index | None = None) -> str:
        return f"({self.start(without)} + tl.arange(0, {self.side}))".replace("(0 + ", "(")


class Window:
    """A tile that `moves` over a new array, whose ends may cut it short and whose strides may have gaps.

    A `tidy` one is aligned to 16 bytes. In one that is `read_only`, rows may overlap.
    """

    def __init__(
        self, b: Builder, shape: Shape, kind: Kind, bound: int, moves: Moves, tidy: bool, read_only: bool = False
    ) -> None:
        self.b, self.shape, self.kind = b, shape, kind
        self.axes = [Axis(side, [i for i in moves if moves[i] == at]) for at, side in enumerate(shape or (1,))]
        self.order = list(reversed(range(len(self.axes))))  # the innermost first
        if b.chance(0.3):
            b.random.shuffle(self.order)
        self._draw_extents(tidy)
        self.is_plain = not self._twist(read_only)
        self.aligned = tidy
        ends = [axis.stride * (axis.extent - 1) for axis in self.axes]
        below = -sum(end for end in ends if end < 0)
        size = sum(end for end in ends if end > 0) + 1
        skew = 0 if tidy else b.pick(0, 0, 1, 2, 4)
        self.array = b.argument("x", Buffer(kind.name, size, bound, below + skew))

    def _draw_extents(self, tidy: bool) -> None:
        b = self.b
        grain = max(16 // self.kind.bytes, 1) if tidy else 1
        stride = 1 if tidy else b.pick(1, 1, 1, 1, 2)
        for axis in (self.axes[at] for at in self.order):
            unit = grain if stride == 1 and b.chance(0.8) else 1
            cut = unit * b.random.randrange(max(axis.side // unit, 1)) if b.chance(0.35) else 0
            axis.extent, axis.stride = max(axis.cover - cut, 1), stride
            if self.shape and b.chance(0.06):
                axis.before = b.pick(1, 3, grain, axis.side // 2)
            stride = stride * axis.extent + grain * b.pick(0, 0, 1, 3)
            stride += -stride % grain

    def _twist(self, read_only: bool) -> bool:
        """Sometimes, run an axis backward or let rows overlap. True if it did."""
        b = self.b
        if b.chance(0.07):
            b.pick(*self.axes).stride *= -1
            b.features.add(Feature.NEGATIVE_STRIDES)
            return True
        if read_only and len(self.axes) > 1 and b.chance(0.08):
            self.axes[self.order[-1]].stride = b.pick(1, 1, 1, 0, 2)
            return True
        return False

    def positions(self, without: Index | None = None) -> list[str]:
        """Each axis's indices, ready to broadcast."""
        if not self.shape:
            return [f"({self.axes[0].start(without)})"]
        return [self.along(axis.position(without), at) for at, axis in enumerate(self.axes)]

    def along(self, vector: str, at: int) -> str:
        return along(vector, at, len(self.axes))

    def pointers(self, positions: Sequence[str]) -> str:
        b, terms = self.b, []
        widens = bool(self.shape) and b.chance(0.15)
        for position, axis in zip(positions, self.axes, strict=True):
            term = f"{position}.to(tl.int64)" if widens else position
            terms.append(term if axis.stride == 1 else f"{term} * {b.number(axis.stride)}")
        return f"{self.array} + " + b.pick("{}", "({})").format(" + ".join(terms))

    def mask(self, exempt: int | None = None) -> list[str]:
        b, tests = self.b, []
        for at, (position, axis) in enumerate(zip(self.positions(), self.axes, strict=True)):
            if axis.before:
                both_ends = b.pick("({0} >= 0) & ({0} < {1})", "({0}.to(tl.uint32) < {1})")
                tests.append(both_ends.format(position, b.number(axis.extent)))
                b.features.add(Feature.NEGATIVE_OFFSETS)
            elif at != exempt and (axis.extent < axis.cover or (self.shape and b.chance(0.1))):
                tests.append(f"({position} < {b.number(axis.extent)})")
        return tests

    @property
    def starts_inside(self) -> bool:
        return bool(self.shape) and not any(axis.before for axis in self.axes)

    def structured(self) -> tuple[str, str] | None:
        """Sometimes: a block pointer or a descriptor for the tile, and the arguments of an access through it."""
        b, axes = self.b, self.axes
        if not self.starts_inside or not self.is_plain or not b.chance(0.3):
            return None
        extents, starts = ", ".join(b.number(axis.extent) for axis in axes), ", ".join(axis.start() for axis in axes)
        strides = ", ".join("1" if axis.stride == 1 else b.number(axis.stride) for axis in axes)
        geometry = f"{self.array}, [{extents}], [{strides}]"
        has_wide_rows = self.order[0] == len(axes) - 1 and self.shape[-1] * self.kind.bytes >= 16
        if self.aligned and has_wide_rows and b.chance(0.6):
            name = b.name("d")
            text = f"{name} = tl.make_tensor_descriptor({geometry}, {list(self.shape)})"
            b.emit(Statement(text, (Value(name, self.kind, (), NOT_A_NUMBER),)), b.scopes[0])
            return name, f"[{starts}]"
        pointer = f"tl.make_block_ptr({geometry}, [{starts}], {list(self.shape)}, {self.order})"
        return pointer, f"boundary_check={tuple(range(len(axes)))}"


def offsets(shape: Shape, reverse: bool = False) -> str:
    """Of a dense tile, whose last axis is contiguous, or with `reverse` its first."""
    strides = [math.prod(shape[:at] if reverse else shape[at + 1 :]) for at in range(len(shape))]
    terms = [f"{along(f'tl.arange(0, {side})', at, len(shape))} * {strides[at]}" for at, side in enumerate(shape)]
    return " + ".join(terms) or "0"


def own_part(array: str, grid: tuple[int, int], size: int) -> str:
    return f"{array} + (row * {grid[1]} + column) * {size}"
