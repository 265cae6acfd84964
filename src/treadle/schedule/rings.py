"""Sends loads through rings in shared memory, so that their copies can be started early or by another role.

x = load pointers, mask, 0          ring_push pointers, mask, 0
view = to_shared x            ->    view = ring_wait
dot view, ...                       dot view, ...
                                    ring_release view
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.abi.plan import RingLoad
from treadle.analysis.liveness import registers_of
from treadle.analysis.queries import VIEWS, behind, blocks_in, fills_with_zeros, last_readers, users_in
from treadle.ir import Block, Builder, Effect, Function, Op, OpId, Space, Value, effect_of, tile
from treadle.ir.layouts import SharedLayout, swizzled
from treadle.ir.records import Box, Ring
from treadle.schedule.facts import KernelFacts, Obstacle, ops_by_id, refusal
from treadle.schedule.scheduling import Scheduling

_SMALLEST_SLOT = 128  # bytes: TMA's alignment
_MAX_REGISTERS_READ_EARLY, _MAX_REGISTERS_READ_WHOLE = 32, 64


def slot_layout(load: Op) -> SharedLayout:
    return swizzled(load.result.shape, load.attrs["access"].axis, load.result.dtype.bytes)


def slot_bytes(load: Op) -> int:
    return max(load.result.type.bytes, _SMALLEST_SLOT)


def obstacle_to_ring(load: Op, facts: KernelFacts) -> Obstacle | None:
    if not facts.machine.has_async_copies:
        return Obstacle("the chip has no asynchronous copies")
    if effect_of(load) is not Effect.READ or not load.result.shape:
        return Obstacle("it is volatile, or a scalar")
    if not fills_with_zeros(load) or load.attrs["access"].copied * load.result.dtype.bytes < 4:
        return Obstacle("an asynchronous copy takes aligned words, and fills with zeros")
    return None


def are_in_separate_blocks(load: Op, other: Op, facts: KernelFacts) -> bool:
    """Whether neither's block holds the other. Each is then done with its slots before the other starts."""
    ours, theirs = ([facts.homes[op] for op in (*facts.nesting[each], each)] for each in (load, other))
    return ours[: len(theirs)] != theirs and theirs[: len(ours)] != ours


def comes_after_last_use(load: Op, earlier: Op, facts: KernelFacts) -> bool:
    """Whether both are outside all loops and branches, and `earlier`'s slot is free by the time of `load`."""
    users, ops = facts.users[earlier.result], facts.function.body.ops
    if facts.nesting[load] or facts.nesting[earlier] or any(user.opcode != "to_shared" for user in users):
        return False
    return all(ops.index(last_readers(ops, user.result)[-1]) < ops.index(load) for user in users)


def load_through_rings(function: Function, scheduling: Scheduling) -> None:
    facts, loads = scheduling.facts, scheduling.plan.ring_loads
    numbers = sorted({load.ring for load in loads})
    rings = {number: _ring(number, [load for load in loads if load.ring == number], scheduling) for number in numbers}
    planned, users = {load.op: load for load in loads}, users_in(function.body)
    copies = {op: planned[key] for key, op in ops_by_id(function).items() if key in planned}
    read_by_threads = set()
    for block in blocks_in(function.body):
        for op in [op for op in block.ops if op in copies]:
            box, inputs = None, []
            if copies[op].by_tma:
                found = facts.box(facts.ops[copies[op].op])
                if isinstance(found, Obstacle):
                    raise refusal(op, "has TMA make this load", found)
                box, inputs = found.box, scheduling.copies_of(found.inputs)
            ring = rings[copies[op].ring]
            if not _replace_load(block, op, ring, box, inputs, users[op.result]).isdisjoint(("from_shared", "gather")):
                read_by_threads.add(ring)
    for op in function.walk():
        if op.opcode == "ring_push" and "box" in op.attrs and op.attrs["ring"] in read_by_threads:
            op.attrs["fence"] = True


def _ring(number: int, members: Sequence[RingLoad[OpId]], scheduling: Scheduling) -> Ring:
    """Safe because the loads of one ring never need its slots at the same time, and each fits in a slot."""
    facts, plan = scheduling.facts, scheduling.plan
    loads = [facts.ops[member.op] for member in members]
    for position, load in enumerate(loads):
        if obstacle := obstacle_to_ring(load, facts):
            raise refusal(load, "sends this load through a ring", obstacle)
        for earlier in loads[:position]:
            if not are_in_separate_blocks(load, earlier, facts) and not comes_after_last_use(load, earlier, facts):
                reason = f"the load at {earlier.span} may still need its slots"
                raise refusal(load, "has this load share a ring", Obstacle(reason))
    first = loads[0]
    return Ring(
        number=number,
        name=first.result.name or f"line {first.span.line if first.span else '?'}",
        space=Space.SHARED,
        slot_bytes=max(map(slot_bytes, loads)),
        slots=plan.rings[number].slots,
        swizzled=any(slot_layout(load).swizzled for load in loads),
        producer=plan.role(plan.rings[number].producer),
        consumer=plan.role(plan.rings[number].consumer),
    )


