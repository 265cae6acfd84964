"""How often each op of a kernel runs in one program, on average, from the launch's grid and scalars alone.

The bounds of loops and the conditions of branches are worked out by the interpreter's own steps, for a sample of the
programs and of each loop's iterations. No memory is read, so a large launch takes no longer than a small one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from treadle.abi.contract import Grid
from treadle.analysis.flow import Flow
from treadle.analysis.queries import deciders_of
from treadle.analysis.trips import max_trips
from treadle.interpreter.launch import scalar_for
from treadle.interpreter.machine import HANDLERS, Frame, Launch
from treadle.ir import Block, Effect, Function, Op, effect_of
from treadle.ir.opcodes import CONTROL
from treadle.support.numerics import numpy_type

ASSUMED_TRIPS = 16  # of a loop whose bounds are in memory
_PROGRAMS, _ITERATIONS = 64, 3  # in each sample
_DEEPEST_SAMPLED = 3  # loops inside more than so many get one iteration
_STEPS = (0.7548776662, 0.5698402910, 0.6180339887)  # spread points evenly over a box, with no period


class Executions:
    def __init__(self, function: Function, grid: Grid, values: Sequence[int | float]) -> None:
        self.of: dict[Op, float] = defaultdict(float)  # of a loop, how often it is entered
        self.trips: dict[Op, float] = defaultdict(float)  # of each loop, over all its entries
        self.assumed: dict[Op, None] = {}  # the loops whose trips are not known
        deciders = [value for op in function.walk() if op.opcode in CONTROL for value in deciders_of(op)]
        needed = {value.op for value in Flow(function.body).upstream(deciders) if value.op}
        self._steps = {op: HANDLERS[op.opcode](op) for op in needed if _is_computable(op)}
        launch, programs = cast(Launch, SimpleNamespace(grid=grid, observer=None)), list(_sample_of(grid))
        with np.errstate(all="ignore"):
            for program in programs:
                frame = Frame(launch, program)
                frame.update({p: scalar_for(p, value) for p, value in zip(function.params, values, strict=True)})
                self._walk(function.body, frame, 1 / len(programs), 0)

    def _walk(self, block: Block, frame: Frame, share: float, depth: int) -> None:
        """A value that is not known is absent from `frame`."""
        for op in block.ops:
            self.of[op] += share
            if op.opcode in CONTROL or op in self._steps:
                for result in op.results:
                    frame.pop(result, None)
            if op.opcode == "if":
                self._branch(op, frame, share, depth)
            elif op.opcode in CONTROL:
                self._loop(op, frame, share, depth)
            elif op in self._steps and all(operand in frame for operand in op.operands):
                self._steps[op](frame)
            else:
                for inner in op.blocks:  # a function of scalars, whose instructions are laid out in full
                    self._walk(inner, frame, share, depth)

    def _branch(self, op: Op, frame: Frame, share: float, depth: int) -> None:
        if op.operands[0] not in frame:  # a guard is taken to hold, and each of two ways to be as likely
            arms = [arm for arm in op.blocks if len(arm.ops) > 1]
            for arm in arms:
                self._walk(arm, frame, share / len(arms), depth)
            return
        arm = op.blocks[0 if frame[op.operands[0]] else 1]
        self._walk(arm, frame, share, depth)
        frame.update({ours: frame[its] for ours, its in zip(op.results, arm.yielded, strict=True) if its in frame})

    def _loop(self, op: Op, frame: Frame, share: float, depth: int) -> None:
        if op.opcode == "while" or not all(bound in frame for bound in op.operands[:3]):
            trips = min(max_trips(op), ASSUMED_TRIPS) if op.opcode == "for" else ASSUMED_TRIPS
            self.assumed[op] = None
            self.trips[op] += share * trips
            for block in op.blocks:
                for argument in block.args:
                    frame.pop(argument, None)
                self._walk(block, frame, share * trips, depth)
            return
        lower, upper, step = (int(frame[bound]) for bound in op.operands[:3])
        indices, (body,) = range(lower, upper, step or 1), op.blocks
        self.trips[op] += share * len(indices)
        count = min(len(indices), _ITERATIONS if depth < _DEEPEST_SAMPLED else 1)
        for number in range(count):
            index = indices[(2 * number + 1) * len(indices) // (2 * count)]
            frame[body.args[0]] = numpy_type(body.args[0].dtype).type(index)
            self._walk(body, frame, share * len(indices) / count, depth + 1)


def _is_computable(op: Op) -> bool:
    is_pure = effect_of(op) is Effect.NONE and op.opcode in HANDLERS and op.opcode not in ("inline_asm", "dot")
    return is_pure and not op.blocks


def _sample_of(grid: Grid) -> Iterator[tuple[Any, ...]]:
    if math.prod(grid) <= _PROGRAMS:
        yield from np.ndindex(*grid)
        return
    for number in range(_PROGRAMS):
        yield tuple(int((0.5 + number * step) % 1 * extent) for step, extent in zip(_STEPS, grid, strict=True))
