"""Finds the buffers of a scheduled kernel and their lifetimes, and gives them their offsets in each space."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from treadle.analysis.flow import Flow
from treadle.analysis.queries import nesting_in, users_in, uses_tensor_memory
from treadle.analysis.threads import divergent_ops
from treadle.ir import Function, Op, OpId, Space, Span, Value
from treadle.ir.opcodes import LOOPS
from treadle.ir.records import VECTOR_BYTES, WORD_BYTES, Ring, Role
from treadle.layout.reduction import plan_of
from treadle.layout.tensor_memory import bytes_of, bytes_to_allocate
from treadle.schedule.roles import bodies_of

SWIZZLE_PERIOD = 1024  # the hardware swizzles by address, so a swizzled buffer starts at a multiple of this
BARRIER_BYTES = 8
_SLOT_ALIGNMENT = 128  # TMA's
_SMALL = 256  # bytes: scratch this small is not worth the barrier that sharing it with its neighbour would take
_NAMES = {"to_shared": "tile", "copy_in": "slots of a load", "copy_out": "staging of a store"}


@dataclass(eq=False)
class Buffer:
    name: str
    bytes: int
    alignment: int
    span: Span | None
    first: int = 0  # it lives from this op to that one, counting ops in source order
    last: int = 0
    space: Space = Space.SHARED
    offset: int = 0

    def meets(self, other: Buffer) -> bool:
        return self.first <= other.last and other.first <= self.last

    def overlaps(self, other: Buffer) -> bool:
        shares_bytes = self.offset < other.offset + other.bytes and other.offset < self.offset + self.bytes
        return shares_bytes and self.space is other.space


def first_fit(buffers: Iterable[Buffer]) -> int:
    """Places the most aligned first, and then the largest. Returns the bytes used.

    Safe because buffers share bytes only if their lives do not meet, and `barriers.py` then orders their accesses.
    """
    placed: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: (-buffer.alignment, -buffer.bytes)):
        buffer.offset = 0
        for other in sorted(filter(buffer.meets, placed), key=lambda other: other.offset):
            if buffer.overlaps(other):
                end = other.offset + other.bytes
                buffer.offset = end + -end % buffer.alignment
        placed.append(buffer)
    return max((buffer.offset + buffer.bytes for buffer in placed), default=0)


class Buffers:
    """`of` has the buffer that each op or ring allocates. Views (transposes, slots, carried values) only alias."""

    def __init__(self, function: Function, roles: Sequence[Role]) -> None:
        self.flow, self.nesting, self.users = Flow(function.body), nesting_in(function.body), users_in(function.body)
        self.position = {op: index for index, op in enumerate(self.nesting)}
        self.divergent = divergent_ops(function, self.flow)
        self.computing = roles[0]
        self.role = {op: role for role, body in bodies_of(function, roles) for op in body.walk()}
        self.of: dict[Op | Ring, Buffer] = {}
        self.barriers: dict[Ring, Buffer] = {}  # a full one and an empty one for each slot
        self._read_by_dot: dict[OpId, set[Buffer]] = {}
        self._named: dict[str, Buffer] = {}
        for op in self.role:
            self._allocate(op)
        for dot in (op for op in self.role if op.opcode == "dot_start"):
            self._read_by_dot.setdefault(dot.attrs["id"], set()).update(self.read_by(dot))
        self.tensor_address, self.dot_barriers = self._for_tensor_memory()
        for op in self.role:
            self._keep_own_alive(op)
            self._keep_operands_alive(op)
        self._separate_small_scratch()

    @property
    def rings(self) -> list[Ring]:
        return sorted(self.barriers)

    def all(self) -> list[Buffer]:
        others = filter(None, (self.tensor_address, self.dot_barriers))
        return [*dict.fromkeys(self.of.values()), *self.barriers.values(), *others]

    def users_of(self, space: Space) -> list[tuple[str, int, Span | None]]:
        return [(buffer.name, buffer.bytes, buffer.span) for buffer in self.all() if buffer.space is space]

    def pack(self, space: Space) -> int:
        """Give the buffers of one space their offsets. Returns the bytes used."""
        return first_fit(buffer for buffer in self.all() if buffer.space is space)

    def tensor_allocation(self) -> int:
        """The bytes of tensor memory that a block must ask for."""
        return bytes_to_allocate(self.pack(Space.TENSOR))

    def behind(self, view: Value) -> set[Buffer]:
        """The buffers that `view` may be a part of."""
        makers = self.makers(view, lambda op: op.attrs.get("ring", op) in self.of)
        return {self.of[op.attrs.get("ring", op)] for op in makers}

    def makers(self, view: Value, counts: Callable[[Op], bool]) -> list[Op]:
        """Of the ops that count, the last ones that `view` may have come through."""
        found, seen, work = [], {view}, [view]
        for value in work:
            if value.op and counts(value.op):
                found.append(value.op)
                continue
            dot = value.made_by("dot_start")
            sources = dot.operands[2:3] if dot else self.flow.sources(value)
            fresh = [source for source in sources if source.type.in_memory and source not in seen]
            seen.update(fresh)
            work += fresh
        return found

    def read_by(self, op: Op) -> set[Buffer]:
        if op.opcode == "dot_wait":
            return self._read_by_dot.get(op.attrs["id"], set())
        return {buffer for value in op.operands if value.type.in_memory for buffer in self.behind(value)}

    def _allocate(self, op: Op) -> None:
        here, ring = self.position[op], op.attrs.get("ring")
        if ring is not None and ring not in self.of:
            self._allocate_ring(ring, op)
        elif op.opcode == "to_tensor" and "buffer" in op.attrs:
            size = bytes_of(op.result.memory_layout)
            self.of[op] = Buffer("tile", size, size, op.span, here, here, Space.TENSOR)
        elif size := self._scratch_bytes(op):
            swizzled = op.opcode == "copy_out" or (op.opcode == "to_shared" and op.result.memory_layout.swizzled)
            what = _NAMES.get(op.opcode, f"scratch of a {op.opcode}")
            self.of[op] = Buffer(what, size, SWIZZLE_PERIOD if swizzled else VECTOR_BYTES, op.span, here, here)
        if "buffer" in op.attrs:
            self.of[op] = self._named.setdefault(op.attrs["buffer"], self.of[op])
            self._cover(self.of[op], op)

    def _for_tensor_memory(self) -> tuple[Buffer | None, Buffer | None]:
        """A word for its address, and an mbarrier for each dot that the computing warps may have in flight."""
        dots = [op for op in self.role if op.opcode == "dot_start" and uses_tensor_memory(op)]
        if not dots:
            return None, None
        span, end = dots[0].span, len(self.position)
        address = Buffer("address of tensor memory", WORD_BYTES, WORD_BYTES, span, 0, end)
        # No dot starts twice between two waits.
        flying = sum(self.role[dot] == self.computing for dot in dots)
        flying += max(op.attrs.get("pending", 0) for op in self.role)
        size = BARRIER_BYTES << (flying - 1).bit_length()
        return address, Buffer("barriers of dots", size, BARRIER_BYTES, span, 0, end) if flying else None

    def _allocate_ring(self, ring: Ring, user: Op) -> None:
        here, alignment = self.position[user], SWIZZLE_PERIOD if ring.swizzled else _SLOT_ALIGNMENT
        if ring.space is Space.TENSOR:
            alignment = ring.slot_bytes
        name, size = f"ring of {ring.slots} x {ring.name}", ring.slot_bytes * ring.slots
        self.of[ring] = Buffer(name, size, alignment, user.span, here, here, ring.space)
        name, size = f"barriers of {ring.name}", 2 * BARRIER_BYTES * ring.slots
        self.barriers[ring] = Buffer(name, size, BARRIER_BYTES, user.span, 0, len(self.position))

    def _scratch_bytes(self, op: Op) -> int:
        match op.opcode:
            case "to_shared":
                return op.result.type.bytes
            case "copy_in":
                return op.attrs["slots"] * op.result.type.bytes
            case "convert" if "conversion" in op.attrs:
                return op.attrs["conversion"].scratch_bytes
            case "reduce" | "scan":
                return plan_of(op).scratch_bytes
            case "histogram":
                return op.result.type.size * 4
            case "atomic" | "load" if self._is_made_once(op):
                return op.result.type.bytes
            case "copy_out":
                return op.attrs["pieces"].bytes * op.attrs["staging"] * self.role[op].warps
        return 0

    def _is_made_once(self, access: Op) -> bool:
        """Whether one thread makes it and tells those that hold copies, which could otherwise see other values."""
        if access.opcode == "load":
            parted = not self.divergent.isdisjoint(self.nesting[access])
            if parted or not access.attrs.get("volatile"):
                return False
        return bool(self.users[access.result]) and (not access.result.shape or 0 in access.attrs["layout"].threads)

    def _cover(self, buffer: Buffer, op: Op) -> None:
        buffer.first = min(buffer.first, self.position[op])
        buffer.last = max(buffer.last, self.position[op.blocks[-1].ops[-1] if op.blocks else op])

    def _loops_around(self, op: Op) -> list[Op]:
        return [outer for outer in self.nesting[op] if outer.opcode in LOOPS]

    def _keep_own_alive(self, op: Op) -> None:
        own, in_ring = self.of.get(op.attrs.get("ring", op)), "ring" in op.attrs
        if own is None:
            return
        if in_ring or op.opcode == "copy_out":  # what is in flight outlives loops
            self._cover(own, next(iter(self._loops_around(op)), op))
        in_producer = self.role[op] != self.computing  # which runs beside all of the other roles
        if in_producer:
            own.first = 0
        if op.opcode == "copy_out" or (in_producer and not in_ring):
            own.last = len(self.position)

    def _keep_operands_alive(self, op: Op) -> None:
        for buffer in self.read_by(op):
            self._cover(buffer, op)
            for loop in self._loops_around(op):
                comes_from_outside = buffer.first <= self.position[loop]
                goes_round = op.opcode == "yield" and loop is self.nesting[op][-1]
                if comes_from_outside or goes_round or self._waits_for_last_trip(op, loop):
                    self._cover(buffer, loop)

    def _waits_for_last_trip(self, op: Op, loop: Op) -> bool:
        """Whether it is a wait that stands before its dot, which so runs on through the loop's end and start."""
        if op.opcode != "dot_wait":
            return False
        starts = (other for other in loop.blocks[-1].ops if other.opcode == "dot_start")
        return any(start.attrs["id"] == op.attrs["id"] and self.position[start] > self.position[op] for start in starts)

    def _separate_small_scratch(self) -> None:
        small = [(op, buffer) for op, buffer in self.of.items() if isinstance(op, Op) and buffer.bytes <= _SMALL]
        for (op, buffer), (following, _) in zip(small, small[1:] + small[-1:], strict=True):
            buffer.last = max(buffer.last, self.position[following])
            for loop in self._loops_around(op)[-1:]:
                self._cover(buffer, loop)
