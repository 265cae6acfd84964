"""Draws the index arithmetic of real kernels: rows that wrap, are clamped or gathered, repeat, or carry hints."""

from __future__ import annotations

from treadle.fuzz.builder import Builder
from treadle.fuzz.kernel import I32, NOT_A_NUMBER, Buffer, Feature, Value
from treadle.fuzz.windows import Axis, Window


def remapped(b: Builder, window: Window, at: int) -> str:
    """Indices along one axis that stay inside the array with no mask."""
    axis = window.axes[at]
    draws = [wrapped, clamped, _gathered, _repeated, _signed_quotient, _signed_remainder]
    if _tolerates_false_hint(window, at):
        draws += [wrapped_with_hint] * 2
    if axis.extent % 16 == 0 and axis.side % 16 == 0:
        draws += [_hidden_run] * (8 if abs(axis.stride) == 1 and at != window.order[0] else 1)
    return b.pick(*draws)(b, axis)


def wrapped(b: Builder, axis: Axis) -> str:
    b.features.add(Feature.WRAPPED)
    return f"({axis.position()} % {b.number(axis.extent)})"


def clamped(b: Builder, axis: Axis) -> str:
    b.features.add(Feature.CLAMPED)
    position, extent = axis.position(), b.number(axis.extent)
    return b.pick(f"tl.minimum({position}, {extent} - 1)", f"tl.where({position} < {extent}, {position}, 0)")


def _gathered(b: Builder, axis: Axis) -> str:
    b.features.add(Feature.GATHERED)
    rows = tuple(b.random.randrange(axis.extent) for _ in range(min(axis.cover, 37)))
    table = b.argument("x", Buffer(b.pick("int32", "int32", "int64"), axis.cover, 0, contents=rows))
    return f"tl.load({table} + {axis.position()})"


def _repeated(b: Builder, axis: Axis) -> str:
    """As packed weights and page tables are indexed."""
    least = -(-axis.cover // axis.extent)
    divisor = b.pick(*(n for n in (2, 2, 3, 4, 8, 16) if n >= least), max(least, 2))
    return f"({axis.position()} // {b.number(divisor)})"


def _below_zero(b: Builder, axis: Axis) -> tuple[str, int]:
    """The position, moved back by a whole number of tiles that the compiler must work out; and by how much."""
    b.features.add(Feature.NEGATIVE_OFFSETS)
    tiles = b.pick(1, 1, 2, 3)
    return f"({b.computed(-tiles)} * {axis.side} + {axis.position()})", tiles * axis.side


def _signed_quotient(b: Builder, axis: Axis) -> str:
    position, back = _below_zero(b, axis)
    divisor = b.pick(2, 4, 4, 8)
    while back // divisor + max(axis.cover - back, 0) // divisor >= axis.extent:
        divisor *= 2
    return f"({position} // {divisor} + {back // divisor})"


def _signed_remainder(b: Builder, axis: Axis) -> str:
    if axis.extent < 2:
        return wrapped(b, axis)
    position, _ = _below_zero(b, axis)
    half = 1 << (axis.extent // 2).bit_length() - 1
    return f"({position} % {b.number(half)} + {half})"


def _tolerates_false_hint(window: Window, at: int) -> bool:
    """Whether Triton would get such rows right: it does if it loads no vector across the place where they wrap."""
    axis = window.axes[at]
    has_odd_rows = any(other.side > 1 and other.stride % 2 for other in window.axes if other is not axis)
    is_innermost = axis.stride == 1 and not any(other.stride == 1 for other in window.axes if other is not axis)
    return is_innermost and (axis.extent % 16 == 0 or has_odd_rows)


def wrapped_with_hint(b: Builder, axis: Axis) -> str:
    """As Inductor's matmul has it."""
    b.features.add(Feature.HINTS)
    return f"tl.max_contiguous(tl.multiple_of({wrapped(b, axis)}, {axis.side}), {axis.side})"


def _hidden_run(b: Builder, axis: Axis) -> str:
    """A true hint about runs that pass through a branch or a loop."""
    b.features.add(Feature.HINTS)
    name, extent = b.name("p"), b.number(axis.extent)
    detour = b.pick(f"if {b.argument('n', 2)} > 0:", f"for _ in range({b.argument('n', 2)}):")
    text = f"""
        {name} = {b.computed(0)} * 16 + {axis.position()}
        {detour}
            {name} = {name} % {extent}
    """
    b.emit_lines(text, defines=(Value(name, I32, (), NOT_A_NUMBER),))
    return f"tl.multiple_of({name}, 16)"


def hinted(b: Builder, axis: Axis) -> str:
    """The plain position, with hints that are true."""
    b.features.add(Feature.HINTS)
    start = f"tl.multiple_of({b.computed(0)} + {axis.start()}, {axis.side})"
    whole = f"tl.multiple_of({b.computed(0)} + {axis.position()}, {axis.side})"
    return b.pick(f"({start} + tl.arange(0, {axis.side}))", whole, f"tl.max_contiguous({whole}, {axis.side})")


def permuted(b: Builder, position: str, count: int) -> str:
    """Each of the indices below `count` once, in another order, as a store may have them."""
    match b.pick("reversed", "rotated", "rotated", "scattered"):
        case "reversed":
            b.features.add(Feature.NEGATIVE_STRIDES)
            return f"({b.number(count - 1)} - {position})"
        case "rotated":
            b.features.add(Feature.WRAPPED)
            return f"(({position} + {b.number(b.pick(1, 16, count // 2))}) % {b.number(count)})"
    b.features.add(Feature.GATHERED)
    stride = next(number for number in (7, 11, 13, 17) if count % number)
    table = b.argument("x", Buffer("int32", count, 0, contents=range(0, count * stride, stride), modulus=count))
    return f"tl.load({table} + {position})"
