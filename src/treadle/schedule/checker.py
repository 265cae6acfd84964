"""Proves a loop's schedule legal, or names the dependence that it breaks."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from treadle.analysis.aliasing import AliasAnalysis, Pairs
from treadle.analysis.queries import ACCESSES, releases
from treadle.errors import CompilationError
from treadle.ir import Op, Value
from treadle.layout.reduction import plan_of
from treadle.schedule.loop import LoopSchedule


class Dependence(NamedTuple):
    """`first`, of some iteration, must run before `second` of the iteration `distance` later."""

    first: Op
    second: Op
    distance: int
    reason: str


class IllegalSchedule(CompilationError):
    def __init__(self, broken: Dependence) -> None:
        first, second, distance, reason = broken
        when = {0: "", 1: " in the next iteration"}.get(distance, f" {distance} iterations later")
        message = (
            f"the schedule runs the {second.opcode} at {second.span}{when} before the {first.opcode} at {first.span}"
        )
        super().__init__(f"{message}, but {reason}", second.span)
        self.broken = broken


def _times(schedule: LoopSchedule) -> dict[Op, tuple[int, int]]:
    """Each op's stage, and its position in the steady loop."""
    return {op: (stage, position) for position, (op, stage) in enumerate(schedule.final_order())}


def check(schedule: LoopSchedule, ordering: AliasAnalysis) -> Pairs:
    """Raises IllegalSchedule, or returns the parameters that must not overlap for the schedule to be right."""
    times = _times(schedule)

    def holds(first: Op, second: Op, distance: int) -> bool:
        return times[first] < (times[second][0] + distance, times[second][1])

    for dependence in (*_of_values(schedule), *_of_buffers(schedule), *_of_sequences(schedule), *_of_roles(schedule)):
        if not holds(*dependence[:3]):
            raise IllegalSchedule(dependence)
    needed: Pairs = set()
    pushes = {op.attrs["ring"]: op for op in schedule.ops if op.opcode == "ring_push"}
    accesses = [(op, inner) for op in schedule.ops for inner in ordering.inside(op)]
    # A push has read its memory only once it has been waited for.
    accesses += [
        (op, pushes[op.attrs["ring"]])
        for op in schedule.ops
        if op.opcode == "ring_wait" and pushes.get(op.attrs["ring"])
    ]
    accesses.sort(key=lambda pair: schedule.ops.index(pair[0]))
    for (first, early), (second, late) in combinations(accesses, 2):
        for order, overtaking in (((first, second, 0), late), ((second, first, 1), early)):
            if first is not second and not holds(*order):
                pairs = None if releases(overtaking) else ordering.swap(early, late)
                if pairs is None:
                    raise IllegalSchedule(Dependence(*order, "they may touch the same memory, or one is a fence"))
                needed |= pairs
    return needed


def _of_values(schedule: LoopSchedule) -> Iterator[Dependence]:
    body = set(schedule.ops)
    for op in schedule.ops:
        for value in op.inputs():
            source = schedule.carried.get(value, value)
            if source.op is not None and source.op in body:
                yield Dependence(source.op, op, int(value in schedule.carried), "it uses that result")


def last_readers(ops: list[Op], view: Value) -> list[Op]:
    """Those of `ops` that read the shared tile `view`, or wait for a dot that does."""
    views, tags, readers = {view}, set(), []
    for op in ops:
        for inner in op.walk():
            reads = inner.opcode != "ring_release" and not views.isdisjoint(inner.operands)
            if reads and inner.opcode == "dot_start":
                tags.add(inner.attrs["tag"])
            elif reads:
                views.update(value for value in inner.results if value.type.shared)
            if (reads or (inner.opcode == "dot_wait" and inner.attrs["tag"] in tags)) and op not in readers:
                readers.append(op)
    return readers


