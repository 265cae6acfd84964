"""Proves a loop's schedule legal, or names the dependence that it breaks.

Each rule below yields dependences, and a schedule is legal if it keeps them all. Two accesses of global memory that it
swaps are legal only under guards, which the launch tests.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, combinations
from typing import NamedTuple

from treadle.abi.contract import Guard
from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.queries import ACCESSES, last_readers, releases
from treadle.ir import Op
from treadle.layout.reduction import plan_of
from treadle.schedule.facts import IllegalPlan
from treadle.schedule.loop import LoopSchedule


class Dependence(NamedTuple):
    """`first`, of some iteration, must run before `second` of the iteration `distance` later."""

    first: Op
    second: Op
    distance: int
    reason: str


class IllegalSchedule(IllegalPlan):
    def __init__(self, broken: Dependence) -> None:
        first, second, distance, reason = broken
        when = {0: "", 1: " in the next iteration"}.get(distance, f" {distance} iterations later")
        message = (
            f"the schedule runs the {second.opcode} at {second.span}{when} before the {first.opcode} at {first.span}"
        )
        super().__init__(f"{message}, but {reason}", second.span)
        self.broken = broken


def check(schedule: LoopSchedule, aliasing: AliasAnalysis) -> set[Guard]:
    """Raises IllegalSchedule, or returns the guards under which the schedule is right."""
    for dependence in chain.from_iterable(rule(schedule) for rule in _RULES):
        if not _holds(schedule, dependence):
            raise IllegalSchedule(dependence)
    guards: set[Guard] = set()
    reason = "they may touch the same memory, or one is a fence"
    for (first, early), (second, late) in combinations(_accesses(schedule, aliasing), 2):
        for dependence, overtaking in zip(_in_order((first, second), reason), (late, early), strict=True):
            if first is second or _holds(schedule, dependence):
                continue
            needed = None if releases(overtaking) else aliasing.swap(early, late)
            if needed is None:
                raise IllegalSchedule(dependence)
            guards |= needed
    return guards


def is_legal(schedule: LoopSchedule, aliasing: AliasAnalysis) -> bool:
    try:
        check(schedule, aliasing)
    except IllegalSchedule:
        return False
    return True


def _holds(schedule: LoopSchedule, dependence: Dependence) -> bool:
    first, second, distance, _ = dependence
    if distance == 0:
        return schedule.is_before(first, second)
    if schedule.batch > 1:  # the later trip may be of the same batch
        return schedule.time(first)[0] <= schedule.time(second)[0]
    steps_between = schedule.time(second)[0] + distance - schedule.time(first)[0]
    return steps_between > 0 or (steps_between == 0 and _is_earlier_in_a_step(schedule, first, second))


def _is_earlier_in_a_step(schedule: LoopSchedule, first: Op, second: Op) -> bool:
    if schedule.in_same_cluster(first, second):
        return schedule.position[first] < schedule.position[second]
    return schedule.in_earlier_cluster(first, second)


def _in_order(ops: Sequence[Op], reason: str) -> Iterator[Dependence]:
    """`ops` keep their order, within an iteration and from one to the next."""
    for first, second in combinations(ops, 2):
        yield Dependence(first, second, 0, reason)
        yield Dependence(second, first, 1, reason)


def _holding(schedule: LoopSchedule, *opcodes: str) -> list[Op]:
    return [op for op in schedule.ops if any(inner.opcode in opcodes for inner in op.walk())]


def _accesses(schedule: LoopSchedule, aliasing: AliasAnalysis) -> list[tuple[Op, Op]]:
    """Each access of global memory, after the op of the loop that makes it, in source order."""
    pushes, found = {op.attrs["ring"]: op for op in schedule.of_kind("ring_push")}, []
    for op in schedule.ops:
        found += [(op, inner) for inner in aliasing.inside(op)]
        if op.opcode == "ring_wait" and op.attrs["ring"] in pushes:  # a push has read only once it has been waited for
            found.append((op, pushes[op.attrs["ring"]]))
    return found


def _of_values(schedule: LoopSchedule) -> Iterator[Dependence]:
    for op in schedule.ops:
        for value in op.inputs():
            source = schedule.carried.get(value, value)
            if source.op is not None and source.op in schedule.position:
                yield Dependence(source.op, op, int(value in schedule.carried), "it uses that result")


def _of_buffers(schedule: LoopSchedule) -> Iterator[Dependence]:
    for op in schedule.ops:
        if op.opcode == "to_tensor" and len(op.operands) > 1:
            for read in schedule.of_kind("from_tensor"):
                if read.operands[0] is op.operands[1]:
                    yield Dependence(read, op, 0, "it overwrites the sums that are read there")
        elif op.opcode in ("to_shared", "to_tensor", "copy_in"):
            # An inner loop's prologue counts that loop's trips, and so fills the same slot each time.
            alternates = op.opcode == "copy_in" and op.operands[3] is schedule.body.args[0]
            slots = op.attrs["slots"] if alternates else 1
            for reader in last_readers(schedule.ops, op.result):
                yield Dependence(reader, op, slots, "it overwrites the buffer that is read there")
        elif op.opcode == "dot_wait":
            for start in schedule.of_kind("dot_start"):
                if start.attrs["id"] == op.attrs["id"]:
                    yield Dependence(start, op, 0, "it waits for that dot")
        elif op.opcode == "ring_release":
            yield from _of_a_slot(schedule, op)


def _of_a_slot(schedule: LoopSchedule, release: Op) -> Iterator[Dependence]:
    ring, wait = release.attrs["ring"], release.operands[0].op
    assert wait is not None
    for reader in last_readers(schedule.ops, release.operands[0]):
        yield Dependence(reader, release, 0, "it frees the slot that is read there")
    full = f"the ring {ring.name} has only {ring.slots} slots"
    pushes = [op for op in schedule.of_kind("ring_push") if op.attrs["ring"] == ring]
    for push in pushes:
        yield Dependence(push, wait, 0, "it waits for that copy")
        yield Dependence(release, push, ring.slots, full)
    if not pushes:  # another role fills the rings, in source order, and stops at the first that is full
        for other in schedule.of_kind("ring_wait"):
            is_filled_earlier = schedule.position[other] < schedule.position[wait]
            yield Dependence(release, other, ring.slots + 1 if is_filled_earlier else ring.slots, full)


def _of_sequences(schedule: LoopSchedule) -> Iterator[Dependence]:
    """Output keeps its order, and so do the two ends of a turn."""
    for opcodes in (("print", "assert"), ("turn_take", "turn_give")):
        yield from _in_order(_holding(schedule, *opcodes), "their order can be observed")


def _of_roles(schedule: LoopSchedule) -> Iterator[Dependence]:
    """What keeps roles that wait for each other from all waiting at once."""
    own = {op.attrs["ring"] for op in schedule.body.walk() if op.opcode == "ring_wait"}

    def fills_for_others(op: Op) -> bool:
        return any(inner.opcode == "ring_push" and inner.attrs["ring"] not in own for inner in op.walk())

    pushes = list(filter(fills_for_others, schedule.ops))
    yield from _in_order(pushes, "the computing warps count on pushes in source order")
    # A ring inside a branch or an inner loop has no stage to be checked by, so all waits keep their order with it.
    waits = _holding(schedule, "ring_wait")
    if any(op.blocks for op in waits):
        yield from _in_order(waits, "a ring is filled in source order")


def _of_turns(schedule: LoopSchedule) -> Iterator[Dependence]:
    """While one warpgroup has its turn, it may wait for nothing that the others do only in theirs."""
    turn = schedule.of_kind("turn_take", "turn_give")
    if not turn:
        return
    (take, give), order = turn, schedule.final_order()
    stage, rank = dict(order), {op: index for index, (op, _) in enumerate(order)}

    def since_taken(op: Op) -> int:  # a turn may go round the loop's end
        return (rank[op] - rank[take]) % len(order)

    for op in _joining_warps(schedule):
        if since_taken(op) < since_taken(give):
            distance = stage[give] - stage[op] - int(rank[op] > rank[give])
            yield Dependence(give, op, distance, "it waits for all warps, while the others wait for their turn")
    for release, wait, distance, _ in _of_buffers(schedule):
        if release.opcode == "ring_release":  # the other groups cannot reach it until they are given this turn
            latest = stage[release] - stage[take] - int(rank[take] > rank[release])
            yield Dependence(give, wait, distance - latest, "it needs a slot that others free only in their turn")


def _joining_warps(schedule: LoopSchedule) -> list[Op]:
    """The ops that have, or may be given, a barrier that all warps of the role must reach."""
    stores = any(op.opcode in ("store", "atomic", "copy_out") for op in schedule.body.walk())
    opcodes = ["barrier", "histogram", "convert", "to_shared"]
    if stores:
        opcodes += [*ACCESSES, "copy_out"]

    def joins(op: Op) -> bool:
        if op.opcode in ("reduce", "scan"):
            return bool(plan_of(op).warps)
        return op.opcode in opcodes or bool(op.attrs.get("volatile"))

    return [op for op in schedule.ops if any(map(joins, op.walk()))]


_RULES = (_of_values, _of_buffers, _of_sequences, _of_roles, _of_turns)