def _replace_load(
    block: Block, load: Op, ring: Ring, box: Box | None, inputs: list[Value], users: list[Op]
) -> set[str]:
    """Returns the opcodes that read the slot."""
    builder, layout = Builder(Block(), load.span), slot_layout(load)
    push = builder.op("ring_push", [*load.operands, *inputs], **load.attrs)
    push.attrs["ring"], push.attrs["slot"] = ring, layout
    wait = builder.op("ring_wait", [], [tile(load.result.dtype, load.result.shape, ring.space)], ring=ring)
    slot = wait.result
    slot.layout, slot.name = layout, load.result.name
    _read_from_slot(block, load, slot, users, builder)
    _sink_large_reads(block, slot)
    _release_after_readers(block, slot, ring)
    readers = _readers(block, slot)
    if box:
        push.attrs["box"] = box
    if "dot_start" in readers and (box is None or box.has_edges):
        # What threads copy needs a proxy fence before tensor cores read it. That is slow, so the wait tells when.
        wait.attrs["fence"], wait.operands = True, inputs
        if box:
            wait.attrs["box"] = box
    return readers


def _read_from_slot(block: Block, load: Op, slot: Value, users: list[Op], builder: Builder) -> None:
    """Put `builder`'s ops in the load's place. A user that wants the slot's own layout takes the slot itself."""
    direct = {user.result: slot for user in users if user.opcode == "to_shared" and user.result.layout == slot.layout}
    for user in users:
        if user.opcode == "convert":
            user.opcode, user.operands = "from_shared", [slot]
    block.substitute(direct)
    if any(user.opcode != "from_shared" and not (user.results and user.results[0] in direct) for user in users):
        load.opcode, load.operands, load.attrs = "from_shared", [slot], {}
        builder.block.ops.append(load)
    position = block.ops.index(load)
    block.ops[position : position + 1] = builder.block.ops
    for inner in blocks_in(block):
        inner.ops = [op for op in inner.ops if not (op.results and op.results[0] in direct)]


def _sink_large_reads(block: Block, slot: Value) -> None:
    """The assembler reads a tile piece by piece as it is used, but only if no wait stands between the two."""
    reads = [op for op in block.ops if op.opcode == "from_shared" and op.operands[0] is slot]
    for read in (op for op in reads if registers_of(op.result) > _MAX_REGISTERS_READ_EARLY):
        moved, tiles = [read], {read.result}
        for user in block.ops[block.ops.index(read) + 1 :]:
            if user.opcode in VIEWS and user.operands[0] in tiles:
                moved.append(user)
                tiles.add(user.result)
            elif user.opcode == "yield" or not tiles.isdisjoint(user.inputs()):
                break
        others = [op for op in block.ops if op not in moved]
        position = others.index(user)
        block.ops = [*others[:position], *moved, *others[position:]]


def _release_after_readers(block: Block, slot: Value, ring: Ring) -> None:
    last = last_readers(block.ops, slot)[-1]
    if last.opcode == "from_shared":  # the assembler sinks reads to their multiply-adds, but not past a release
        last = next((op for op in block.ops if _streams(op, last.result)), last)
    span = slot.op.span if slot.op else None
    block.ops.insert(block.ops.index(last) + 1, Op("ring_release", [slot], attrs={"ring": ring}, span=span))


def _readers(block: Block, slot: Value) -> set[str]:
    views, opcodes = {slot}, set()
    for op in block.walk():
        if not views.isdisjoint(op.operands):
            opcodes.add(op.opcode)
            views.update(op.results if op.opcode in VIEWS else ())
    return opcodes


def _streams(op: Op, operand: Value) -> bool:
    """Whether `op` is a dot that must read this operand a piece at a time."""
    if op.opcode != "dot" or operand not in (behind(value, *VIEWS) for value in op.operands[:2]):
        return False
    return op.attrs["dot"].scalar or registers_of(operand) > _MAX_REGISTERS_READ_WHOLE
