"""Finds the buffers of a scheduled kernel, their aliases and their lifetimes."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.analysis.queries import Flow, nesting_in, users_in
from treadle.analysis.threads import divergent_ops
from treadle.hardware.machine import Machine
from treadle.ir import Function, Op, Span, Value
from treadle.ir.opcodes import LOOPS
from treadle.layout.movement import plan_conversion, stays_in_thread
from treadle.layout.reduction import plan_of
from treadle.schedule.kernel import Ring

SWIZZLE_PERIOD = 1024  # the hardware swizzles by address, so a swizzled buffer starts at a multiple of this
BARRIER_BYTES = 8
_SMALL = 256  # bytes: scratch this small is not worth the barrier that sharing it with its neighbour would take


@dataclass(eq=False)
class Buffer:
    name: str
    bytes: int
    alignment: int
    span: Span | None
    first: int = 0  # it lives from this op to that one, counting ops in source order
    last: int = 0
    offset: int = 0

    def meets(self, other: Buffer) -> bool:
        return self.first <= other.last and other.first <= self.last

    def overlaps(self, other: Buffer) -> bool:
        return self.offset < other.offset + other.bytes and other.offset < self.offset + self.bytes


def warps_by_op(function: Function, warps: int) -> dict[Op, int]:
    counts = dict.fromkeys(function.walk(), warps)
    for op in function.body.ops:
        for role, block in zip(op.attrs["roles"], op.blocks, strict=True) if op.opcode == "roles" else ():
            counts.update(dict.fromkeys(block.walk(), role.warps))
    return counts


class Buffers:
    """`of` has the buffer that each op or ring allocates. Views (transposes, slots, carried values) only alias."""

    def __init__(self, function: Function, machine: Machine, warps: int, frugal: bool) -> None:
        self.machine, self.frugal = machine, frugal
        self.flow, self.nesting, self.users = Flow(function.body), nesting_in(function.body), users_in(function.body)
        self.position = {op: index for index, op in enumerate(self.nesting)}
        self.divergent = divergent_ops(function, self.flow)
        self.warps = warps_by_op(function, warps)
        self.of: dict[Op | Ring, Buffer] = {}
        self.barriers: dict[Ring, Buffer] = {}  # a full one and an empty one for each slot
        self.read_by_dot: dict[int, set[Buffer]] = {}  # by the tag of an asynchronous dot
        self._named: dict[int, Buffer] = {}
        for op in self.nesting:
            self._allocate(op)
        for op in self.nesting:
            self._extend_lives(op)
        self._separate_small_scratch()

    def all(self) -> list[Buffer]:
        return [*dict.fromkeys(self.of.values()), *self.barriers.values()]

    def behind(self, view: Value) -> set[Buffer]:
        """The buffers that `view` may be a part of."""
        found, seen, work = set(), {view}, [view]
        for value in work:
            if op := value.made_by("to_shared", "ring_wait"):
                found.add(self.of[op.attrs.get("ring", op)])
                continue
            fresh = [source for source in self.flow.sources(value) if source.type.shared and source not in seen]
            seen.update(fresh)
            work += fresh
        return found

    def read_by(self, op: Op) -> set[Buffer]:
        if op.opcode == "dot_wait":
            return self.read_by_dot.get(op.attrs["tag"], set())
        return {buffer for value in op.operands if value.type.shared for buffer in self.behind(value)}

    def _scratch_bytes(self, op: Op) -> int:
        match op.opcode:
            case "to_shared":
                return op.result.type.bytes
            case "convert" if op.operands[0].layout and not stays_in_thread(op.operands[0].layout, op.result.layout):
                plan = plan_conversion(
                    op.operands[0].layout, op.result.layout, op.result.dtype.bytes, self.machine, self.frugal
                )
                op.attrs["plan"] = plan
                return plan.scratch_bytes
            case "reduce" | "scan":
                return plan_of(op).scratch_bytes
            case "histogram":
                return op.result.type.size * 4
            case "atomic" | "load" if self._is_made_once(op):
                return op.result.type.bytes
            case "copy_out":
                return int(op.attrs["pieces"].bytes * op.attrs["buffers"] * self.warps[op])
        return 0

    def _is_made_once(self, access: Op) -> bool:
        """Whether one thread makes it and tells those that hold copies, which could otherwise see other values."""
        if access.opcode == "load":
            parted = not self.divergent.isdisjoint(self.nesting[access])
            if parted or not access.attrs.get("volatile"):
                return False
        return bool(self.users[access.result]) and (not access.result.shape or 0 in access.attrs["layout"].threads)

    def _allocate(self, op: Op) -> None:
        here, ring = self.position[op], op.attrs.get("ring")
        if ring is not None and ring not in self.of:
            alignment = SWIZZLE_PERIOD if ring.swizzled else 128
            self.of[ring] = Buffer(
                f"ring of {ring.depth} x {ring.name}", ring.slot_bytes * ring.depth, alignment, ring.span, here, here
            )
            self.barriers[ring] = Buffer(
                f"barriers of {ring.name}",
                2 * BARRIER_BYTES * ring.depth,
                BARRIER_BYTES,
                ring.span,
                0,
                len(self.position),
            )
        elif size := self._scratch_bytes(op):
            swizzled = op.opcode == "copy_out" or (op.opcode == "to_shared" and op.result.layout.swizzled)
            what = {"to_shared": "tile", "copy_out": "staging of a store"}.get(op.opcode, f"scratch of a {op.opcode}")
            self.of[op] = Buffer(what, size, SWIZZLE_PERIOD if swizzled else 16, op.span, here, here)
        if "buffer" in op.attrs:
            self.of[op] = self._named.setdefault(op.attrs["buffer"], self.of[op])
            self._cover(self.of[op], op)
        if op.opcode == "dot_start":
            self.read_by_dot.setdefault(op.attrs["tag"], set()).update(self.read_by(op))

    def _cover(self, buffer: Buffer, op: Op) -> None:
        buffer.first = min(buffer.first, self.position[op])
        buffer.last = max(buffer.last, self.position[op.blocks[-1].ops[-1] if op.blocks else op])

    def _extend_lives(self, op: Op) -> None:
        around = self.nesting[op]
        loops = [outer for outer in around if outer.opcode in LOOPS]
        own = self.of.get(op.attrs.get("ring", op))
        if own and (op.opcode == "copy_out" or "ring" in op.attrs):  # what is in flight outlives loops
            self._cover(own, loops[0] if loops else op)
            if op.opcode == "copy_out":
                own.last = len(self.position)
        if (
            own
            and around
            and around[0].opcode == "roles"
            and self.position[op] > self.position[around[0].blocks[0].ops[-1]]
        ):
            own.first = 0  # the producer runs beside all of the computing role
            if "ring" not in op.attrs:
                own.last = len(self.position)
        for buffer in self.read_by(op):
            self._cover(buffer, op)
            for loop in loops:  # what comes from outside a loop, or goes round it, lives all through it
                if buffer.first <= self.position[loop] or (op.opcode == "yield" and loop is around[-1]):
                    self._cover(buffer, loop)

    def _separate_small_scratch(self) -> None:
        small = [(op, buffer) for op, buffer in self.of.items() if isinstance(op, Op) and buffer.bytes <= _SMALL]
        for (op, buffer), (following, _) in zip(small, small[1:] + small[-1:], strict=True):
            buffer.last = max(buffer.last, self.position[following])
            for loop in [outer for outer in self.nesting[op] if outer.opcode in LOOPS][-1:]:
                self._cover(buffer, loop)
