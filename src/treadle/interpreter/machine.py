"""The interpreter's core: each op becomes a closure, through a table that any module may add to.

A tile is a NumPy array of its shape and a scalar is a NumPy scalar. Arrays are shared and may be broadcast views,
so no handler writes to one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from treadle.errors import InterpreterError, KernelFault
from treadle.interpreter.lifetimes import last_uses
from treadle.interpreter.races import Races
from treadle.ir import Block, Op, Value
from treadle.ir.records import Ring
from treadle.support.regions import RegionMap


class Launch(Protocol):
    """What the programs of a grid share."""

    grid: tuple[int, ...]
    warps: int
    memory: RegionMap
    homes: dict[Value, RegionMap | None]  # by the pointer of an access, the storage that it must not leave
    has_large_arguments: bool  # whether one is beyond the reach of a 32-bit offset
    races: Races | None
    observer: Observer | None
    is_silent: bool  # whether what the kernel prints is dropped

    def give_way(self) -> None:
        """Let other programs run for a while."""


class Frame(dict[Value | Ring, Any]):
    """The state of one program: what each value holds, and each ring."""

    def __init__(self, launch: Launch, program: tuple[int, ...]) -> None:
        self.launch, self.program = launch, program


Step = Callable[[Frame], None]
Handler = Callable[[Op], Step]
Kernel = Callable[..., Any]
Observer = Callable[[Op, Frame], None]  # is called after each op, while its operands are still there

HANDLERS: dict[str, Handler] = {}


def handles(*opcodes: str) -> Callable[[Handler], Handler]:
    """Register a function from an op to the step that performs it."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(opcodes, handler))
        return handler

    return register


def computes(*opcodes: str) -> Callable[[Callable[[Op], Kernel]], Callable[[Op], Kernel]]:
    """Register a function from an op to the function of its operands that gives its result, or all its results."""

    def register(make: Callable[[Op], Kernel]) -> Callable[[Op], Kernel]:
        handles(*opcodes)(lambda op: _pure_step(op, make(op)))
        return make

    return register


def _pure_step(op: Op, kernel: Kernel) -> Step:
    operands, results = op.operands, op.results
    if len(results) != 1:
        return lambda frame: frame.update(zip(results, kernel(*[frame[x] for x in operands]), strict=True))
    (result,) = results
    if len(operands) == 2:
        a, b = operands

        def step(frame: Frame) -> None:
            frame[result] = kernel(frame[a], frame[b])

    else:

        def step(frame: Frame) -> None:
            frame[result] = kernel(*[frame[x] for x in operands])

    return step


def compile_block(block: Block, on_arrays: bool = False) -> Callable[[Frame, Sequence[Any]], list[Any]]:
    """A function that runs `block` on its arguments, and returns what it yields. It frees each tile after its last use.

    `on_arrays` says that the block is one of scalars, which will be given whole arrays.
    """
    *ops, end = block.ops
    if unknown := next((op for op in ops if op.opcode not in HANDLERS), None):
        raise InterpreterError(f"the interpreter cannot run `{unknown.opcode}`", unknown.span)
    dead = last_uses(block, on_arrays)
    steps: list[Step] = []
    performed: list[Op | None] = []  # by each step
    for op in ops:
        steps.append(HANDLERS[op.opcode](op))
        performed.append(op)
        if op in dead:
            steps.append(_freeing(dead[op]))
            performed.append(None)
    parameters, yielded, dead_at_end = block.args, end.operands, dead.get(end, ())

    def run(frame: Frame, arguments: Sequence[Any]) -> list[Any]:
        frame.update(zip(parameters, arguments, strict=True))
        if observer := frame.launch.observer:
            for step, op in zip(steps, performed, strict=True):
                step(frame)
                if op:
                    observer(op, frame)
        else:
            for step in steps:
                step(frame)
        results = [frame[value] for value in yielded]
        for value in dead_at_end:
            frame.pop(value, None)
        return results

    return run


def require(holds: Any, assertion: str, op: Op, frame: Frame) -> None:
    if not holds.all():
        lane = f", at index {np.argwhere(~holds)[0].tolist()} of the tile" if holds.ndim else ""
        raise KernelFault(f"{assertion} failed (in program {frame.program}{lane})", op.span)


def _freeing(values: Sequence[Value]) -> Step:
    def step(frame: Frame) -> None:
        for value in values:
            frame.pop(value, None)  # an arm that was not taken has not set its values

    return step
