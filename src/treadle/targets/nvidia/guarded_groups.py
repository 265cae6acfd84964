"""Puts a thread's like instructions behind one test, which chooses a short form for them all, or the general one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from treadle.analysis.queries import blocks_in
from treadle.ir import Block, Function, Op, Value
from treadle.targets.nvidia.builder import PtxBuilder

_MOST = 16  # behind one test: more would hold their registers

Arm = Callable[[PtxBuilder, list[Value]], Sequence[Value]]  # from each instruction's operand to its result


class Shortcut(NamedTuple):
    text: str  # of the `native` instructions that it stands in for, which have one operand
    fewest: int  # that repay a branch
    is_safe: Callable[[PtxBuilder, list[Value]], Value]  # for all these operands
    short: Arm
    general: Arm


def take_shortcut(threads: Function, shortcut: Shortcut, capability: int) -> None:
    for block in list(blocks_in(threads.body)):
        for group in [group for group in _groups(block, shortcut.text) if len(group) >= shortcut.fewest]:
            end = block.ops.index(group[-1])
            before = [op for op in block.ops[:end] if op not in group]
            block.ops[: end + 1] = before + _behind_a_test(group, shortcut, PtxBuilder(Block(), capability))


def each(text: str) -> Arm:
    """The arm with one such instruction for each operand."""
    return lambda builder, operands: [builder.pure(text, operand.dtype, operand) for operand in operands]


def _groups(block: Block, text: str) -> Iterator[list[Op]]:
    """Instructions of one source line, of which nothing needs any before the last."""
    group: list[Op] = []
    for op in block.ops:
        if group and _ends(group, op):
            yield group
            group = []
        if op.opcode == "native" and op.attrs["text"] == text:
            group.append(op)
    yield group


def _ends(group: list[Op], op: Op) -> bool:
    return len(group) == _MOST or op.span != group[0].span or any(value.op in group for value in op.inputs())


def _behind_a_test(group: list[Op], shortcut: Shortcut, builder: PtxBuilder) -> list[Op]:
    builder.span, operands = group[0].span, [op.operands[0] for op in group]
    builder.branch(
        shortcut.is_safe(builder, operands),
        lambda: shortcut.short(builder, operands),
        lambda: shortcut.general(builder, operands),
        keeps=(False, True),
    )
    branch = builder.block.ops[-1]
    branch.results = [op.result for op in group]
    for result in branch.results:
        result.op = branch
    return builder.block.ops
