"""Marks the part of each dot that is only padding, which then takes no instruction."""

from __future__ import annotations

from treadle.analysis.padding import Padding
from treadle.analysis.queries import scales_of
from treadle.analysis.unobserved import AxisFlow
from treadle.ir import Function


def skip_padding(function: Function) -> None:
    """Safe because the products that are left out have two factors of zero, so that not even an infinity is lost; and
    the columns that are left out reach nothing but stores, whose masks drop them.
    """
    dots = [op for op in function.walk() if op.opcode == "dot" and not scales_of(op)]  # a scale may be NaN
    if not dots:
        return
    padding, flow = Padding(function.body), AxisFlow(function.body)
    for dot in dots:
        a, b, _ = dot.operands
        last = len(a.shape) - 1
        depth = max(padding.zero_from(a, last), padding.zero_from(b, last - 1))
        if depth < a.shape[-1]:
            dot.attrs["live_k"] = depth
            function.decide(dot, "padding", f"{depth} of {a.shape[-1]} along k", "the rest of both operands is zero")
        sinks = flow.sinks(dot.result, last)
        stores = sinks.stores if sinks else []
        width = max((padding.false_from(store.operands[1], axis) for store, axis in stores), default=b.shape[-1])
        width = min(width, dot.attrs.pop("live_n", width))  # the author's tile may have no more columns
        if width < b.shape[-1]:
            dot.attrs["live_n"] = width
            function.decide(dot, "padding", f"{width} of {b.shape[-1]} columns", "no store keeps the others")
