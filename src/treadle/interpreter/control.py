"""Control flow, and the ops whose block is a function of scalars."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.errors import KernelFault
from treadle.interpreter.machine import Frame, Step, compile_block, handles
from treadle.ir import OPCODES, Block, Effect, Op, effect_of
from treadle.support.numerics import numpy_type

_PATIENCE = 16  # rounds of a `while` that watches memory, before other programs get a turn


@handles("program_id", "num_programs")
def _grid_query(op: Op) -> Step:
    axis, result = op.attrs["axis"], op.result

    def step(frame: Frame) -> None:
        coordinates = frame.program if op.opcode == "program_id" else frame.launch.grid
        frame[result] = np.int32(coordinates[axis])

    return step


@handles("for")
def _for(op: Op) -> Step:
    body, number = compile_block(op.blocks[0]), numpy_type(op.operands[0].dtype).type
    breaks = op.attrs.get("breaks")

    def step(frame: Frame) -> None:
        lower, upper, stride, *carried = [frame[x] for x in op.operands]
        if stride == 0 and lower < upper:
            raise KernelFault("the step is 0, so this loop never ends", op.span)
        for index in range(int(lower), int(upper), int(stride) or 1):
            carried = body(frame, (number(index), *carried))
            if breaks and carried[-1]:
                break
        frame.update(zip(op.results, carried, strict=True))

    return step


@handles("while")
def _while(op: Op) -> Step:
    test, body = map(compile_block, op.blocks)
    synchronises = any(inner.opcode == "atomic" or effect_of(inner) & Effect.FENCE for inner in op.walk())
    watches = synchronises and Effect.READ in effect_of(op)

    def step(frame: Frame) -> None:
        carried, rounds = [frame[x] for x in op.operands], 0
        while test(frame, carried)[0]:
            carried = body(frame, carried)
            rounds += 1
            if watches and rounds % _PATIENCE == 0:
                frame.launch.give_way()
        frame.update(zip(op.results, carried, strict=True))

    return step


@handles("if")
def _if(op: Op) -> Step:
    first, second = map(compile_block, op.blocks)

    def step(frame: Frame) -> None:
        condition = frame[op.operands[0]]
        if condition.ndim:  # inside a block of scalars that is run on whole arrays
            values = [np.where(condition, a, b) for a, b in zip(first(frame, ()), second(frame, ()), strict=True)]
        elif condition:
            values = first(frame, ())
        else:
            values = second(frame, ())
        frame.update(zip(op.results, values, strict=True))

    return step


def _takes_arrays(op: Op) -> bool:
    """Whether the step of an op on scalars gives the right result for arrays of them too."""
    is_arithmetic = OPCODES[op.opcode].elementwise and op.opcode not in ("map", "inline_asm")
    return (is_arithmetic or op.opcode in ("const", "if", "yield")) and not any(value.shape for value in op.results)


def _over_arrays(block: Block) -> Callable[[Frame, Sequence[Any]], list[Any]]:
    """A block of scalars as a function of arrays of one shape. Only loops and effects need a run for each element."""
    is_whole = all(map(_takes_arrays, block.walk()))
    run = compile_block(block, on_arrays=is_whole)

    def whole(frame: Frame, arrays: Sequence[Any]) -> list[Any]:
        shape = arrays[0].shape
        return [x if x.shape == shape else np.broadcast_to(x, shape) for x in run(frame, arrays)]

    def by_element(frame: Frame, arrays: Sequence[Any]) -> list[Any]:
        elements = [x.flat for x in arrays]
        rows = [run(frame, row) for row in zip(*elements, strict=True)]
        results = []
        for value, column in zip(block.yielded, zip(*rows, strict=True), strict=True):
            results.append(np.array(column, numpy_type(value.dtype)).reshape(arrays[0].shape))
        return results

    return whole if is_whole else by_element


@handles("reduce")
def _reduce(op: Op) -> Step:
    """Combines neighbours, level by level: (a b) (c d). The last of an odd number waits for the next level."""
    combine = _over_arrays(op.blocks[0])
    before = (slice(None),) * op.attrs["axis"]
    left, right, last = ((*before, part) for part in (slice(0, -1, 2), slice(1, None, 2), slice(-1, None)))
    axis = len(before)

    def step(frame: Frame) -> None:
        tiles = [frame[x] for x in op.operands]
        if op.attrs.get("products"):
            tiles = [np.multiply(*tiles)]
        while (count := tiles[0].shape[axis]) > 1:
            pairs = combine(frame, [x[left] for x in tiles] + [x[right] for x in tiles])
            if count % 2:
                pairs = [np.concatenate([both, x[last]], axis) for both, x in zip(pairs, tiles, strict=True)]
            tiles = pairs
        frame.update(zip(op.results, [x[(*before, 0)] for x in tiles], strict=True))

    return step


@handles("scan")
def _scan(op: Op) -> Step:
    """Each element is combined with the one 1 before it, then 2, then 4, and so on."""
    combine, axis = _over_arrays(op.blocks[0]), op.attrs["axis"]
    direction = slice(None, None, -1 if op.attrs.get("reverse") else 1)
    distances = [1 << level for level in range((op.operands[0].shape[axis] - 1).bit_length())]

    def step(frame: Frame) -> None:
        tiles = [frame[x].swapaxes(0, axis)[direction] for x in op.operands]
        for distance in distances:
            later = combine(frame, [x[:-distance] for x in tiles] + [x[distance:] for x in tiles])
            tiles = [np.concatenate([x[:distance], rest]) for x, rest in zip(tiles, later, strict=True)]
        frame.update(zip(op.results, [x[direction].swapaxes(0, axis) for x in tiles], strict=True))

    return step


@handles("map")
def _map(op: Op) -> Step:
    apply, pack = _over_arrays(op.blocks[0]), op.attrs["pack"]

    def step(frame: Frame) -> None:
        columns = apply(frame, [column for x in op.operands for column in frame[x].reshape(-1, pack).T])
        for index, result in enumerate(op.results):
            frame[result] = np.stack(columns[index * pack : (index + 1) * pack], -1).reshape(result.shape)[()]

    return step
