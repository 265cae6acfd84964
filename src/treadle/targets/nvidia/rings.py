"""Rings, with two mbarriers for each slot.

One counts the filling warps and the bytes in flight, and completes when the slot is full. The other counts the
emptying warps as they release it. Each end of a ring keeps a cursor: a slot, and the parity of its round. Rings that
move in step share all of these.
"""

from __future__ import annotations

from treadle.ir import Op, Space, Value
from treadle.ir.layouts import log2
from treadle.ir.records import Ring
from treadle.lower.boxes import place_box
from treadle.lower.context import Handler
from treadle.memory.buffers import BARRIER_BYTES
from treadle.targets.nvidia import copies, mbarriers
from treadle.targets.nvidia.context import PtxLowering
from treadle.targets.nvidia.tensor_memory import as_address, column_of

_FULL, _EMPTY = 0, 1


def _barrier(lowering: PtxLowering, ring: Ring, kind: int, slot: Value) -> Value:
    builder, first = lowering.builder, lowering.buffers.barriers[ring].offset + kind * ring.slots * BARRIER_BYTES
    return builder.apply("add", builder.emit("add", lowering.shared, builder.apply("mul", slot, BARRIER_BYTES)), first)


def _slot_address(lowering: PtxLowering, ring: Ring, slot: Value) -> Value:
    first, size = _first_slot(lowering, ring)
    return lowering.builder.emit("add", first, lowering.builder.apply("mul", slot, size))


def _slot_of(lowering: PtxLowering, ring: Ring, view: Value) -> Value:
    builder, (first, size) = lowering.builder, _first_slot(lowering, ring)
    address = column_of(lowering, view) if ring.space is Space.TENSOR else lowering.scalars[view]
    return builder.apply("shr", builder.emit("sub", address, first), log2(size))


def _first_slot(lowering: PtxLowering, ring: Ring) -> tuple[Value, int]:
    """Its address and its size, in bytes of shared memory or in columns of tensor memory."""
    if ring.space is Space.TENSOR:
        return lowering.builder.index(as_address(lowering.buffers.of[ring].offset)), as_address(ring.slot_bytes)
    return lowering.scratch(ring), ring.slot_bytes


def _variable(ring: Ring, end: str, part: str) -> str:
    return f"{end}_{part}{ring.number}"


def _advance(lowering: PtxLowering, ring: Ring, end: str) -> tuple[Value, Value]:
    """The cursor's slot and parity, before it moves on."""
    builder, names = lowering.builder, [_variable(ring, end, part) for part in ("slot", "parity")]
    slot, parity = (builder.op("get", variable=name).result for name in names)
    slot = builder.assume_bits(slot, (1 << (ring.slots - 1).bit_length()) - 1) if ring.slots > 1 else builder.index(0)
    wraps = builder.apply("eq", slot, ring.slots - 1)
    following = builder.emit("select", wraps, builder.index(0), builder.apply("add", slot, 1))
    builder.op("set", [following], variable=names[0])
    builder.op("set", [builder.emit("select", wraps, builder.apply("xor", parity, 1), parity)], variable=names[1])
    return slot, parity


def _leaders(lowering: PtxLowering) -> list[Ring]:
    return sorted({part.leader for part in lowering.ring_parts.values()})


def initialise_barriers(lowering: PtxLowering) -> None:
    """For one thread to run."""
    for ring in _leaders(lowering):
        for kind, role in ((_FULL, ring.producer), (_EMPTY, ring.consumer)):
            for slot in range(ring.slots):
                mbarriers.initialise(lowering, _barrier(lowering, ring, kind, lowering.builder.index(slot)), role.warps)


def initialise_cursors(lowering: PtxLowering) -> None:
    builder = lowering.builder
    for ring in _leaders(lowering):
        for end in ("push", "wait"):
            builder.op("set", [builder.index(0)], variable=_variable(ring, end, "slot"))
            # The round before the first counts as complete, so the first pushes find their slots empty.
            builder.op("set", [builder.index(end == "push")], variable=_variable(ring, end, "parity"))


