"""Hands the dots of a loop to a role that only starts them. Their sums reach the computing warps through a ring.

That ring is in tensor memory. With two slots, one program's epilogue runs during the next one's dots.

    sums = to_tensor 0                      sums = to_tensor 0, (ring_reserve)          the issuing role
    for ...:                                for ...:
        sums = dot_start a, b, sums   ->        sums = dot_start a, b, sums
        dot_wait                            ring_publish sums
    sums = dot_wait sums                    sums = ring_wait                            the computing role
    x = from_tensor sums                    x = from_tensor sums, trips > 0
                                            ring_release sums
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from treadle.analysis.queries import (
    VIEWS,
    accumulated_position,
    behind,
    blocks_in,
    deciders_of,
    is_innermost_loop,
    users_in,
    uses_tensor_memory,
)
from treadle.ir import Block, Builder, Function, Op, Space, Value
from treadle.ir.records import Ring
from treadle.layout.tensor_memory import bytes_of
from treadle.schedule.facts import KernelFacts, Obstacle, refusal
from treadle.schedule.rings import slot_layout
from treadle.schedule.scheduling import Scheduling


class Issue(NamedTuple):
    """What it takes for another role to start a loop's dots."""

    loads: set[Op]  # of their operands, which must go through rings that a producer fills
    sums: list[Value]  # each needs a ring


def issue_of(loop: Op, facts: KernelFacts) -> Issue | Obstacle:
    """Safe because that role then needs only rings, and scalars that the producer works out in the same way."""
    dots = [op for op in loop.walk() if op.opcode == "dot_start"]
    if not is_innermost_loop(loop) or not dots or not all(map(uses_tensor_memory, dots)):
        return Obstacle("it is no innermost loop of dots in tensor memory")
    (body,), issue = loop.blocks, Issue(set(), [])
    for dot in dots:
        a, b, _, *scales = dot.operands
        position = accumulated_position(dot, loop, facts.users)
        zeros = None if position is None else loop.operands[3 + position].made_by("to_tensor")
        if zeros is None or not zeros.attrs["zeros"]:
            return Obstacle(f"the dot at {dot.span} does more than add up products from zero")
        loads = [_load_behind(operand, facts) for operand in (a, b)]
        if scales or not all(load in body.ops for load in loads):
            return Obstacle(f"threads make or read an operand of the dot at {dot.span}")
        issue.loads.update(filter(None, loads))
        issue.sums.append(zeros.result)
    needed = [value for op in (*facts.nesting[loop], loop) for value in deciders_of(op)]
    for found in map(facts.box, issue.loads):
        needed += [] if isinstance(found, Obstacle) else found.inputs
    if any(value.shape for value in facts.flow.upstream(needed)):
        return Obstacle("its bounds or its addresses come from a tile")
    return issue


def _load_behind(operand: Value, facts: KernelFacts) -> Op | None:
    """The load whose slot of a ring would be this operand, and would be read by nothing but dots."""
    write = behind(operand, *VIEWS).made_by("to_shared")
    load = write and write.operands[0].made_by("load")
    if write is None or load is None or facts.users[load.result] != [write] or write.result.layout != slot_layout(load):
        return None
    views = [write.result]
    for view in views:
        views += [user.result for user in facts.users[view] if user.opcode in VIEWS]
    return load if all(user.opcode in (*VIEWS, "dot_start") for view in views for user in facts.users[view]) else None


def issue_dots(function: Function, scheduling: Scheduling) -> None:
    _check(scheduling)
    plan, planned = scheduling.plan, {each.loop: each for each in scheduling.plan.issued_loops}
    numbers = itertools.count(len(plan.rings))
    for block in list(blocks_in(function.body)):
        for loop in [op for op in block.ops if op.opcode == "for" and op.attrs.get("id") in planned]:
            (body,), (_, role, slots) = loop.blocks, planned[loop.attrs["id"]]
            body.ops = [op for op in body.ops if op.opcode != "dot_wait"]
            for sums in [op.operands[2] for op in body.ops if op.opcode == "dot_start"]:
                name, size = sums.name or "sums", bytes_of(sums.memory_layout)
                ring = Ring(next(numbers), name, Space.TENSOR, size, slots, False, plan.role(role), plan.roles[0])
                _send_through(ring, block, loop, body.args.index(sums) - 1)


def _check(scheduling: Scheduling) -> None:
    facts, plan = scheduling.facts, scheduling.plan
    readers: dict[Op, str] = {}  # the role that needs each load's ring
    for planned in plan.issued_loops:
        issue = issue_of(facts.ops[planned.loop], facts)
        if isinstance(issue, Obstacle):
            raise refusal(facts.ops[planned.loop], f"has the role {planned.role} start this loop's dots", issue)
        readers |= dict.fromkeys(issue.loads, planned.role)
    consumers = {facts.ops[load.op]: plan.rings[load.ring].consumer for load in plan.ring_loads}
    for load in readers | consumers:
        if consumers.get(load) != (reader := readers.get(load, plan.roles[0].name)):
            raise refusal(load, f"has {reader} read this load", Obstacle("it is in no ring which that role empties"))


def _send_through(ring: Ring, block: Block, loop: Op, index: int) -> None:
    """The loop's carried value at `index`."""
    users, zeros, sums = users_in(block), loop.operands[3 + index].op, loop.results[index]
    assert zeros is not None
    (wait,) = users[sums]
    reserve = Op("ring_reserve", attrs={"ring": ring}, span=zeros.span)
    reserve.results = [sums.like(reserve)]
    block.ops.insert(block.ops.index(zeros), reserve)
    zeros.operands.append(reserve.result)
    del zeros.attrs["buffer"]
    block.ops.insert(block.ops.index(wait), Op("ring_publish", [sums], attrs={"ring": ring}, span=wait.span))
    wait.opcode, wait.operands, wait.attrs = "ring_wait", [], {"ring": ring}
    builder, last = Builder(Block(), wait.span), wait
    has_trips = builder.emit("lt", *loop.operands[:2])
    block.ops.insert(block.ops.index(loop), *builder.block.ops)
    for last in users[wait.result]:  # its one read, unless nothing uses the sums
        last.operands.append(has_trips)
    block.ops.insert(block.ops.index(last) + 1, Op("ring_release", wait.results, attrs={"ring": ring}, span=wait.span))
