"""Places barriers and proxy fences, by one dataflow over the accesses that nothing yet separates from what follows.

Two accesses through different parameters may meet too, since one tensor can be passed twice. Outside loops they get
a barrier, which costs less than a test in every launch. In a loop, the launch is asked to check that the two do
not overlap.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

from treadle.abi.contract import Guard, Guards
from treadle.ir import Block, Effect, Function, Op, Space, Value, effect_of
from treadle.ir.opcodes import LOOPS
from treadle.memory.buffers import Buffers
from treadle.memory.hazards import (
    WRITES_OF_OTHERS,
    Access,
    Accesses,
    GlobalAccess,
    SharedAccess,
    conflict,
    guards_against,
)
from treadle.schedule.grid import is_over_programs


class State(NamedTuple):
    pending: frozenset[Access] = frozenset()  # since the last barrier
    unfenced: frozenset[Access] = frozenset()  # accesses by threads, since the last proxy fence that covers them

    def merged(self, other: State) -> State:
        return State(self.pending | other.pending, self.unfenced | other.unfenced)

    def without(self, other: State) -> State:
        return State(self.pending - other.pending, self.unfenced - other.unfenced)

    def forgetting(self, changed: Container[Value]) -> State:
        def forgotten(accesses: Iterable[Access]) -> frozenset[Access]:
            return frozenset(a.forgetting(changed) if isinstance(a, GlobalAccess) else a for a in accesses)

        return State(*map(forgotten, self))

    def only_shared(self) -> State:
        return State(*(frozenset(a for a in accesses if isinstance(a, SharedAccess)) for accesses in self))

    def synchronised(self, fences: Container[Space] = ()) -> State:
        return State(frozenset(), frozenset(access for access in self.unfenced if _space(access) not in fences))


def _space(access: Access) -> Space:
    return Space.GLOBAL if isinstance(access, GlobalAccess) else access.buffer.space


def insert_barriers(function: Function, buffers: Buffers, guards: set[Guard], waived: Guards) -> None:
    """`guards` are those that the schedule relies on. It may get more, but none of the `waived`."""
    roles = [block for op in function.body.ops if op.opcode == "roles" for block in op.blocks]
    accesses = Accesses(function, buffers)
    for body in roles or [function.body]:
        _Placer(accesses, guards, waived).visit(body, State())


class _Placer:
    def __init__(self, accesses: Accesses, guards: set[Guard], waived: Guards) -> None:
        self.accesses, self.buffers, self.guards, self.waived = accesses, accesses.buffers, guards, waived
        self._stores_by_tma = any(op.opcode == "copy_out" for op in self.buffers.position)
        self._loads_by_tma = any(op.opcode == "ring_push" and "box" in op.attrs for op in self.buffers.position)
        self._left_by_loop: dict[Op, State] = {}

    def visit(self, block: Block, state: State) -> State:
        ops = []
        for op in block.ops:
            if sync := self._barrier_before(op, state):
                ops.append(sync)
                state = self._after(sync, state)
            ops.append(op)
            state = self._after(op, state)
        block.ops = ops
        return state

    def _barrier_before(self, op: Op, state: State) -> Op | None:
        # What a loop needs only on entry is done once, before it. Where threads may part, it can only be done there.
        as_one = op.opcode in LOOPS or op in self.buffers.divergent
        coming = [access for inner in (op.walk() if as_one else [op]) for access in self.accesses.of(inner)]
        if not coming:
            return None
        around = self.buffers.nesting[op]
        if not self.buffers.divergent.isdisjoint(around):  # the author's assembly orders these threads
            coming = [access for access in coming if isinstance(access, SharedAccess)]
        unordered = [(old, new) for new in coming for old in state.pending if conflict(old, new)]
        unseen = [(old, new) for new in coming if new.asynchronous for old in state.unfenced if conflict(old, new)]
        unordered, unseen = self._not_kept_apart(unordered), self._not_kept_apart(unseen)
        if not unordered and not unseen:
            return None
        repeats = any(outer.opcode in LOOPS and not is_over_programs(outer) for outer in around)
        if repeats and self._leave_to_the_launch(unordered + unseen):
            return None
        spaces = sorted({_space(old) for old, _ in unseen}, key=lambda space: space.value)
        return Op("sync", attrs={"fences": tuple(spaces)}, span=op.span)

    def _not_kept_apart(self, conflicts: list[tuple[Access, Access]]) -> list[tuple[Access, Access]]:
        def is_settled(earlier: Access, later: Access) -> bool:
            needed = guards_against(earlier, later, self.waived)
            return needed is not None and needed <= self.guards

        return [pair for pair in conflicts if not is_settled(*pair)]

    def _leave_to_the_launch(self, conflicts: list[tuple[Access, Access]]) -> bool:
        """Safe because each launch compares the storage of these pairs, and on overlap runs another variant."""
        needed = [guards_against(*pair, self.waived) for pair in conflicts]
        if None in needed:
            return False
        self.guards.update(*filter(None, needed))
        return True

    def _after(self, op: Op, state: State) -> State:
        if op.opcode in ("sync", "barrier"):
            return state.synchronised(op.attrs.get("fences", ()))
        if op.opcode == "if":
            then, otherwise = (self.visit(block, state) for block in op.blocks)
            return then.merged(otherwise)
        if op.opcode in LOOPS:
            # A loop's own barriers leave its copies in flight, and the last of those have no wait.
            copies = (access for inner in op.walk() if inner.opcode == "copy_in" for access in self.accesses.of(inner))
            return self._after_loop(op, state).merged(State(frozenset(copies)))
        made = self.accesses.left_by(op)
        unfenced = set(filter(self._may_need_a_fence, made))
        if Effect.FENCE in effect_of(op):
            unfenced.add(WRITES_OF_OTHERS)
        state = state.merged(State(frozenset(made), frozenset(unfenced)))
        if self.accesses.has_own_barrier(op):
            return State(frozenset([SharedAccess(self.buffers.of[op], writes=False)]), state.unfenced)
        return state

    def _may_need_a_fence(self, access: Access) -> bool:
        """A read needs one only before TMA writes there. A ring fences its own slots, but not what lay there before."""
        tma_may_write = self._stores_by_tma if isinstance(access, GlobalAccess) else self._loads_by_tma
        return not access.asynchronous and (access.writes or tma_may_write)

    def _after_loop(self, loop: Op, entry: State) -> State:
        changing = {value for op in loop.walk() for value in op.results}
        changing.update(value for op in loop.walk() for block in op.blocks for value in block.args)
        # Going on from the last visit keeps nested loops from taking exponential time.
        state = entry.merged(self._left_by_loop.get(loop, State()))
        while True:
            reached = state
            for block in loop.blocks:
                left = self.visit(block, reached).forgetting(changing)
                reached = reached.merged(left.only_shared() if is_over_programs(loop) else left)
            if reached == state:
                self._left_by_loop[loop] = state.without(entry)
                return state
            state = reached
