"""Draws dots: plain, transposed, batched and chained."""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle.fuzz import workspaces
from treadle.fuzz.accesses import load, scalar_condition, store
from treadle.fuzz.builder import Builder, along, cast
from treadle.fuzz.kernel import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, Kind, Statement, Value
from treadle.fuzz.operations import operand
from treadle.ir.types import Shape


class Flavour(NamedTuple):
    operands: Kind
    total: Kind
    room: int  # for the sums. Tensor cores keep fewer bits of fp8 products than an f32 has.
    keywords: str = ""


_HALF, _BRAIN = Flavour(F16, F32, 2**22), Flavour(BF16, F32, 2**22)
FLAVOURS = (
    *[_HALF, _BRAIN] * 5,
    *[Flavour(F32, F32, 2**22), Flavour(I8, I32, 2**30)] * 2,
    Flavour(F32, F32, 2**22, ", input_precision='ieee'"),
    Flavour(F32, F32, 2**22, ", input_precision='tf32x3'"),
    Flavour(F16, F16, 2**11, ", out_dtype=tl.float16"),
    Flavour(E4M3, F32, 2**12),
    Flavour(E5M2, F32, 2**12),
    Flavour(F64, F64, 2**30, ", out_dtype=tl.float64"),
)


def result_shape(b: Builder, flavour: Flavour) -> Shape:
    if b.chance(0.06):
        return b.pick(2, 4), b.pick(16, 32), b.pick(16, 32)
    most = b.most_elements // (4 if flavour.operands == F64 or "input_precision" in flavour.keywords else 1)
    m = b.pick(16, 32, 64, 64, 64, 128, 128) if b.warps >= 4 else b.pick(8, 16, 16, 32, 64)
    n = min(b.pick(8, 16, 32, 32, 64, 64, 128), most // m)
    m, n = b.extent(m), b.extent(n)
    b.sides[:2] = m, n
    return m, n


def product(b: Builder, shape: Shape, flavour: Flavour, room: int, start: Value | None = None, depth: int = 0) -> Value:
    """A dot that adds at most `room`, to `start` if there is one. The bound that it gives leaves `start` out."""
    (*batch, m, n), kind = shape, flavour.operands
    least = 32 if kind.bytes == 1 else 16
    most = min(b.most_elements // math.prod(batch) // max(m, n), 2 ** room.bit_length() // 8, 256 // kind.bytes)
    k = b.extent(max(min(b.pick(16, 32, 32, 64, 64, 128), most), least))
    limit = max(min(math.isqrt(room // k), kind.capacity, F16.capacity), 1)
    x = _factor(b, (*batch, m, k), kind, limit, len(shape) - 1, depth)
    y = _factor(b, (*batch, k, n), kind, limit, len(shape) - 2, depth + b.chance(0.8))
    keywords = flavour.keywords or (", out_dtype=tl.int32" if kind == I8 else "")
    text = f"tl.dot({x}, {y}{keywords})"
    if start is not None:
        text = f"{start} + {text}" if b.chance(0.3) else f"tl.dot({x}, {y}, {start}{keywords})"
    return Value(text, flavour.total, shape, k * x.bound * y.bound)


def _factor(b: Builder, shape: Shape, kind: Kind, limit: int, k_axis: int, depth: int) -> Value:
    if depth == 0 and b.chance(0.25):
        flavour = b.pick(_HALF, _BRAIN, b.pick(*FLAVOURS))
        inner = b.define(product(b, shape, flavour, flavour.room, depth=1))
        if len(shape) == 2 and inner.kind == F32 and b.chance(0.5):  # as in attention
            inner = b.define(
                inner._replace(text=f"({inner} - {along(f'tl.max({inner}, 1)', 0, 2)})", bound=2 * inner.bound)
            )
        return b.define(cast(inner, kind, limit))
    if b.chance(0.15):
        return b.define(operand(b, shape, kind, limit))
    if any(space.kind == kind for space in b.workspaces) and b.chance(0.6):
        return cast(workspaces.read(b, shape, kind), kind, limit)
    bound = min(limit, 7)
    if len(shape) == 2 and b.chance(0.25):
        stored = load(b, shape[::-1], kind, bound, 1 - k_axis)
        return stored._replace(text=f"tl.trans({stored})", shape=shape)
    return cast(load(b, shape, kind if b.chance(0.9) else b.pick(I8, F16, F32), bound, k_axis), kind, limit)


def can_chain(b: Builder, shape: Shape, flavour: Flavour) -> bool:
    return flavour in (_HALF, _BRAIN) and len(shape) == 2 and 16 <= shape[1] <= (64 if b.warps > 1 else 32)


def chain(b: Builder, x: Value, start: Value, room: int) -> str:
    """`x` times several square tiles in a row, which adds at most `room` to `start`.

    All tiles are loaded first, not in the order of their use, and one may serve several dots.
    """
    kind, side, count = x.kind, x.shape[1], b.pick(2, 2, 2, 3, 4)
    tiles = [load(b, (side, side), kind, 3, b.pick(0, 1)) for _ in range(b.pick(1, count, count, count))]
    b.random.shuffle(tiles)
    *early, last = (b.pick("{}", "tl.trans({})").format(tile) for tile in (tiles * count)[:count])
    for tile in early:
        scores = _interlude(b, b.define(Value(f"tl.dot({x}, {tile})", F32, x.shape, side * x.bound * 3)))
        x = b.define(cast(scores, kind, min(room // (3 * side), kind.capacity)))
    return f"tl.dot({x}, {last}, {start})"


def _interlude(b: Builder, x: Value) -> Value:
    """Sometimes, something between two dots that makes the warps wait for each other, or that has an effect."""
    match b.pick("", "", "", "", "reduction", "assertion", "store"):
        case "reduction":
            return b.define(x._replace(text=f"({x} - tl.max({x}))", bound=2 * x.bound))
        case "assertion":
            b.options.update(debug=True, sanitize_overflow=False)  # other integers wrap on purpose
            b.emit(Statement(f"tl.device_assert(tl.abs({x}) <= {x.bound})"))
        case "store":
            with b.nested() as scope:
                store(b, x)
            b.emit(Statement(f"if {scalar_condition(b)}:", body=tuple(scope.statements)))
    return x
