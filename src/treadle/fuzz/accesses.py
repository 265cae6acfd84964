"""Draws loads, stores and atomics, each on an array of its own."""

from __future__ import annotations

import math

from treadle.fuzz import indices
from treadle.fuzz.builder import STORAGE, Builder, Index, cast
from treadle.fuzz.kernel import BF16, BOOL, F16, F32, F64, I32, I64, NOT_A_NUMBER, U32, Feature, Kind, Statement, Value
from treadle.fuzz.windows import Moves, Window, draw_moves
from treadle.ir.types import Shape

APPROXIMATE = (
    "tl.exp({} * 0.1)",
    "tl.sigmoid({})",
    "tl.rsqrt(tl.abs({}) + 1)",
    "tl.log(tl.abs({}) + 2)",
    "(7 / (tl.abs({}) + 0.5))",
)


def _flags(b: Builder, shape: Shape) -> list[str]:
    """Sometimes, a mask that depends on data, or a scalar one."""
    flags = [value for value in b.visible if value.shape == shape]
    if flags and b.chance(0.12):
        return [str(cast(b.recent(flags), BOOL))]
    return [f"({scalar_condition(b)})"] if b.chance(0.08) else []


def _masked(tests: list[str]) -> str:
    return f", mask={' & '.join(tests)}" if tests else ""


def scalar_condition(b: Builder) -> str:
    """One that is known only at run time, and may differ between programs or trips."""
    texts = [index.text for index in b.program_indices + b.loop_indices] or [b.argument("n", b.pick(2, 3))]
    return f"{b.pick(*texts)} {b.pick('% 2 == 0', '% 2 == 1', '< 2', '> 0')}"


def load(b: Builder, shape: Shape, kind: Kind, bound: int | None = None, stream_axis: int | None = None) -> Value:
    """`stream_axis` makes it a well-behaved operand of a dot, which the innermost loop moves along that axis."""
    if kind == BOOL:
        return b.define(cast(load(b, shape, b.pick(*STORAGE)), BOOL))
    largest = min(kind.capacity, 100) if kind.is_float else kind.capacity
    bound = min(bound or b.pick(3, 7, 7, 100, 2**40), largest)
    loops = b.loop_indices
    moves = draw_moves(b, shape, [index for index in b.program_indices + loops if b.chance(0.75)])
    if stream_axis is not None and loops and b.chance(0.9):
        moves[loops[-1]] = stream_axis
    window = Window(b, shape, kind, bound, moves, b.chance(0.6 if stream_axis is None else 0.9), read_only=True)
    if structured := window.structured():
        through, where = structured
        text = f"{through}.load({where})" if where[0] == "[" else f"tl.load({through}, {where}, padding_option='zero')"
        return b.define(Value(text, kind, shape, bound))
    loop, step = b.scopes[-1].index, ""
    if loop and loop.ascends and not b.scopes[-1].skips and loop in moves and b.chance(0.4):
        pointers, step = _carried_pointers(b, window, loop, moves)
        mask = window.mask()
    else:
        pointers, mask = _computed_pointers(b, window)
    mask += _flags(b, shape)
    other = b.pick("0.0", "0.0", "0.0", "1.0") if kind.is_float else b.pick("0", "0", "0", "1")
    rest = f"{_masked(mask)}, other={other}" if mask else ""
    return b.define(Value(f"tl.load({pointers}{rest})", kind, shape, bound), then=step)


def _carried_pointers(b: Builder, window: Window, loop: Index, moves: Moves) -> tuple[str, str]:
    """A variable that is set before the loop, and the statement that advances it."""
    name, axis = b.name("p"), window.axes[moves[loop]]
    first = window.pointers(window.positions(without=loop))
    b.emit(Statement(f"{name} = {first}", (Value(name, window.kind, (), NOT_A_NUMBER),)), b.scopes[-2])
    return name, f"{name} += {b.number(axis.step(loop) * axis.stride)}"