def _of_buffers(schedule: LoopSchedule) -> Iterator[Dependence]:
    ops = schedule.ops
    waits = [op for op in ops if op.opcode == "ring_wait"]
    pushes = {op.attrs["ring"]: op for op in ops if op.opcode == "ring_push"}
    for op in ops:
        if op.opcode == "to_shared":
            for reader in last_readers(ops, op.result):
                yield Dependence(reader, op, 1, "it overwrites the buffer that is read there")
        elif op.opcode == "dot_wait":
            for start in (o for o in ops if o.opcode == "dot_start" and o.attrs["tag"] == op.attrs["tag"]):
                yield Dependence(start, op, 0, "it waits for that dot")
        elif op.opcode == "ring_release":
            ring, wait = op.attrs["ring"], op.operands[0].op
            assert wait is not None
            for reader in last_readers(ops, op.operands[0]):
                yield Dependence(reader, op, 0, "it frees the slot that is read there")
            full = f"the ring {ring.name} has only {ring.depth} slots"
            if ring in pushes:
                yield Dependence(pushes[ring], wait, 0, "it waits for that copy")
                yield Dependence(op, pushes[ring], ring.depth, full)
            else:  # another role fills the rings, in source order, and stops at the first that is full
                for other in waits:
                    yield Dependence(op, other, ring.depth + (waits.index(other) < waits.index(wait)), full)


def _joining_warps(schedule: LoopSchedule) -> list[Op]:
    """The ops that have, or may be given, a barrier that all warps of the role must reach."""
    stores = any(op.opcode in ("store", "atomic", "copy_out") for op in schedule.body.walk())
    opcodes = ("barrier", "histogram", "convert", "to_shared", *(*ACCESSES, "copy_out") * stores)

    def joins(op: Op) -> bool:
        if op.opcode in ("reduce", "scan"):
            return bool(plan_of(op).warps)
        return op.opcode in opcodes or bool(op.attrs.get("volatile"))

    return [op for op in schedule.ops if any(map(joins, op.walk()))]


def _of_roles(schedule: LoopSchedule) -> Iterator[Dependence]:
    """What keeps warps that wait for each other from all waiting at once."""
    times = _times(schedule)
    waited = {op.attrs["ring"] for op in schedule.body.walk() if op.opcode == "ring_wait"}
    pushes = [
        op for op in schedule.ops if any(o.opcode == "ring_push" and o.attrs["ring"] not in waited for o in op.walk())
    ]
    for first, second in combinations(pushes, 2):
        yield Dependence(first, second, 0, "the computing warps count on pushes in source order")
        yield Dependence(second, first, 1, "the computing warps count on pushes in source order")
    # A ring inside a branch or an inner loop has no stage to be checked by, so all waits keep their order with it.
    readers = [op for op in schedule.ops if any(inner.opcode == "ring_wait" for inner in op.walk())]
    for first, second in combinations(readers, 2) if any(op.blocks for op in readers) else ():
        yield Dependence(first, second, 0, "a ring is filled in source order")
        yield Dependence(second, first, 1, "a ring is filled in source order")
    if turn := [op for op in schedule.ops if op.opcode in ("turn_take", "turn_give")]:
        take, give = turn
        for op in _joining_warps(schedule):
            taken, given, here = (times[each][1] for each in (take, give, op))
            if (here - taken) % len(times) < (given - taken) % len(times):  # a turn may go round the loop's end
                distance = times[give][0] - times[op][0] - (here > given)
                yield Dependence(give, op, distance, "it waits for all warps, while the others wait for their turn")
        for release, wait, distance, _ in _of_buffers(schedule):
            if release.opcode == "ring_release":  # the other groups cannot reach it until they are given this turn
                latest = times[release][0] - times[take][0] - (times[take][1] > times[release][1])
                yield Dependence(give, wait, distance - latest, "it needs a slot that others free only in their turn")


def _of_sequences(schedule: LoopSchedule) -> Iterator[Dependence]:
    """Output keeps its order, and so do the two ends of a turn."""
    for opcodes in (("print", "assert"), ("turn_take", "turn_give")):
        members = [op for op in schedule.ops if any(inner.opcode in opcodes for inner in op.walk())]
        for first, second in combinations(members, 2):
            yield Dependence(first, second, 0, "their order can be observed")
            yield Dependence(second, first, 1, "their order can be observed")
