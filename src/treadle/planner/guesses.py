"""Guesses about a kernel's integers. They take no account of overflow, so they may guide a choice but prove nothing."""

from __future__ import annotations

import math

from treadle.analysis.queries import behind
from treadle.ir import Op, Value

_ANYTHING = (-math.inf, math.inf)
_DEEPEST = 16  # ops that a guess looks through


def likely_max_trips(loop: Op) -> float:
    return _likely_range(loop.operands[1])[1] if loop.opcode == "for" else math.inf


def _likely_range(value: Value, depth: int = _DEEPEST) -> tuple[float, float]:
    value = behind(value, "in_range")
    op = value.op
    if value.constant is not None:
        number = value.constant - (value.constant >= 2**31 and value.dtype.kind == "uint") * 2**value.dtype.bits
        return number, number  # an unsigned subtraction is folded into the addition of a huge number
    if op is None or not depth or op.opcode not in ("cast", "hint", "select", "add", "sub", "min", "max", "div", "rem"):
        return (0, math.inf) if value.made_by("program_id") else _ANYTHING
    ranges = [_likely_range(operand, depth - 1) for operand in op.operands[op.opcode == "select" :]]
    (low, high), (other_low, other_high) = ranges[0], ranges[-1]
    match op.opcode:
        case "add":
            return low + other_low, high + other_high
        case "sub":
            return low - other_high, high - other_low
        case "min":
            return min(low, other_low), min(high, other_high)
        case "max":
            return max(low, other_low), max(high, other_high)
        case "div":
            return (min(low, 0), max(high / other_low, 0)) if other_low > 0 else _ANYTHING
        case "rem":
            return 0, other_high - 1
    return min(low, other_low), max(high, other_high)


def growth(value: Value, axis: int, depth: int = _DEEPEST) -> int:
    """1 if `value` plainly grows with the program's position along `axis`, -1 if it shrinks, and otherwise 0."""
    op = value.op
    if op is None or not depth or op.blocks or op.opcode == "load":
        return 0
    if op.opcode == "program_id":
        return int(op.attrs["axis"] == axis)
    operands = (
        op.operands[1:]
        if op.opcode == "select"
        else op.operands[:1]
        if op.opcode in ("div", "in_range")
        else op.operands
    )
    signs = [growth(operand, axis, depth - 1) for operand in operands] if op.opcode != "rem" else []
    total = signs[0] - signs[1] if op.opcode == "sub" else sum(signs)
    return (total > 0) - (total < 0)
