"""Estimates how many different elements each tile has: `index // 197` has few, and so has a pointer made of it.

That is for costs alone. It proves nothing.
"""

from __future__ import annotations

import math

from treadle.analysis.queries import VIEWS
from treadle.ir import OPCODES, Function, Op, Value


def varieties(function: Function) -> dict[Value, int]:
    """For the results of ops. What is not listed may differ in every element."""
    found: dict[Value, int] = {}
    for op in function.walk():
        if len(op.results) == 1:
            of_operands = [found.get(value, value.type.size) for value in op.operands]
            found[op.result] = min(_variety(op, of_operands), op.result.type.size)
    return found


def _variety(op: Op, of_operands: list[int]) -> int:
    if op.opcode in ("div", "rem") and op.result.dtype.is_integer and op.operands[1].constant:
        divisor = abs(int(op.operands[1].constant))
        return -(-of_operands[0] // divisor) if op.opcode == "div" else min(of_operands[0], divisor)
    if op.opcode == "load":
        return of_operands[0]
    if op.opcode in ("const", "convert", *VIEWS) or OPCODES[op.opcode].elementwise:
        return math.prod(of_operands)
    return op.result.type.size
