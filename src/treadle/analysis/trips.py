"""What can be said, before a launch, of how often a counted loop runs."""

from __future__ import annotations

import math

from treadle.analysis.queries import behind
from treadle.ir import Op, Value

_ANYTHING = (-math.inf, math.inf)


def max_trips(loop: Op) -> int | None:
    """The trips of a loop that has a fixed number of them, or none at all."""
    trips = loop.operands[1]
    choice = trips.made_by("select")
    bounds = [value.constant for value in (choice.operands[1:] if choice else [trips])]
    return None if None in bounds else int(max(bounds))


def likely_max_trips(loop: Op) -> float:
    """A bound that takes no account of overflow, and so may guide a policy but proves nothing."""
    return _likely_range(loop.operands[1])[1] if loop.opcode == "for" else math.inf


def _likely_range(value: Value, depth: int = 16) -> tuple[float, float]:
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
