"""Spares `tl.exp` the three further instructions that keep a subnormal result, wherever that changes no bit."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from treadle.analysis.queries import blocks_in, users_in
from treadle.ir import Block, Function, Op, Value
from treadle.ir.types import f32, u32
from treadle.lower.builder import bit_pattern
from treadle.targets.nvidia.builder import PtxBuilder

_KEEPING, _FLUSHING = "ex2.approx.f32 $0, $1;", "ex2.approx.ftz.f32 $0, $1;"
_ABSORBS_SUBNORMALS = 2.0**-100  # adding one to a number of this size or more leaves it as it is
# The two forms agree outside these exponents: above them the result is normal, and below them it rounds to zero.
_FIRST_BITS, _LAST_BITS = bit_pattern(-126.0, f32), bit_pattern(-152.0, f32)
_FEWEST, _MOST = 8, 16  # behind one test: fewer do not repay the branch, and more would hold their registers


def _keeps(op: Op) -> bool:
    return op.opcode == "native" and op.attrs["text"] == _KEEPING


def flush_unseen(threads: Function) -> None:
    """Flush an exponential that is only added to a constant, as in a sigmoid. The sum has the same bits."""
    exponentials = list(filter(_keeps, threads.walk()))
    if not exponentials:
        return
    users = users_in(threads.body)
    for op in exponentials:
        if all(map(_adds_a_constant, users[op.result])):
            op.attrs["text"] = _FLUSHING


def _adds_a_constant(op: Op) -> bool:
    return op.opcode in ("add", "sub") and any(abs(value.constant or 0) >= _ABSORBS_SUBNORMALS for value in op.operands)


def flush_when_none_is_subnormal(threads: Function, capability: int) -> None:
    """Safe because each thread tests its exponents. From sm90 on, that takes one instruction for each."""
    for block in list(blocks_in(threads.body)):
        for group in [group for group in _groups(block) if len(group) >= _FEWEST]:
            end = block.ops.index(group[-1])
            before = [op for op in block.ops[:end] if op not in group]
            block.ops[: end + 1] = before + _behind_a_test(group, capability)


def _groups(block: Block) -> Iterator[list[Op]]:
    """Exponentials of one source line, of which nothing needs any before the last."""
    group: list[Op] = []
    for op in block.ops:
        if group and _ends(group, op):
            yield group
            group = []
        if _keeps(op):
            group.append(op)
    yield group


def _ends(group: list[Op], op: Op) -> bool:
    return len(group) == _MOST or op.span != group[0].span or any(value.op in group for value in op.inputs())


def _behind_a_test(group: list[Op], capability: int) -> list[Op]:
    builder, exponents = PtxBuilder(Block(), capability), [op.operands[0] for op in group]
    builder.span = group[0].span

    def powers(text: str) -> list[Value]:
        return [builder.pure(text, f32, exponent) for exponent in exponents]

    distances = [builder.apply("add", builder.bitcast(exponent, u32), -_FIRST_BITS) for exponent in exponents]
    nearest = distances[0]
    for distance in distances[1:]:
        nearest = builder.emit("min", distance, nearest)
    is_safe = builder.apply("gt", nearest, _LAST_BITS - _FIRST_BITS)
    builder.branch(is_safe, partial(powers, _FLUSHING), partial(powers, _KEEPING), rare=(False, True))
    branch = builder.block.ops[-1]
    branch.results = [op.result for op in group]
    for result in branch.results:
        result.op = branch
    return builder.block.ops
