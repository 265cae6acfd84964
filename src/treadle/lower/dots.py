"""Dots whose operands are in registers: by matrix instructions, packed dots, or plain multiply-adds."""

from __future__ import annotations

from treadle.ir import Op
from treadle.ir.layouts import apply, span
from treadle.ir.matrix import OPERANDS
from treadle.lower.context import Handler, Lowering


def live_extents(dot: Op) -> dict[str, int]:
    plan = dot.attrs["dot"]
    return {"k": dot.attrs.get("live_k", plan.extent("k")), "n": dot.attrs.get("live_n", plan.extent("n"))}


def _dot(lowering: Lowering, op: Op) -> None:
    plan = op.attrs["dot"]
    instruction, builder = plan.instruction, lowering.builder
    names = OPERANDS[: len(op.operands)]
    a, b, c, *scales = map(lowering.reader, op.operands, map(plan.layout, names))
    total = {offset: c(offset) for offset in plan.layout("c").offsets}
    repeats, live = plan.steps, live_extents(op)
    steps = [plan.columns(name, repeats) for name in names]
    in_a, in_b, in_c, *in_scales = (span(plan.columns(name, getattr(instruction, name).registers)) for name in names)
    for step in range(1 << len(repeats)):
        if plan.is_padding(repeats, step, live):
            continue
        at_a, at_b, at_c, *at_scales = (apply(columns, step) for columns in steps)
        left, right = [a(at_a | offset) for offset in in_a], [b(at_b | offset) for offset in in_b]
        sums = [total[at_c | offset] for offset in in_c]
        if scales:
            parts = zip(scales, at_scales, in_scales, strict=True)
            factors = [read(at | offset) for read, at, offsets in parts for offset in offsets]
            sums = lowering.multiply_scaled(instruction, left, right, sums, factors)
        elif not plan.scalar or instruction.k > 1:
            sums = lowering.multiply(instruction, left, right, sums)
        elif instruction.result.is_float:
            sums = [builder.emit("fma", *left, *right, *sums)]
        else:
            sums = [builder.emit("add", builder.emit("mul", *left, *right), *sums)]
        total.update(zip((at_c | offset for offset in in_c), sums, strict=True))
    lowering.tiles[op.result] = total


HANDLERS: dict[str, Handler] = {"dot": _dot}
