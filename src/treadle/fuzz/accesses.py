"""Draws loads, stores and atomics, each on an array of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.fuzz.builder import STORAGE, Builder, Index, along, cast, numeric
from treadle.fuzz.kernel import BF16, BOOL, F16, F32, F64, I32, I64, NOT_A_NUMBER, U32, Buffer, Kind, Statement, Value
from treadle.ir.types import Shape

APPROXIMATE = (
    "tl.exp({} * 0.1)",
    "tl.sigmoid({})",
    "tl.rsqrt(tl.abs({}) + 1)",
    "tl.log(tl.abs({}) + 2)",
    "(7 / ({} + 0.5))",
)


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
        return " + ".join(terms + [str(-self.before)] * bool(self.before)) or "0"


class Window:
    """A tile that `moves` over a new array, whose ends may cut it short and whose strides may have gaps."""

    def __init__(self, b: Builder, shape: Shape, kind: Kind, bound: int, moves: dict[Index, int], tidy: bool) -> None:
        self.b, self.shape, self.kind = b, shape, kind
        self.axes = [Axis(side, [i for i in moves if moves[i] == at]) for at, side in enumerate(shape or (1,))]
        self.order = list(range(len(self.axes)))[::-1]
        if b.chance(0.3):
            b.random.shuffle(self.order)
        grain, size = max(16 // kind.bytes, 1) if tidy else 1, 1 if tidy else b.pick(1, 1, 1, 1, 2)
        for axis in (self.axes[at] for at in self.order):
            unit = grain if size == 1 and b.chance(0.8) else 1
            axis.extent = max(axis.cover - unit * b.random.randrange(max(axis.side // unit, 1)) * b.chance(0.35), 1)
            axis.stride, size = size, size * axis.extent + grain * b.pick(0, 0, 1, 3)
            size += -size % grain
            axis.before = b.pick(1, 3, grain, axis.side // 2) if shape and b.chance(0.06) else 0
        self.aligned = tidy
        self.array = b.argument("x", Buffer(kind.name, size, bound, 0 if tidy else b.pick(0, 0, 1, 2, 4)))

    def positions(self, without: Index | None = None) -> list[str]:
        """Each axis's indices, ready to broadcast."""
        if not self.shape:
            return [f"({self.axes[0].start(without)})"]
        vectors = [f"({axis.start(without)} + tl.arange(0, {axis.side}))".replace("(0 + ", "(") for axis in self.axes]
        return [along(vector, at, len(vectors)) for at, vector in enumerate(vectors)]

    def pointers(self, positions: Sequence[str]) -> str:
        b, wide = self.b, ".to(tl.int64)" * (bool(self.shape) and self.b.chance(0.15))
        terms = [
            f"{at}{wide}" + f" * {b.number(axis.stride)}" * (axis.stride > 1)
            for at, axis in zip(positions, self.axes, strict=True)
        ]
        return f"{self.array} + " + b.pick("{}", "({})").format(" + ".join(terms))

    def mask(self, exempt: int | None = None) -> list[str]:
        b, tests = self.b, []
        for at, (position, axis) in enumerate(zip(self.positions(), self.axes, strict=True)):
            if axis.before:
                both_ends = b.pick("({0} >= 0) & ({0} < {1})", "({0}.to(tl.uint32) < {1})")
                tests.append(both_ends.format(position, b.number(axis.extent)))
            elif at != exempt and (axis.extent < axis.cover or (self.shape and b.chance(0.1))):
                tests.append(f"({position} < {b.number(axis.extent)})")
        return tests

    def structured(self) -> tuple[str, str] | None:
        """Sometimes: a block pointer or a descriptor for the tile, and the arguments of an access through it."""
        b, axes = self.b, self.axes
        if not self.shape or any(axis.before for axis in axes) or not b.chance(0.3):
            return None
        extents, starts = ", ".join(b.number(axis.extent) for axis in axes), ", ".join(axis.start() for axis in axes)
        strides = ", ".join("1" if axis.stride == 1 else b.number(axis.stride) for axis in axes)
        if self.aligned and self.order[0] == len(axes) - 1 and self.shape[-1] * self.kind.bytes >= 16 and b.chance(0.6):
            name = b.name("d")
            text = f"{name} = tl.make_tensor_descriptor({self.array}, [{extents}], [{strides}], {list(self.shape)})"
            b.emit(Statement(text, (Value(name, self.kind, (), NOT_A_NUMBER),)), b.scopes[0])
            return name, f"[{starts}]"
        pointer = (
            f"tl.make_block_ptr({self.array}, [{extents}], [{strides}], [{starts}], {list(self.shape)}, {self.order})"
        )
        return pointer, f"boundary_check={tuple(range(len(axes)))}"


