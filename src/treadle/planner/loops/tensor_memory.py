"""Places the dots of a loop whose sums lie in tensor memory, so that they run during the arithmetic between them.

A dot that needs nothing of its own iteration starts as soon as its last product has been read. One whose sums are not
read in its own iteration is waited for in the next. Attention's loop becomes:

    read S(k)    start S(k+1)    P(k) = softmax S(k)    finish O    rescale O    start O += P(k) V(k)    finish S(k+1)
"""

from __future__ import annotations

from collections import defaultdict

from treadle.analysis.queries import VIEWS, behind
from treadle.ir import Op, Value
from treadle.schedule.loop import LoopSchedule


def place_dots(schedule: LoopSchedule, stage: int, starts_early: bool) -> None:
    """Each op gets `stage` and keeps its order, but for those that move in front of another, a stage early or late."""
    end, waits = schedule.body.ops[-1], {op.attrs["id"]: op for op in schedule.of_kind("dot_wait")}
    moved: dict[Op, list[tuple[Op, int]]] = defaultdict(list)
    for start in schedule.of_kind("dot_start"):
        wait = waits[start.attrs["id"]]
        readers = [op for op in schedule.ops if not set(wait.results).isdisjoint(op.inputs())]
        if not readers:
            moved[_first_to_need(schedule, start, wait)].append((wait, stage + 1))
        elif starts_early and readers[0].opcode == "from_tensor" and _is_independent(schedule, start):
            following = schedule.body.ops[schedule.position[readers[0]] + 1]
            moved[following].append((start, stage - 1))
            moved[end].append((wait, stage - 1))
    away = {op for pairs in moved.values() for op, _ in pairs}
    cluster = schedule.cluster_at_back()
    for op in schedule.body.ops:
        for other, own_stage in moved.get(op, ()):
            schedule.insert(other, own_stage, schedule.cluster_at_back())
            cluster = schedule.cluster_at_back()
        if op not in away and op is not end:
            schedule.insert(op, stage, cluster)


def _stays_in_place(schedule: LoopSchedule, operand: Value) -> bool:
    """Whether it is a slot of a ring, or was written before the loop."""
    view = behind(operand, *VIEWS)
    return view.made_by("ring_wait") is not None or (view.op is not None and view.op not in schedule.position)


def _is_independent(schedule: LoopSchedule, start: Op) -> bool:
    a, b, sums, *scales = start.operands
    write = sums.made_by("to_tensor")
    is_fresh = write is not None and len(write.operands) == 1 and write.attrs["zeros"]
    return is_fresh and all(_stays_in_place(schedule, operand) for operand in (a, b, *scales))


def _first_to_need(schedule: LoopSchedule, start: Op, wait: Op) -> Op:
    """The first op of the next iteration that takes the dot's sums or overwrites an operand, or else the loop's end."""
    carried = {argument for argument, value in schedule.carried.items() if value in wait.results}
    written = {behind(operand, *VIEWS).made_by("to_shared", "to_tensor") for operand in start.operands}
    needing = (op for op in schedule.ops if op in written or not carried.isdisjoint(op.inputs()))
    return next(needing, schedule.body.ops[-1])
