"""Finds the narrow integer operation whose overflow gave an access the wrong address."""

from __future__ import annotations

import operator

import numpy as np

from treadle.interpreter.machine import HANDLERS, Frame
from treadle.ir import Op, Value

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "shl": operator.lshift}
_MOVES = ("broadcast", "reshape", "permute", "hint")


def find_overflow(access: Op, frame: Frame) -> Op | None:
    """Work out the addresses of `access` again in 64 bits. If an active one differs, return the first op that wrapped.

    The search stops at anything but linear arithmetic, so a hash that wraps and is then reduced is left alone.
    """
    exact, wrapped = Frame(frame.launch, frame.program), []
    pending: list[Value] = [access.operands[0]]
    while pending:
        value = pending[-1]
        op = value.made_by(*_ARITHMETIC, *_MOVES, "addptr", "cast")
        if op is None or not all(x.dtype.kind in ("int", "ptr") for x in (value, *op.operands)):
            exact[pending.pop()] = frame[value].astype(np.int64)
        elif missing := [x for x in op.operands if x not in exact]:
            pending += missing
        elif op.opcode in _ARITHMETIC or op.opcode == "cast":
            operands = [exact[x] for x in op.operands]
            exact[pending.pop()] = _ARITHMETIC[op.opcode](*operands) if len(operands) == 2 else operands[0]
            if np.any(exact[value] != frame[value]):
                wrapped.append(op)
        else:
            HANDLERS[op.opcode](op)(exact)
            pending.pop()
    pointer, mask = access.operands[:2]
    return wrapped[0] if wrapped and np.any((exact[pointer] != frame[pointer]) & frame[mask]) else None
