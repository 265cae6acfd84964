"""About how many of a chip's instructions an op takes for one element."""

from __future__ import annotations

from treadle.ir import OPCODES, Op

_WHERE_NOT_ONE = {
    "bitcast": 0, "abs": 0, "hint": 0, "in_range": 0, "div": 4, "div_rn": 8, "rem": 8, "sqrt": 2, "sqrt_rn": 8,
    "exp": 3, "log": 20, "log2": 20, "sin": 30, "cos": 30, "erf": 25, "extern": 25, "inline_asm": 2,
}  # fmt: skip
_OF_A_DIVISION = 20  # of integers, by one that is no constant


def instructions_of(op: Op) -> int:
    """None for an op that only rearranges."""
    if not OPCODES[op.opcode].elementwise:
        return 0
    divides = op.opcode in ("div", "rem") and op.results[0].dtype.is_integer and op.operands[1].constant is None
    return _OF_A_DIVISION if divides else _WHERE_NOT_ONE.get(op.opcode, 1)