def _moves(b: Builder, shape: Shape, indices: Sequence[Index]) -> dict[Index, int]:
    return {index: b.random.randrange(max(len(shape), 1)) for index in indices}


def _flags(b: Builder, shape: Shape) -> list[str]:
    """Sometimes, a mask that depends on data, or a scalar one."""
    flags = [value for value in b.visible if value.shape == shape]
    if flags and b.chance(0.12):
        return [str(cast(b.recent(flags), BOOL))]
    return [f"({scalar_condition(b)})"] if b.chance(0.08) else []


def scalar_condition(b: Builder) -> str:
    """One that is known only at run time, and may differ between programs or trips."""
    indices = [index.text for index in b.program_indices + b.loop_indices] or [b.argument("n", b.pick(2, 3))]
    return f"{b.pick(*indices)} {b.pick('% 2 == 0', '% 2 == 1', '< 2', '> 0')}"


def load(b: Builder, shape: Shape, kind: Kind, bound: int | None = None, stream_axis: int | None = None) -> Value:
    """`stream_axis` makes it a well-behaved operand of a dot, which the innermost loop moves along that axis."""
    if kind == BOOL:
        return b.define(cast(load(b, shape, b.pick(*STORAGE)), BOOL))
    bound = min(bound or b.pick(3, 7, 7, 100, 2**40), kind.capacity if not kind.is_float else min(kind.capacity, 100))
    loops = b.loop_indices
    moves = _moves(b, shape, [index for index in b.program_indices + loops if b.chance(0.75)])
    if stream_axis is not None and loops and b.chance(0.9):
        moves[loops[-1]] = stream_axis
    window = Window(b, shape, kind, bound, moves, b.chance(0.6 if stream_axis is None else 0.9))
    if structured := window.structured():
        through, where = structured
        text = f"{through}.load({where})" if where[0] == "[" else f"tl.load({through}, {where}, padding_option='zero')"
        return b.define(Value(text, kind, shape, bound))
    loop = b.scopes[-1].index
    carried = loop if loop and loop.ascends and loop in moves and b.chance(0.4) else None
    positions, special = window.positions(carried), None
    if shape and not carried and not any(axis.before for axis in window.axes) and b.chance(0.25):
        special = b.random.randrange(len(shape))
        positions[special] = _wrapped(b, positions[special], window, special)
    pointers, step = window.pointers(positions), ""
    if carried:
        name, axis = b.name("p"), window.axes[moves[carried]]
        b.emit(Statement(f"{name} = {pointers}", (Value(name, kind, (), NOT_A_NUMBER),)), b.scopes[-2])
        pointers, step = name, f"\n{name} += {b.number(axis.step(carried) * axis.stride)}"
    mask = window.mask(special) + _flags(b, shape)
    masked = f", mask={' & '.join(mask)}, other={b.pick(0, 0, 0, 1)}{'.0' * kind.is_float}" if mask else ""
    loaded = b.define(Value(f"tl.load({pointers}{masked})", kind, shape, bound))
    statements = b.scopes[-1].statements
    statements[-1] = statements[-1]._replace(text=statements[-1].text + step)
    return loaded


def _wrapped(b: Builder, position: str, window: Window, at: int) -> str:
    """Indices that stay inside the array with no mask: they wrap round, or are gathered."""
    axis = window.axes[at]
    if b.chance(0.5):
        return f"({position} % {b.number(axis.extent)})"
    gathered = cast(load(b, (axis.side,), I32, 1000), I32)
    return along(f"(tl.abs({gathered}) % {axis.extent})", at, len(window.shape))