def _cursor(lowering: PtxLowering, op: Op, end: str, awaited: int) -> Value:
    """The slot of a push or a wait. The first of its group moves the cursor on, and waits for that slot."""
    leader, step = lowering.ring_parts[op]
    if op is step[0]:
        slot, parity = _advance(lowering, leader, end)
        mbarriers.wait(lowering, _barrier(lowering, leader, awaited, slot), parity)
        lowering.ring_slots[step[0]] = slot
    return lowering.ring_slots[step[0]]


def _push(lowering: PtxLowering, op: Op) -> None:
    builder, (leader, step) = lowering.builder, lowering.ring_parts[op]
    inside, exact, corner = place_box(lowering, op)
    slot, later = _cursor(lowering, op, "push", _EMPTY), step[step.index(op) + 1 :]
    address, full = _slot_address(lowering, op.attrs["ring"], slot), _barrier(lowering, leader, _FULL, slot)

    sender = (step.index(op) + 1) % lowering.role.warps  # warps take turns; the first has the most of small copies

    def start_tma() -> None:
        if op.attrs.get("fence"):  # threads have read the slot, and TMA must come after them
            builder.effect("fence.proxy.async.shared::cta;")
        action = "expect_tx.shared.b64" if later else "arrive.expect_tx.shared.b64 _,"
        builder.effect(f"mbarrier.{action} [$0], {op.operands[2].type.bytes};", full)
        copies.load_boxes(lowering, op, corner, address, full)

    def arrive() -> None:
        if not later:
            builder.effect("mbarrier.arrive.shared.b64 _, [$0];", full, when=lowering.leader())

    def by_tma() -> None:
        if not later and len(step) > 1:  # the arrival also speaks for what the warp's threads copied before
            builder.op("warp_sync")
        builder.branch(
            builder.apply("eq", lowering.warp, sender), lambda: builder.branch(lowering.leader(), start_tma), arrive
        )

    def track_copies() -> None:
        if all("box" in other.attrs for other in later):  # or else a later push does, for these copies too
            builder.effect("cp.async.mbarrier.arrive.shared.b64 [$0];", full)

    def by_threads() -> None:
        copies.load_vectors(lowering, op, address)
        # Inside the edges, an offset overflowed. That is so rare that we may wait here, and spare readers the test.
        builder.branch(
            inside, lambda: builder.effect("cp.async.wait_all;\nfence.proxy.async.shared::cta;"), track_copies
        )
        if not later:
            mbarriers.arrive(lowering, full)

    builder.branch(exact, by_tma, by_threads, keeps=(False, True))


def _ring_wait(lowering: PtxLowering, op: Op) -> None:
    slot = _cursor(lowering, op, "wait", _FULL)
    if op.attrs.get("fence"):
        at_edge = lowering.builder.negation(place_box(lowering, op).is_inside)
        lowering.builder.branch(at_edge, lambda: lowering.builder.effect("fence.proxy.async.shared::cta;"))
    lowering.scalars[op.result] = _slot_address(lowering, op.attrs["ring"], slot)


def _release(lowering: PtxLowering, op: Op) -> None:
    """A role that only starts dots never waits for them, so they free their slots themselves."""
    (leader, step), computes = lowering.ring_parts[op], lowering.role == lowering.plan.roles[0]
    if op is step[-1]:
        arrive = mbarriers.arrive if computes else mbarriers.arrive_after_dots
        arrive(lowering, _barrier(lowering, leader, _EMPTY, _slot_of(lowering, op.attrs["ring"], op.operands[0])))


def _reserve(lowering: PtxLowering, op: Op) -> None:
    lowering.scalars[op.result] = _slot_address(lowering, op.attrs["ring"], _cursor(lowering, op, "push", _EMPTY))


def _publish(lowering: PtxLowering, op: Op) -> None:
    leader, step = lowering.ring_parts[op]
    if op is step[-1]:
        slot = _slot_of(lowering, op.attrs["ring"], op.operands[0])
        mbarriers.arrive_after_dots(lowering, _barrier(lowering, leader, _FULL, slot))


HANDLERS: dict[str, Handler] = {
    "ring_push": _push,
    "ring_wait": _ring_wait,
    "ring_release": _release,
    "ring_reserve": _reserve,
    "ring_publish": _publish,
}
