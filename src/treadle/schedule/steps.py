"""A loop's schedule as people see it: the ops that matter have places, and the others follow their users."""

from __future__ import annotations

from collections.abc import Mapping

from treadle.abi.summary import Step
from treadle.analysis.queries import is_arithmetic
from treadle.ir import OPCODES, Op
from treadle.schedule.loop import LoopSchedule
from treadle.schedule.placement import serialised

Time = tuple[int, float]  # a stage and a cluster

# What schedule files call each op. An opcode may be renamed, but its word stays.
_SAME_WORD = """
    abs add addptr and arange assert atomic barrier bitcast block_id broadcast cast ceil const convert cos directive div
    div_rn dot eq erf exp exp2 extern floor fma for gather ge gt histogram if inline_asm join le load log log2 lt map
    max max_nan min min_nan mul mulhi ne num_blocks num_programs or permute prefetch print program_id reduce rem
    reshape rsqrt sample scan select shl shr sin split sqrt sqrt_rn store sub while xor
"""
WORDS = {word: word for word in _SAME_WORD.split()} | {
    "ring_push": "push", "ring_wait": "wait", "ring_release": "release", "dot_start": "start dot",
    "dot_wait": "finish dot", "turn_take": "take turn", "turn_give": "give turn", "to_shared": "write shared",
    "from_shared": "read shared", "copy_out": "store", "hint": "keep", "in_range": "index", "copy_in": "load",
    "copy_wait": "write shared", "to_tensor": "write tensor", "from_tensor": "read tensor", "ring_reserve": "reserve",
    "ring_publish": "publish",
}  # fmt: skip
ARITHMETIC_WORDS = frozenset(word for opcode, word in WORDS.items() if OPCODES[opcode].elementwise)
_VIEWS = ("broadcast", "reshape", "permute", "const")


def word_for(op: Op) -> str:
    return WORDS[op.opcode]


def source_word(op: Op) -> str:
    """The word for an op that has an id, whichever instruction it gets."""
    return "dot" if op.opcode == "dot_start" else word_for(op)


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


def listed_places(schedule: LoopSchedule) -> dict[Op, tuple[int, int]]:
    """The fewest places from which `with_places` gives this schedule again, and those of named tiles."""
    listed: dict[Op, Time] = {}
    needed: dict[Op, Time] = {}  # when the first user of each op runs
    for op in reversed(schedule.ops):
        own = schedule.time(op)
        if needs_place(schedule, op) or (not _is_free(op) and (op.results[0].name or needed.get(op) != own)):
            listed[op] = own
        if time := listed.get(op) or needed.get(op):
            needed.update({source: min(needed.get(source, time), time) for source in schedule.producers(op)})
    places = serialised(list(listed.values())).places
    return {op: place for op, place in zip(listed, places, strict=True) if place}


def with_places(loop: Op, places: Mapping[Op, Time]) -> LoopSchedule:
    """The schedule in which these ops are exactly where they are put, and each other one is with its first user."""
    schedule, times = LoopSchedule(loop), dict(places)
    for op in reversed(schedule.ops):
        if op not in times and needs_place(schedule, op):  # nothing in this iteration uses it
            times[op] = max(places.values(), default=(0, 0))
        for source in schedule.producers(op) if op in times else ():
            if source not in places:
                times[source] = min(times.get(source, times[op]), times[op])
    return schedule.read_back(serialised([times.get(op) for op in schedule.ops]))


def steps_of(schedule: LoopSchedule) -> tuple[Step, ...]:
    listed = listed_places(schedule)
    return tuple(
        Step(word_for(op), op.span, *listed.get(op, (0, 0)), _value_of(op), op in listed) for op in schedule.ops
    )


def _value_of(op: Op) -> str:
    if "ring" in op.attrs:
        return op.attrs["ring"].name
    moved = op.operands[:1] if op.opcode in ("to_shared", "from_shared", "to_tensor", "from_tensor", "convert") else []
    return next((value.name for value in (*op.results, *moved) if value.name), "")
