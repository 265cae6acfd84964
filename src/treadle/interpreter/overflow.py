"""Finds the narrow integer operation whose overflow gave an access the wrong address."""

from __future__ import annotations

import operator
from collections import Counter

import numpy as np

from treadle.interpreter.lifetimes import linear_op
from treadle.interpreter.machine import HANDLERS, Frame
from treadle.ir import Op, Value

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "shl": operator.lshift}


def find_overflow(access: Op, frame: Frame) -> Op | None:
    """Work out the addresses of `access` again in 64 bits. If an active one differs, return the first op that wrapped.

    The search stops at anything but linear arithmetic, so a hash that wraps and is then reduced is left alone. Tiles
    that the frame has freed are computed again, as far back as it has kept what they come from.
    """
    narrow = Frame(frame.launch, frame.program)
    exact = Frame(frame.launch, frame.program)
    wrapped = []
    pointer, mask = access.operands[:2]
    values = _in_order(pointer)
    uses = Counter(operand for value in values for operand in _linear_operands(value))
    for value in values:
        op = linear_op(value)
        if op and all(operand in exact for operand in op.operands):
            _compute(op, frame, narrow, exact)
            if op.opcode in (*_ARITHMETIC, "cast") and np.any(exact[value] != narrow[value]):
                wrapped.append(op)
        elif value in frame:
            narrow[value], exact[value] = frame[value], frame[value].astype(np.int64)
        for operand in _linear_operands(value):
            uses[operand] -= 1
            if not uses[operand] and operand in exact:
                del narrow[operand], exact[operand]
    if wrapped and np.any((exact[pointer] != frame[pointer]) & frame[mask]):
        return wrapped[0]
    return None


def _linear_operands(value: Value) -> list[Value]:
    op = linear_op(value)
    return op.operands if op else []


def _in_order(pointer: Value) -> list[Value]:
    """The values from which linear arithmetic gives `pointer`, each after its operands."""
    done: dict[Value, None] = {}
    pending = [pointer]
    while pending:
        missing = [operand for operand in _linear_operands(pending[-1]) if operand not in done]
        if missing:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)


def _compute(op: Op, frame: Frame, narrow: Frame, exact: Frame) -> None:
    """The op's result as the kernel has it, and in 64 bits."""
    if op.result in frame:
        narrow[op.result] = frame[op.result]
    else:
        HANDLERS[op.opcode](op)(narrow)
    if op.opcode in _ARITHMETIC:
        exact[op.result] = _ARITHMETIC[op.opcode](*(exact[operand] for operand in op.operands))
    elif op.opcode == "cast":
        exact[op.result] = exact[op.operands[0]]
    else:
        HANDLERS[op.opcode](op)(exact)
