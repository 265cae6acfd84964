"""Places barriers, by one dataflow over the accesses that no barrier has yet separated from what follows.

It covers shared memory by byte range, and global memory by parameter. Rings order their own slots, so they only
take part where they share bytes with something else.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir import Block, Function, Op, Value
from treadle.ir.opcodes import LOOPS
from treadle.layout.linear import Columns
from treadle.memory.buffers import Buffer, Buffers
from treadle.passes.queries import ACCESSES


class _Own(NamedTuple):
    """Accesses in which each thread keeps to the same addresses."""

    pointer: Value
    threads: Columns


class Touch(NamedTuple):
    place: Buffer | frozenset[int] | None  # a buffer, or the parameters pointed into (None: any)
    writes: bool
    owner: object = None  # touches with one owner order themselves: a ring, or threads that keep to their own bytes
    background: bool = False  # made by the matrix unit or the copy engine, which see writes only once published
    writers: object = None  # of global memory: equal where each element of a tile is written by the same thread


class State(NamedTuple):
    pending: frozenset[Touch] = frozenset()
    unpublished: frozenset[Touch] = frozenset()

    def merged(self, other: State) -> State:
        return State(self.pending | other.pending, self.unpublished | other.unpublished)

    def disowning(self, pointers: set[Value]) -> State:
        """In another trip, a thread has other addresses in these pointers."""
        moved = {touch for touch in self.pending if isinstance(touch.owner, _Own) and touch.owner.pointer in pointers}
        return self._replace(pending=self.pending - moved | {touch._replace(owner=None) for touch in moved})

    def synchronised(self, publish: bool) -> State:
        return State(frozenset(), frozenset() if publish else self.unpublished)


def _collide(earlier: Touch, later: Touch) -> bool:
    if earlier.owner is not None and earlier.owner == later.owner:
        return False
    a, b = earlier.place, later.place
    if isinstance(a, Buffer) or isinstance(b, Buffer):
        return isinstance(a, Buffer) and isinstance(b, Buffer) and (earlier.writes or later.writes) and a.overlaps(b)
    # Two tiles that are stored alike meet only if one is shifted against the other, which is the kernel's own race.
    matters = earlier.writes != later.writes or (earlier.writes and earlier.writers != later.writers)
    return matters and (a is None or b is None or bool(a & b))


def insert_barriers(function: Function, buffers: Buffers, cautious: bool) -> None:
    """A `cautious` variant runs when parameters overlap, so any two accesses may meet."""
    roles = [block for op in function.body.ops if op.opcode == "roles" for block in op.blocks]
    for body in roles or [function.body]:
        _Placer(buffers, cautious).visit(body, State())


class _Placer:
    def __init__(self, buffers: Buffers, cautious: bool) -> None:
        self.buffers, self.cautious = buffers, cautious
        self.rings = {buffer: ring for ring, buffer in buffers.of.items() if not isinstance(ring, Op)}
        self._touches: dict[Op, list[Touch]] = {}

    def touches(self, op: Op) -> list[Touch]:
        """What `op` does before any barrier of its own."""
        if op not in self._touches:
            self._touches[op] = self._find_touches(op)
        return self._touches[op]

    def _find_touches(self, op: Op) -> list[Touch]:
        buffers, found = self.buffers, []
        if op.opcode in ("from_shared", "gather", "dot_start", "dot_wait"):
            found += [Touch(b, False, self.rings.get(b), op.opcode == "dot_start") for b in buffers.read_by(op)]
        if op.opcode == "ring_push":
            found.append(Touch(buffers.of[op.attrs["ring"]], True, op.attrs["ring"], "box" in op.attrs))
        elif op in buffers.of:
            found.append(Touch(buffers.of[op], True, buffers.of[op] if self._keeps_to_warps(op) else None))
        if op.opcode in (*ACCESSES, "ring_push", "copy_out"):
            layout = op.attrs.get("layout")
            alone = layout is not None and 0 not in layout.threads and op.opcode in ACCESSES
            owner = _Own(op.operands[0], layout.threads) if layout and alone else None
            roots = None if self.cautious else buffers.flow.roots(op.operands[0])
            writers = op.operands[0].shape, layout and layout.threads
            found.append(Touch(roots, op.opcode not in ("load", "ring_push"), owner, writers=writers))
        return found

    def _keeps_to_warps(self, op: Op) -> bool:
        return op.opcode == "copy_out" or (op.opcode == "convert" and bool(op.attrs["plan"].within_warps))

    def _needed(self, ops: list[Op], state: State) -> Op | None:
        """The barrier that must come between `state` and `ops`, if any."""
        touches = [touch for op in ops for touch in self.touches(op)]
        publish = any(_collide(old, new) for new in touches if new.background for old in state.unpublished)
        releases = any(op.attrs.get("sem") in ("release", "acq_rel") for op in ops)
        unreleased = releases and any(old.writes and not isinstance(old.place, Buffer) for old in state.pending)
        if publish or unreleased or any(_collide(old, new) for new in touches for old in state.pending):
            return Op("sync", attrs={"publish": publish}, span=ops[0].span)
        return None

    def visit(self, block: Block, state: State) -> State:
        ops = []
        for op in block.ops:
            # What a loop needs only on entry is done once, before it.
            sync = self._needed(list(op.walk()) if op.opcode in LOOPS else [op], state)
            if sync is not None:
                ops.append(sync)
                state = state.synchronised(sync.attrs["publish"])
            ops.append(op)
            state = self._after(op, state)
        block.ops = ops
        return state

    def _after(self, op: Op, state: State) -> State:
        if op.opcode in ("sync", "barrier"):
            return state.synchronised(op.attrs.get("publish", False))
        if op.opcode == "if":
            then, otherwise = (self.visit(block, state) for block in op.blocks)
            return then.merged(otherwise)
        if op.opcode in LOOPS:
            changing = {value for inner in op.walk() for value in inner.results}
            changing.update(value for inner in op.walk() for block in inner.blocks for value in block.args)
            while True:
                reached = state
                for block in op.blocks:
                    reached = reached.merged(self.visit(block, reached).disowning(changing))
                if reached == state:
                    return state
                state = reached
        touches = self.touches(op)
        written = {t for t in touches if t.writes and isinstance(t.place, Buffer) and not t.background}
        state = State(state.pending | set(touches), state.unpublished | written)
        if op in self.buffers.of and op.opcode != "to_shared" and not self._keeps_to_warps(op):
            # It writes its scratch, waits for all warps, and reads.
            return State(frozenset([Touch(self.buffers.of[op], False)]), state.unpublished)
        return state