def store(b: Builder, value: Value) -> None:
    """Programs write apart from each other, and so do the trips of a loop."""
    if b.chance(0.1):
        _update(b, value)
        return
    value, tolerance = cast(value, value.kind if value.kind != BOOL and b.chance(0.6) else b.pick(*STORAGE)), 0.0
    if b.chance(0.1):  # the only inexact values, so nothing else may be made of them
        value, tolerance = Value(b.pick(*APPROXIMATE).format(cast(value, F32, 40)), F32, value.shape, 0), 1e-5
    elif b.chance(0.1):
        kind = b.pick(F16, BF16)
        value = Value(f"({cast(value, F32)} * 0.37).to({kind})", kind, value.shape, 0)
    moves = _moves(b, value.shape, b.program_indices + b.loop_indices)
    window = Window(b, value.shape, value.kind, 7, moves, b.chance(0.7))
    buffer = b.arguments[window.array]
    assert isinstance(buffer, Buffer)
    b.arguments[window.array] = buffer._replace(tolerance=tolerance)
    if structured := window.structured():
        through, where = structured
        text = f"{through}.store({where}, {value})" if where[0] == "[" else f"tl.store({through}, {value}, {where})"
        b.emit(Statement(text))
        return
    mask, pointers = window.mask() + _flags(b, value.shape), window.pointers(window.positions())
    stores = [(str(value), mask)]
    if value.shape and b.chance(0.1):  # two to the same places, of which the later must win
        part = f"(({' + '.join(window.positions())}) % 3 == 0)"
        stores = b.pick([("1.0", mask), (str(value), [*mask, part])], [*stores, ("1.0", [*mask, part])])
    for stored, tests in stores:
        masked = f", mask={' & '.join(tests)}" * bool(tests)
        b.emit(Statement(f"tl.store({pointers}, {stored}{masked})"))


def _update(b: Builder, value: Value) -> None:
    """Programs and trips may meet in an atomic, since these all commute."""
    kind = b.pick(I32, I32, U32, I64, F32, F32, F16, F64)
    operation = "add" if kind == F16 else b.pick("add", "add", "max", "min", "add" if kind.is_float else "xor")
    indices = b.program_indices + b.loop_indices
    value = cast(value, kind, (kind.capacity - 7) // math.prod(index.extent for index in indices))
    window = Window(
        b, value.shape, kind, 7, _moves(b, value.shape, [i for i in indices if b.chance(0.4)]), b.chance(0.7)
    )
    mask = " & ".join(window.mask())
    masked, order = f", mask={mask}" * bool(mask), b.pick("", ", sem='relaxed'")
    b.emit(Statement(f"tl.atomic_{operation}({window.pointers(window.positions())}, {value}{masked}{order})"))


def offsets(shape: Shape, reverse: bool = False) -> str:
    """Of a dense tile, whose last axis is contiguous, or with `reverse` its first."""
    strides = [math.prod(shape[:at] if reverse else shape[at + 1 :]) for at in range(len(shape))]
    terms = [f"{along(f'tl.arange(0, {side})', at, len(shape))} * {strides[at]}" for at, side in enumerate(shape)]
    return " + ".join(terms) or "0"


def own_part(array: str, grid: tuple[int, int], size: int) -> str:
    return f"{array} + (row * {grid[1]} + column) * {size}"


def round_trip(b: Builder, value: Value) -> Value:
    """Threads pass `value` to each other through global memory."""
    value = numeric(value)
    place = own_part(b.argument("x", Buffer(value.kind.name, value.size * math.prod(b.grid), 1)), b.grid, value.size)
    back = Value(b.name("v"), value.kind, value.shape, max(value.bound, 1))
    lines = (
        f"tl.store({place} + {offsets(value.shape)}, {value})",
        f"{back} = tl.load({place} + {offsets(value.shape, True)})",
    )
    b.emit(Statement("\n".join(f"{line}\ntl.debug_barrier()" for line in lines), (back,)))
    b.scopes[-1].values.append(back)
    return back


def in_place(b: Builder, value: Value) -> None:
    """Adds `value` to a window of an array, and stores the sum where it overlaps this trip's window and the next's."""
    loops = b.loop_indices
    trips, kind = math.prod(index.extent for index in loops), b.pick(F32, F32, I32, F16)
    value = cast(value, kind, min(kind.capacity - 7, 2**20) // trips)
    row = (value.shape or (1,))[-1]
    step, shift = b.pick(0, 1, row, value.size // 2, value.size), b.pick(0, 0, 1, row, value.size // 2)
    size = value.size + shift + step * sum(index.extent for index in loops)
    array = b.argument("x", Buffer(kind.name, size * math.prod(b.grid), 7))
    place = " + ".join([own_part(array, b.grid, size), *(f"{i.text} * {step}" for i in loops), offsets(value.shape)])
    old = b.define(Value(f"tl.load({place})", kind, value.shape, 7 + trips * value.bound))
    b.emit(Statement(f"tl.store({place} + {shift}, {old} + {value})"))
