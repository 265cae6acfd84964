"""Draws operations on tiles. Each takes a value that exists, and finds or loads whatever else it needs."""

from __future__ import annotations

import math
from collections.abc import Callable

from treadle.fuzz import extensions, protocols, workspaces
from treadle.fuzz.accesses import load
from treadle.fuzz.builder import ARITHMETIC, STORAGE, Builder, along, cast, numeric, result, tame
from treadle.fuzz.kernel import BOOL, F32, F64, I32, Kind, Value
from treadle.ir.types import Shape


def operand(b: Builder, shape: Shape, kind: Kind, limit: int | None = None, whole: bool = True) -> Value:
    """A value of this shape or, unless it must be `whole`, of one that broadcasts to it."""
    found = []
    for value in b.visible:
        if value.shape == shape or (not whole and not value.shape):
            found.append(value)
        elif len(shape) == 2 and value.shape == shape[::-1]:
            found.append(value._replace(text=f"tl.trans({value})", shape=shape))
        elif len(value.shape) == 1 < len(shape) and value.size in shape:
            at = b.pick(*(at for at, side in enumerate(shape) if side == value.size))
            text = along(value.text, at, len(shape))
            found.append(value._replace(text=f"tl.broadcast_to({text}, {shape})" if whole else text, shape=shape))
    if found and b.chance(0.7):
        return cast(b.recent(found), kind, limit)
    if shape and b.chance(0.15):
        at = b.random.randrange(len(shape))
        text = f"tl.broadcast_to({along(f'(tl.arange(0, {shape[at]}) + row)', at, len(shape))}, {shape})"
        return cast(b.define(Value(text, I32, shape, shape[at] + b.grid[0])), kind, limit)
    stored = tuple(side if whole or b.chance(0.8) else 1 for side in shape)
    return cast(load(b, stored, kind if b.chance(0.7) else b.pick(*STORAGE)), kind, limit)


def _room(kind: Kind, divided_by: int) -> int:
    """How large a value may be, if `divided_by` of them are added. Integers wrap alike everywhere."""
    return kind.capacity // divided_by if kind.is_float else 2**64


def _arithmetic(b: Builder, x: Value) -> Value:
    x = numeric(x)
    kind, shape, sign = x.kind, x.shape, b.pick("+", "+", "-", "*", "*+")
    if sign in "+-":
        x, y = tame(x, _room(kind, 2)), operand(b, shape, kind, _room(kind, 2), whole=False)
        return result(f"({x} {sign} {y})", kind, shape, x.bound + y.bound, sign == "-")
    root = math.isqrt(_room(kind, 2)) if kind.is_float else 2**64
    x, y = tame(x, root), operand(b, shape, kind, root, whole=False)
    if sign == "*":
        return result(f"({x} * {y})", kind, shape, x.bound * y.bound)
    z = operand(b, shape, kind, _room(kind, 2), whole=False)
    return result(f"({x} * {y} + {z})", kind, shape, x.bound * y.bound + z.bound)


def _choice(b: Builder, x: Value) -> Value:
    x = numeric(x)
    y = operand(b, x.shape, x.kind, whole=False)
    if b.chance(0.3):
        return Value(f"({x} {b.pick('<', '<=', '==', '!=', '>')} {y})", BOOL, x.shape, 1)
    text = b.pick("tl.maximum({}, {})", "tl.minimum({}, {})", "where", "where")
    text = f"tl.where({operand(b, x.shape, BOOL, whole=False)}, {{}}, {{}})" if text == "where" else text
    return Value(f"{text.format(x, y)}.to({x.kind})", x.kind, x.shape, max(x.bound, y.bound))


def _integer(b: Builder, x: Value) -> Value:
    kind = I32 if x.kind.is_float else x.kind
    x, y = cast(x, kind), operand(b, x.shape, kind, whole=False)
    sign = b.pick("&", "|", "^") if kind == BOOL else b.pick("&", "|", "^", "<<", ">>", "//", "%")
    if sign in "&|^":
        return result(f"({x} {sign} {y})", kind, x.shape, 1 if kind == BOOL else 2 * max(x.bound, y.bound))
    amount = b.pick(f"(({y} & 3) + 1)", "3", "4")
    return result(f"({x} {sign} {amount})", kind, x.shape, x.bound * (16 if sign == "<<" else 1))


def _unary(b: Builder, x: Value) -> Value:
    x = numeric(x)
    if x.kind in (F32, F64) and b.chance(0.5):
        return x._replace(text=b.pick("tl.floor({} * 0.5)", "tl.ceil({} * 0.25)", "tl.clamp({}, -2.0, 0.0)").format(x))
    if x.kind == F32 and b.chance(0.3):
        return result(f"tl.abs({x}).to(tl.int32, bitcast=True)", I32, x.shape, 2**31)
    return result(b.pick("(-{})", "tl.abs({})").format(x), x.kind, x.shape, x.bound, may_be_negative=True)


def _convert(b: Builder, x: Value) -> Value:
    return cast(x, b.pick(*STORAGE))


