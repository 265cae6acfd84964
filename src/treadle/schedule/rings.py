"""Sends loads through rings in shared memory, so that their copies can be started early or by another role."""

from __future__ import annotations

from treadle.analysis.queries import blocks_in, nesting_in, users_in
from treadle.ir import Block, Builder, Function, Op, Value, tile
from treadle.ir.box import Box
from treadle.ir.layouts import SharedLayout, swizzled
from treadle.schedule.checker import last_readers
from treadle.schedule.kernel import Ring

_SMALLEST_SLOT = 128  # bytes: the copy engine's alignment


def slot_layout(load: Op) -> SharedLayout:
    return swizzled(load.result.shape, load.attrs["access"].axis, load.result.dtype.bytes)


def copies_asynchronously(load: Op) -> bool:
    """Whether threads can copy it without holding it: that takes whole words, and fills with zeros."""
    other = load.operands[2]
    zero_fill = load.operands[1].constant or (other.constant == 0 and str(other.constant)[0] != "-")
    return bool(zero_fill) and load.attrs["access"].width * other.dtype.bytes >= 4


def make_rings(function: Function, loads: dict[Op, tuple[int, Box | None]], frugal: bool) -> list[Ring]:
    """Replace each of `loads`, given with its depth and box, by a push, a wait and a release.

    Loads of one size that follow one another share a ring. In one block, only if `frugal`: it delays the later one.
    """
    nesting, users = nesting_in(function.body), users_in(function.body)
    members: dict[Ring, list[Op]] = {}
    rings: dict[Op, Ring] = {}
    homes = {op: block for block in blocks_in(function.body) for op in block.ops}

    def follows(load: Op, earlier: Op) -> bool:
        """Whether `earlier` is done with its slots when `load` is waited for."""
        ours, theirs = ([homes[op] for op in (*nesting[each], each)] for each in (load, earlier))
        if ours[: len(theirs)] != theirs and theirs[: len(ours)] != ours:
            return True
        tiles, ops = [user.result for user in users[earlier.result] if user.opcode == "to_shared"], function.body.ops
        if not frugal or nesting[load] or nesting[earlier] or len(tiles) != len(users[earlier.result]):
            return False
        return all(ops.index(last_readers(ops, view)[-1]) < ops.index(load) for view in tiles)

    for load, (depth, _) in loads.items():
        size = max(load.result.type.bytes, _SMALLEST_SLOT)
        alike = (ring for ring in members if ring.slot_bytes == size)
        ring = next((ring for ring in alike if all(follows(load, earlier) for earlier in members[ring])), None)
        name = load.result.name or f"line {load.span.line if load.span else '?'}"
        ring = rings[load] = ring or Ring(name, size, 1, load.span)
        ring.depth, ring.swizzled = max(ring.depth, depth), ring.swizzled or slot_layout(load).swizzled
        members.setdefault(ring, []).append(load)
    for block in blocks_in(function.body):
        for load in [op for op in block.ops if op in loads]:
            _replace_load(block, load, rings[load], loads[load][1], users[load.result])
    return list(members)


def _replace_load(block: Block, load: Op, ring: Ring, box: Box | None, users: list[Op]) -> None:
    builder = Builder(Block(), load.span)
    layout = slot_layout(load)
    attrs = {**load.attrs, "ring": ring, "slot": layout, **({"box": box} if box else {})}
    builder.op("ring_push", [*load.operands, *(box.inputs if box else ())], **attrs)
    slot = builder.emit("ring_wait", type=tile(load.result.dtype, load.result.shape, shared=True), ring=ring)
    slot.layout, slot.name = layout, load.result.name
    direct: dict[Value, Value] = {}
    for user in users:
        if user.opcode == "to_shared" and user.result.layout == layout:
            direct[user.result] = slot
        elif user.opcode == "convert":
            user.opcode, user.operands = "from_shared", [slot]
    block.substitute(direct)
    if any(user.opcode != "from_shared" and not (user.results and user.results[0] in direct) for user in users):
        load.opcode, load.operands, load.attrs = "from_shared", [slot], {}
        builder.block.ops.append(load)
    position = block.ops.index(load)
    block.ops[position : position + 1] = builder.block.ops
    for inner in blocks_in(block):
        inner.ops = [op for op in inner.ops if not (op.results and op.results[0] in direct)]
    last = last_readers(block.ops, slot)[-1]
    if last.opcode == "from_shared":  # the assembler sinks reads to their multiply-adds, but not past a release
        last = next((op for op in block.ops if _streams(op, last.result)), last)
    block.ops.insert(block.ops.index(last) + 1, Op("ring_release", [slot], attrs={"ring": ring}, span=load.span))
    views, readers = {slot}, set()
    for op in block.walk():
        if not views.isdisjoint(op.operands):
            readers.add(op.opcode)
            views.update(op.results if op.opcode == "permute" else ())
    ring.read_by_threads |= not readers.isdisjoint(("from_shared", "gather"))
    if "dot_start" in readers and slot.op and (box is None or box.has_edges):
        # What threads copy must be published before the matrix unit reads it. That is slow, so the wait tells which.
        slot.op.attrs.update(publish=True, **({"box": box} if box else {}))
        slot.op.operands = box.inputs if box else []


def _streams(op: Op, operand: Value) -> bool:
    return op.opcode == "dot" and op.attrs["plan"].scalar and operand in op.operands[:2]
