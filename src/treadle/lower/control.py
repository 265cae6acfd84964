"""Loops, branches and roles."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from treadle.ir import Block, Op, Value
from treadle.ir.opcodes import LOOPS
from treadle.ir.records import Role
from treadle.ir.types import i1
from treadle.lower.context import Handler, Lowering
from treadle.schedule.grid import is_over_programs

_PIPELINED = frozenset(("ring", "dot", "conversion"))  # a loop with ops that have these gains nothing by unrolling
_FEW_ADDRESSES = 12  # each may hold two more registers, once its unchanging part is hoisted


def _is_packed(like: Value) -> bool:
    return like.dtype is not i1 and like.dtype.bits < 32


def _flatten(lowering: Lowering, values: Sequence[Value], likes: Sequence[Value]) -> list[Value]:
    """The registers that hold `values`, laid out as `likes`. Narrow elements travel packed, as the chip holds them."""
    registers = []
    for value, like in zip(values, likes, strict=True):
        if like.type.in_memory or not like.shape:
            registers.append(lowering.scalars[value])
            continue
        elements = list(map(lowering.reader(value, like.held), like.register_layout.offsets))
        registers += lowering.builder.to_words(elements) if _is_packed(like) else elements
    return registers


def _bind(lowering: Lowering, values: Sequence[Value], registers: Sequence[Value]) -> None:
    rest = iter(registers)
    for value in values:
        if value.type.in_memory or not value.shape:
            lowering.scalars[value] = next(rest)
            continue
        elements: list[Value] = []
        while len(elements) < len(value.register_layout.offsets):
            register = next(rest)
            elements += lowering.builder.unpack(register, value.dtype) if _is_packed(value) else [register]
        lowering.tiles[value] = dict(zip(value.register_layout.offsets, elements, strict=True))


def _has_a_loop_of_tiles(loop: Op) -> bool:
    """What is hoisted past such a loop holds registers that it needs. One of scalars, as for a lock, needs few."""
    inner_loops = (op for block in loop.blocks for op in block.walk() if op.opcode in LOOPS)
    return any(value.shape for inner in inner_loops for op in inner.walk() for value in op.operands)


def _addresses_in(loop: Op, lowering: Lowering) -> float:
    """That a thread works out in one trip. The trips of a batch differ by little, but count all the same."""
    by_threads = (op for op in loop.walk() if "access" in op.attrs and "box" not in op.attrs)
    vectors = sum(op.operands[0].type.size // op.attrs["access"].vector for op in by_threads)
    return vectors / (lowering.role.warps * lowering.machine.lanes)


def _only_trip(lowering: Lowering, loop: Op, arguments: Sequence[Value]) -> None:
    """With no loop around it, its index and its first values are constants, as are the counts of a running mean."""
    (body,) = loop.blocks
    _bind(lowering, body.args, arguments)
    lowering.lower(body.ops[:-1])
    _bind(lowering, loop.results, _flatten(lowering, body.yielded, loop.results))


def _loop(lowering: Lowering, op: Op) -> None:
    builder, fixed = lowering.builder, len(op.operands) - len(op.results)
    bounds = [lowering.scalars[value] for value in op.operands[:fixed]]
    initial = _flatten(lowering, op.operands[fixed:], op.results)
    if op.opcode == "for" and [bound.constant for bound in bounds] == [0, 1, 1]:
        _only_trip(lowering, op, bounds[:1] + initial)
        return
    blocks, outer_regroups = [], builder.regroups
    builder.regroups = _addresses_in(op, lowering) <= _FEW_ADDRESSES
    for block in op.blocks:
        arguments = [Value(value.type) for value in bounds[:1] + initial]
        with builder.inside(Block(arguments), hoist=not _has_a_loop_of_tiles(op)) as lowered:
            _bind(lowering, block.args, arguments)
            lowering.lower(block.ops[:-1])
            likes = op.results if block is op.blocks[-1] else block.yielded
            builder.op("yield", _flatten(lowering, block.yielded, likes))
        blocks.append(lowered)
    builder.span, builder.regroups = op.span, outer_regroups
    pipelined = any(not _PIPELINED.isdisjoint(inner.attrs) for inner in op.walk())
    loop = builder.op(op.opcode, bounds + initial, blocks=blocks, rolled=pipelined or "batch" in op.attrs)
    if is_over_programs(op):
        loop.attrs["over_programs"] = True
    _bind(lowering, op.results, loop.results)


def _if(lowering: Lowering, op: Op) -> None:
    def arm(block: Block) -> list[Value]:
        lowering.lower(block.ops[:-1])
        results = _flatten(lowering, block.yielded, op.results)
        lowering.end_arm(op)
        return results

    then, otherwise = (partial(arm, block) for block in op.blocks)
    gives_tiles = any(value.held for value in op.results)  # their arithmetic would be hoisted, and so always be done
    condition = lowering.scalars[op.operands[0]]
    _bind(lowering, op.results, lowering.builder.branch(condition, then, otherwise, keeps=(gives_tiles, gives_tiles)))


def _roles(lowering: Lowering, op: Op) -> None:
    builder, thread, warp = lowering.builder, lowering.thread, lowering.warp

    def work(block: Block) -> None:
        lowering.lower(block.ops[:-1])
        lowering.end_role()

    def play(role: Role, block: Block) -> None:
        lowering.role = role  # it starts at a multiple of its size, so the low bits count within it
        lowering.thread = builder.apply("and", thread, role.warps * lowering.machine.lanes - 1)
        lowering.warp = builder.apply("and", warp, role.warps - 1)
        lowering.begin_role()
        works = builder.apply("lt", warp, role.first_warp + role.warps) if role.warps < role.reserved else builder.true
        builder.branch(works, partial(work, block))

    def play_one_of(parts: Sequence[tuple[Role, Block]]) -> None:
        *earlier, (role, block) = parts
        if earlier:
            is_own = builder.apply("ge", warp, role.first_warp)
            builder.branch(is_own, partial(play, role, block), partial(play_one_of, earlier))
        else:
            play(role, block)

    play_one_of(list(zip(op.attrs["roles"], op.blocks, strict=True)))


HANDLERS: dict[str, Handler] = {
    "for": _loop,
    "while": _loop,
    "if": _if,
    "roles": _roles,
    "barrier": lambda lowering, _: lowering.sync(),
    "sync": lambda lowering, op: lowering.sync(op.attrs["fences"]),
}
