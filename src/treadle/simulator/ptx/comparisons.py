"""Comparison and selection."""

from __future__ import annotations

import numpy as np

from treadle.simulator.code import Array, Lanewise, Mask
from treadle.simulator.ptx.decoding import Decoding, decodes, integers, is_float, listed
from treadle.simulator.ptx.floats import format_of
from treadle.simulator.ptx.symbols import storage
from treadle.simulator.warp import Run, Warp

_ORDERED: dict[str, Lanewise] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_INTEGER: dict[str, Lanewise] = {
    **_ORDERED,
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT: dict[str, Lanewise] = {
    **_ORDERED,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


def _comparison(d: Decoding, type: str) -> Lanewise:
    """From bits to booleans: two for each lane if the type is packed."""
    if not is_float(type):
        test, values = _INTEGER[d.need(*_INTEGER)], integers(type)
        return test if type[0] != "s" else lambda a, b: test(a.view(values), b.view(values))
    test, format, flushes = _FLOAT[d.need(*_FLOAT)], format_of(type), d.flag("ftz")

    def widen(bits: Array) -> Array:
        values = format.widen(bits.view(format.bits))
        return format.flush(values) if flushes else values

    return lambda a, b: test(widen(a), widen(b))


@decodes("setp")
def _set_predicate(d: Decoding) -> Run:
    type = d.type()
    compare, logic = _comparison(d, type), d.take("and", "or", "xor")
    first, *rest = d.expect(4 if logic else 3)
    if not logic and len(listed(first)) == 1:
        return d.lanewise(compare, "pred", type, type)
    writers = [d.result(target, "pred") for target in listed(first)]
    a, b = (d.value(operand, type) for operand in rest[:2])
    other = d.value(rest[2], "pred") if logic else None

    def run(warp: Warp, mask: Mask) -> None:
        holds = compare(a(warp), b(warp))
        results = list(holds.reshape(-1, 2).T.copy()) if type.endswith("x2") else [holds, ~holds]
        if other is not None:
            results = [getattr(np, f"logical_{logic}")(result, other(warp)) for result in results]
        for write, result in zip(writers, results, strict=False):
            write(warp, result, mask)

    return run


@decodes("set")
def _set(d: Decoding) -> Run:
    result, type = d.type(), d.type()
    compare, logic = _comparison(d, type), d.take("and", "or", "xor")
    halves = 2 if type.endswith("x2") else 1
    part = np.dtype(np.uint16) if halves == 2 else storage(result)
    true = format_of(result).round(np.ones(1)) if is_float(result) else ~np.zeros(1, part)

    def function(a: Array, b: Array, *other: Array) -> Array:
        holds = compare(a, b)
        if logic:
            holds = getattr(np, f"logical_{logic}")(holds, other[0].repeat(halves))
        return np.asarray(holds * true).view(storage(result))

    sources = [type, type, "pred"] if logic else [type, type]
    return d.lanewise(function, result, *sources)


@decodes("selp")
def _select(d: Decoding) -> Run:
    type = d.type()
    return d.lanewise(lambda a, b, holds: np.where(holds, a, b), type, type, type, "pred")


@decodes("slct")
def _select_by_sign(d: Decoding) -> Run:
    type, by = d.type(), d.need("s32", "f32")
    values = np.int32 if by == "s32" else np.float32
    return d.lanewise(lambda a, b, c: np.where(c.view(values) >= 0, a, b), type, type, type, by)
