"""A loop's schedule as people see it: the ops that matter have places, and the others follow their users."""

from __future__ import annotations

from collections.abc import Mapping

from treadle.abi.summary import Step
from treadle.analysis.queries import is_arithmetic
from treadle.ir import Op
from treadle.schedule.loop import LoopSchedule

Time = tuple[int, float]  # a stage and a cluster

_WORDS = {
    "ring_push": "push", "ring_wait": "wait", "ring_release": "release", "dot_start": "start dot",
    "dot_wait": "finish dot", "turn_take": "take turn", "turn_give": "give turn", "to_shared": "write shared",
    "from_shared": "read shared", "copy_out": "store", "hint": "keep",
}  # fmt: skip
_VIEWS = ("broadcast", "reshape", "permute", "const")


def word_for(op: Op) -> str:
    return _WORDS.get(op.opcode, op.opcode)


def has_lasting_names(loop: Op) -> bool:
    """The ops of an outer loop include its inner loops' prologues, which change with their schedules."""
    return not any(op.opcode == "for" for op in loop.blocks[0].walk())


def needs_place(schedule: LoopSchedule, op: Op) -> bool:
    """Whether `op` does more than compute a value for later ops of its own iteration."""
    carried = any(value.op is op for value in schedule.carried.values())
    return carried or not (is_arithmetic(op) or op.opcode in _VIEWS)


def _is_free(op: Op) -> bool:
    """Whether it is a view or works on indices, so that its place hardly shows in the code."""
    return op.opcode in _VIEWS or not any(value.shape and value.dtype.is_float for value in op.results)


def _times(schedule: LoopSchedule) -> dict[Op, Time]:
    ranks = {cluster: rank for rank, cluster in enumerate(schedule.clusters)}
    last = dict.fromkeys(schedule.ops, (schedule.stages - 1, len(ranks)))
    return {**last, **{op: (stage, ranks[cluster]) for op, (stage, cluster) in schedule.places.items()}}


def listed_places(schedule: LoopSchedule) -> dict[Op, tuple[int, int]]:
    """The fewest places from which `with_places` gives this schedule again, and those of named tiles."""
    times = _times(schedule)
    listed: dict[Op, Time] = {}
    needed: dict[Op, Time] = {}  # when the first user of each op runs
    for op in reversed(schedule.ops):
        if needs_place(schedule, op) or (not _is_free(op) and (op.results[0].name or needed.get(op) != times[op])):
            listed[op] = times[op]
        if time := listed.get(op) or needed.get(op):
            needed.update({source: min(needed.get(source, time), time) for source in schedule.producers(op)})
    first = min((stage for stage, _ in listed.values()), default=0)
    clusters = sorted({cluster for _, cluster in listed.values()})
    return {op: (stage - first, clusters.index(cluster)) for op, (stage, cluster) in listed.items()}


def with_places(loop: Op, places: Mapping[Op, Time]) -> LoopSchedule:
    """The schedule in which these ops are exactly where they are put, and each other one is with its first user."""
    schedule, times = LoopSchedule(loop), dict(places)
    for op in reversed(schedule.ops):
        if op not in times and needs_place(schedule, op):  # nothing in this iteration uses it
            times[op] = max(places.values(), default=(0, 0))
        for source in schedule.producers(op) if op in times else ():
            if source not in places:
                times[source] = min(times.get(source, times[op]), times[op])
    clusters = {number: schedule.cluster_at_back() for number in sorted({cluster for _, cluster in times.values()})}
    for op, (stage, cluster) in times.items():
        schedule.insert(op, stage, clusters[cluster])
    schedule.shrink_to_fit()
    return schedule


def steps_of(schedule: LoopSchedule) -> tuple[Step, ...]:
    listed = listed_places(schedule)
    return tuple(
        Step(word_for(op), op.span, *listed.get(op, (0, 0)), _value_of(op), op in listed) for op in schedule.ops
    )


def _value_of(op: Op) -> str:
    if "ring" in op.attrs:
        return str(op.attrs["ring"].name)
    moved = op.operands[:1] if op.opcode in ("to_shared", "from_shared", "convert") else []
    return next((value.name for value in (*op.results, *moved) if value.name), "")