def _reduce(b: Builder, x: Value) -> Value:
    x, at, keep = numeric(x), b.random.randrange(len(x.shape)), b.chance(0.25)
    whole, function = b.chance(0.15), b.pick("sum", "sum", "products", "max", "max", "min", "argmax", "pair")
    axis, count = (None, x.size) if whole and function != "argmax" else (at, x.shape[at])
    reduced = [axis in (None, other) for other in range(len(x.shape))]
    shape = tuple(1 if gone else side for side, gone in zip(x.shape, reduced, strict=True) if keep or not gone)
    rest = f"{axis}{', keep_dims=True' * keep}"
    if function == "argmax":
        return Value(f"tl.{b.pick('argmax', 'argmin')}({x}, {rest})", I32, shape, count)
    if function in ("max", "min"):
        return Value(f"tl.{function}({x}, {rest}).to({x.kind})", x.kind, shape, x.bound)
    if function == "products":
        root = math.isqrt(_room(F32, count))
        x, y = cast(x, F32, root), operand(b, x.shape, F32, root, whole=False)
        return result(f"tl.sum({x} * {y}, {rest})", F32, shape, x.bound * y.bound * count)
    x = _summable(x, count)
    if function == "sum" or axis is None:
        return result(f"tl.sum({x}, {rest}).to({x.kind})", x.kind, shape, x.bound * count)
    y = operand(b, x.shape, b.pick(*ARITHMETIC))
    text = f"tl.reduce(({x}, {y}), {axis}, sum_and_larger{', keep_dims=True' * keep})"
    return b.pick(result(f"{text}[0]", x.kind, shape, x.bound * count), Value(f"{text}[1]", y.kind, shape, y.bound))


def _summable(x: Value, count: int) -> Value:
    return tame(x, _room(x.kind, count)) if _room(x.kind, count) >= 2 else cast(x, F32, _room(F32, count))


def _scan(b: Builder, x: Value) -> Value:
    x, at, reverse = numeric(x), b.random.randrange(len(x.shape)), ", reverse=True" * b.chance(0.25)
    if b.chance(0.5):  # `fill_forward` does not commute, so it shows the order of the operands
        return x._replace(text=f"tl.associative_scan({x}, {at}, {b.pick('larger', 'fill_forward')}{reverse})")
    x = _summable(x, x.shape[at])
    return result(f"tl.cumsum({x}, {at}{reverse}).to({x.kind})", x.kind, x.shape, x.bound * x.shape[at])


def _permute(b: Builder, x: Value) -> Value:
    if len(x.shape) < 2:
        return _reshape(b, x)
    order = b.random.sample(range(len(x.shape)), len(x.shape)) if len(x.shape) > 2 else [1, 0]
    return x._replace(text=f"tl.permute({x}, {order})", shape=tuple(x.shape[at] for at in order))


def _reshape(b: Builder, x: Value) -> Value:
    sides, left = [], x.size
    for _ in range(b.pick(0, 1, 1, 1, 2)):
        sides.append(math.gcd(b.pick(2, *b.sides), left))
        left //= sides[-1]
    return x._replace(text=f"tl.reshape({x}, {(*sides, left)})", shape=(*sides, left))


def _join_or_split(b: Builder, x: Value) -> Value:
    if x.shape[-1] % 2 == 0 and (b.chance(0.5) or 2 * x.size > b.most_elements):
        shape = (*x.shape[:-1], x.shape[-1] // 2)
        return x._replace(text=f"tl.split(tl.reshape({x}, {(*shape, 2)}))[{b.pick(0, 1)}]", shape=shape)
    if 2 * x.size > b.most_elements:
        return x
    y, shape = operand(b, x.shape, x.kind), (*x.shape[:-1], 2 * x.shape[-1])
    return Value(f"tl.interleave({x}, {y})", x.kind, shape, max(x.bound, y.bound))


def _rearrange(b: Builder, x: Value) -> Value:
    x, at = numeric(x), b.random.randrange(len(x.shape))
    if x.size <= 512 and x.shape[-1] > 1 and b.chance(0.3):
        return x._replace(text=b.pick("tl.sort({0})", "tl.flip({0}, {1})").format(x, len(x.shape) - 1))
    if len(x.shape) == 1 and b.chance(0.3):
        bins = b.pick(2, 16, 64)
        return Value(f"tl.histogram({cast(x, I32)} & {bins - 1}, {bins})", I32, (bins,), x.size)
    return x._replace(text=f"tl.gather({x}, {operand(b, x.shape, I32)} & {x.shape[at] - 1}, {at})")


def _through_a_list(b: Builder, x: Value) -> Value:
    return extensions.through_a_list(b, x, operand(b, x.shape, x.kind))


Operation = Callable[[Builder, Value], Value]
_ON_ANY: list[Operation] = [*[_arithmetic] * 4, _choice, _choice, _integer, _unary, _convert]
_ON_TILES: list[Operation] = [*[_reduce] * 4, _scan, _scan, *[_permute] * 3, _reshape, _join_or_split, _rearrange]


def operate(b: Builder) -> None:
    """Add one operation to the innermost block."""
    x = b.recent(b.visible) if b.visible and b.chance(0.9) else load(b, b.shape(), b.pick(*STORAGE))
    if b.is_extended and b.chance(0.3):
        b.define(b.pick(_through_a_list, *[extensions.sliced] * 2 * bool(x.shape))(b, x))
    elif b.chance(0.14 if b.loop_indices else 0.06):
        workspaces.exchange(b, x)
    elif b.chance(0.02):
        protocols.add_under_lock(b, x)
    else:
        b.define(b.pick(*_ON_ANY, *(_ON_TILES if x.shape else ()))(b, x))