def _computed_pointers(b: Builder, window: Window) -> tuple[str, list[str]]:
    """The pointers, and the tests that their mask needs."""
    positions = window.positions()
    if not window.starts_inside or b.chance(0.6 if window.is_plain else 0.3):
        return window.pointers(positions), window.mask()
    at = b.random.randrange(len(window.shape))
    axis = window.axes[at]
    if b.chance(0.15):
        positions[at] = window.along(indices.hinted(b, axis), at)
        return window.pointers(positions), window.mask()
    positions[at] = window.along(indices.remapped(b, window, at), at)
    mask = window.mask(exempt=at)
    if b.chance(0.2):
        mask.append(f"({positions[at]} < {b.number(b.pick(axis.extent, axis.extent // 2 + 1))})")
    return window.pointers(positions), mask


def _stored_form(b: Builder, value: Value) -> tuple[Value, float]:
    """What is stored of `value`, and its tolerance. Inexact values arise only here, so nothing is made of them."""
    value = cast(value, value.kind if value.kind != BOOL and b.chance(0.6) else b.pick(*STORAGE))
    if b.chance(0.1):
        return Value(b.pick(*APPROXIMATE).format(cast(value, F32, 40)), F32, value.shape, 0), 1e-5
    if b.chance(0.1):
        kind = b.pick(F16, BF16)
        return Value(f"({cast(value, F32)} * 0.37).to({kind})", kind, value.shape, 0), 0.0
    return value, 0.0


def store(b: Builder, value: Value) -> None:
    """Programs write apart from each other, and so do the trips of a loop."""
    if b.chance(0.1):
        _update(b, value)
        return
    value, tolerance = _stored_form(b, value)
    moves = draw_moves(b, value.shape, b.program_indices + b.loop_indices)
    window = Window(b, value.shape, value.kind, 7, moves, b.chance(0.7))
    b.change_buffer(window.array, tolerance=tolerance)
    if structured := window.structured():
        through, where = structured
        text = f"{through}.store({where}, {value})" if where[0] == "[" else f"tl.store({through}, {value}, {where})"
        b.emit(Statement(text))
        return
    mask, pointers = window.mask() + _flags(b, value.shape), window.pointers(_store_positions(b, window))
    stores = [(str(value), mask)]
    if value.shape and b.chance(0.1):  # two to the same places, of which the later must win
        part = f"(({' + '.join(window.positions())}) % 3 == 0)"
        stores = b.pick([("1.0", mask), (str(value), [*mask, part])], [*stores, ("1.0", [*mask, part])])
    for stored, tests in stores:
        b.emit(Statement(f"tl.store({pointers}, {stored}{_masked(tests)})"))


def _store_positions(b: Builder, window: Window) -> list[str]:
    """No two elements that the mask keeps may share an address."""
    positions = window.positions()
    if window.starts_inside and b.chance(0.15):
        at = b.random.randrange(len(window.shape))
        axis = window.axes[at]
        if axis.extent == axis.cover:
            moved = indices.permuted(b, axis.position(), axis.extent)
        else:
            moved = b.pick(indices.wrapped, indices.clamped)(b, axis)
        positions[at] = window.along(moved, at)
    return positions


def _update(b: Builder, value: Value) -> None:
    """Programs and trips may meet in an atomic, since these all commute."""
    everyone = b.program_indices + b.loop_indices
    terms = math.prod(index.extent for index in everyone)
    kind = b.pick(*(kind for kind in (I32, U32, I64, F32, F32, F16, BF16, F64) if kind.capacity - 7 >= terms))
    operation = b.pick("add", "add", "max", "min", "add" if kind.is_float else "xor")
    if kind in (F16, BF16):
        b.features.add(Feature.HALF_ATOMICS)
    value = cast(value, kind, (kind.capacity - 7) // terms)
    moves = draw_moves(b, value.shape, [index for index in everyone if b.chance(0.4)])
    window = Window(b, value.shape, kind, 7, moves, b.chance(0.7))
    b.change_buffer(window.array, sums_in_any_order=kind.is_float)
    rest = _masked(window.mask()) + b.pick("", ", sem='relaxed'")
    b.emit(Statement(f"tl.atomic_{operation}({window.pointers(window.positions())}, {value}{rest})"))
