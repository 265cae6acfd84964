"""About how many of a chip's instructions an op takes for one element."""

from __future__ import annotations

from treadle.ir import OPCODES, Op

_WHERE_NOT_ONE = {
    "bitcast": 0, "abs": 0, "hint": 0, "in_range": 0, "div": 4, "div_rn": 8, "rem": 8, "sqrt": 2, "sqrt_rn": 8,
    "exp": 3, "log": 20, "log2": 20, "sin": 30, "cos": 30, "erf": 25, "extern": 25, "inline_asm": 2,
}  # fmt: skip
_OF_A_DIVISION = 20  # of integers, by one that is no constant
_OF_A_SLOW_PATH = 80  # such as a sine has for large angles
_WITH_A_SLOW_PATH = ("sin", "cos", "__nv_sinf", "__nv_cosf", "__nv_tanf", "__nv_sin", "__nv_cos", "__nv_tan")


def instructions_of(op: Op) -> int:
    """None for an op that only rearranges."""
    if not OPCODES[op.opcode].elementwise:
        return 0
    divides = op.opcode in ("div", "rem") and op.results[0].dtype.is_integer and op.operands[1].constant is None
    return _OF_A_DIVISION if divides else _WHERE_NOT_ONE.get(op.opcode, 1)


def seldom_run_instructions_of(op: Op) -> int:
    """Beside those. They take no time, but room in the cache of instructions, registers and the assembler's time."""
    return _OF_A_SLOW_PATH if op.attrs.get("symbol", op.opcode) in _WITH_A_SLOW_PATH else 0
