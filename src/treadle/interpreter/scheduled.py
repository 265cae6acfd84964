"""The ops that the compiler's passes add, so that scheduled IR can be run and compared with the plain kernel."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from treadle.errors import InterpreterError
from treadle.interpreter.machine import HANDLERS, Frame, Kernel, Step, compile_block, computes, handles
from treadle.ir import Op, Value

_AT_ONCE = {"dot_start": "dot", "copy_in": "load", "copy_out": "store"}  # asynchronous ops, and the plain ones


class _Slots:
    """A ring: the tiles that nobody has waited for, and the number of slots that are not yet released."""

    def __init__(self) -> None:
        self.filled: deque[Any] = deque()
        self.taken = 0


def _slots(frame: Frame, op: Op) -> _Slots:
    slots: _Slots = frame.setdefault(op.attrs["ring"], _Slots())
    return slots


def _as(opcode: str, op: Op, results: list[Value]) -> Step:
    """The step of the plain op that `op` was made from."""
    plain = Op(opcode, op.operands if opcode == "dot" else op.operands[:3], (), op.attrs, (), op.span)
    plain.results = results
    return HANDLERS[opcode](plain)


@computes("sample")
def _sample(op: Op) -> Kernel:
    index = (slice(None),) * op.attrs["axis"] + (slice(None, None, op.attrs["step"]),)
    return lambda tile: tile[index]


@computes("convert", "to_shared", "from_shared", "to_tensor", "from_tensor", "copy_wait", "in_range")
def _unchanged(op: Op) -> Kernel:
    return lambda value, *_: value


@computes("dot_wait", "turn_take", "turn_give", "sync")
def _waited(op: Op) -> Kernel:
    return lambda *values: values[0] if len(values) == 1 else values


@computes("prefetch")
def _hinted(op: Op) -> Kernel:
    return lambda *_: ()


@computes("block_id", "num_blocks")
def _one_block(op: Op) -> Kernel:
    answer = np.int32(1 if op.opcode == "num_blocks" else 0)
    return lambda: answer


@handles(*_AT_ONCE)
def _at_once(op: Op) -> Step:
    return _as(_AT_ONCE[op.opcode], op, op.results)


@handles("ring_push")
def _push(op: Op) -> Step:
    tile = Value(op.operands[2].type)
    load, ring = _as("load", op, [tile]), op.attrs["ring"]

    def step(frame: Frame) -> None:
        slots = _slots(frame, op)
        if slots.taken == ring.slots and ring.producer == ring.consumer:
            raise InterpreterError(f"the ring {op.attrs['ring'].name} is full: this would wait for ever", op.span)
        load(frame)
        slots.filled.append(frame[tile])
        slots.taken += 1

    return step


@computes("ring_reserve")
def _reserved(op: Op) -> Kernel:
    return lambda: None  # a write gives the slot its value


@handles("ring_publish")
def _publish(op: Op) -> Step:
    def step(frame: Frame) -> None:
        slots = _slots(frame, op)
        slots.filled.append(frame[op.operands[0]])
        slots.taken += 1

    return step


@handles("ring_wait", "ring_release")
def _take(op: Op) -> Step:
    def step(frame: Frame) -> None:
        slots = _slots(frame, op)
        available = len(slots.filled) if op.results else slots.taken - len(slots.filled)
        if available <= 0:
            raise InterpreterError(f"the ring {op.attrs['ring'].name} has no slot for this {op.opcode}", op.span)
        if op.results:
            frame[op.result] = slots.filled.popleft()
        else:
            slots.taken -= 1

    return step


@handles("roles")
def _roles(op: Op) -> Step:
    """The producers run to their ends first: as far ahead as any ring, however deep, would let them."""
    bodies = [compile_block(block) for block in (*op.blocks[1:], op.blocks[0])]

    def step(frame: Frame) -> None:
        for body in bodies:
            body(frame, ())

    return step
