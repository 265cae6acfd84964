"""Puts a compiled kernel's records beside its source and its assembly. Nothing here guesses at a reason."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Iterator, Sequence

from treadle.abi.binary import Binary
from treadle.abi.summary import LoopSummary
from treadle.explain import assembly, edits
from treadle.explain.model import Buffer, Kernel, Line, Loop, Note, Operation, Place, Role, Source, Stretch, Strip
from treadle.ir import Decision, Function, Span
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.launch.arguments import Constant
from treadle.runtime.schedules import summary_of
from treadle.schedule_file.source import definitions_of
from treadle.targets.dialects import KINDS, dialect_of, orders_in

_ORDER = (
    "schedule",
    "plan",
    "grid",
    "weighed",
    "recipe",
    "order",
    "pipeline",
    "coarsen",
    "repeats",
    "width",
    "way",
    "copy",
    "prefetch",
)


def gather(kernel: CompiledKernel, launches: int = 1) -> Kernel:
    summary, binary, specialization = summary_of(kernel), kernel.binary, kernel.specialization
    assert binary is not None
    kinds = zip(specialization.names, specialization.kinds, strict=True)
    home = specialization.function.span or Span("", 0)  # for what has no place of its own

    def place(span: Span | None) -> Place:
        return _place(span or home)

    def life(first: int, last: int) -> tuple[float, float]:
        return round(first / (summary.length + 1), 4), round((last + 1) / (summary.length + 1), 4)

    dialect = dialect_of(binary.target)
    model = edits.model_of(kernel) if kernel.sizes else None
    cost = model.cost() if model else None
    proposals = edits.proposals(kernel, model, cost) if model and cost and cost.lines else ()
    gains = {note: proposal.gain for proposal in proposals for note in proposal.notes}
    lines = model.lines if model else assembly.read_lines(binary.assembly, dialect)
    loops = [_loop(loop, home) for loop in summary.loops]
    strips = _strips(binary, sum(role.warps for role in summary.roles), lines, loops)
    buffers = [
        Buffer(
            place(buffer.span), buffer.name, buffer.offset, buffer.bytes, buffer.slots, life(buffer.first, buffer.last)
        )
        for buffer in sorted(summary.buffers, key=lambda buffer: (buffer.offset, buffer.first))
    ]
    return Kernel(
        name=kernel.name,
        target=binary.target,
        at=place(home),
        launches=launches,
        arguments=dict(specialization.facts),
        run_time=[name for name, kind in kinds if not isinstance(kind, Constant)],
        plan=dict(summary.settings),
        grid=str(summary.plan.grid),
        roles=[Role(*role) for role in summary.roles],
        threads=binary.threads,
        registers=binary.registers,
        spilled_bytes=binary.spills,
        shared_bytes=binary.shared_bytes,
        blocks=dict(summary.blocks),
        notes=_notes(binary, gains, home),
        loops=[loop for loop in loops if loop.ops],
        buffers=buffers,
        stretches=[Stretch(place(span), life(first, last)) for span, first, last in summary.stretches],
        strips=sorted(strips, key=lambda strip: "matrix" not in strip.counts),
        sources=list(_sources(specialization.function)),
        dialect=dialect.name,
        assembly=lines,
        cost=cost if cost and cost.lines else None,
    )


def _place(span: Span) -> Place:
    return Place(span.file, span.line)


def _sources(function: Function) -> Iterator[Source]:
    for definition in definitions_of(function):
        lines = linecache.getlines(definition.file)[definition.first - 1 : definition.last]
        yield Source(definition.name, Place(definition.file, definition.first), _dedented(lines))


def _dedented(lines: Sequence[str]) -> list[str]:
    indent = lines[0][: len(lines[0]) - len(lines[0].lstrip())]
    return [line.removeprefix(indent).rstrip().expandtabs(4) for line in lines]


def _notes(binary: Binary, gains: dict[Decision, float], home: Span) -> list[Note]:
    """In the order of the source. A function that is inlined twice is decided twice, but gets its notes once."""
    words = dialect_of(binary.target).words

    def order(decision: Decision) -> tuple[object, ...]:
        rank = _ORDER.index(decision.topic) if decision.topic in _ORDER else len(_ORDER)
        span = decision.span or home
        return span.file, span.line, span.column, rank, not decision.advice

    notes: dict[object, Note] = {}
    for decision in sorted([*binary.decisions, *gains], key=order):
        where, topic, choice, reason, advice = decision
        if topic == "copy" and not reason:  # the way says as much
            continue
        span = (where or home)._replace(caller=None)
        code = linecache.getline(span.file, span.line)[span.column : span.end_column or None].strip()
        reason = reason.replace(f" at {span.file}:", " at line ")
        one_obstacle = topic == "prefetch" and reason  # that two passes met, each of which made its own choice
        key = span, topic, reason, None if one_obstacle else choice
        note = Note(_place(span), code, topic, words.get(choice, choice), reason, advice, gains.get(decision))
        notes.setdefault(key, note)
    return list(notes.values())


def _loop(loop: LoopSummary, home: Span) -> Loop:
    span = loop.span or home
    steps = sorted((step for step in loop.steps if step.listed), key=lambda step: step.cluster)
    ops = []
    for step in steps:
        own = step.span or span
        ops.append(Operation(_place(own), step.op, step.value, step.stage, step.cluster, own.column))
    called_from = _place(span.caller) if span.caller else None
    return Loop(_place(span), loop.role, called_from, ops)


def _strips(binary: Binary, warps: int, lines: list[Line], loops: list[Loop]) -> Iterator[Strip]:
    dialect = dialect_of(binary.target)
    modelled = dialect.cycles(binary.assembly, binary.target, warps)
    orders = orders_in(binary.listings.get("order", ""))
    bodies: dict[Place, set[Place]] = {}
    for loop in loops:
        bodies.setdefault(loop.at, {loop.at}).update(op.at for op in loop.ops)
    for at, cycle in assembly.source_loops(lines, bodies, dialect):
        found = Counter(line.kind for line in lines[cycle.first : cycle.last + 1])
        counts = {kind: found[kind] for kind in KINDS if found[kind]}
        cycles, matrix_cycles, stalls = modelled.get(cycle.label, (None, None, {}))
        asked, achieved = _take_order(orders, at)
        yield Strip(at, *cycle, counts, asked, achieved, cycles, matrix_cycles, stalls)


def _take_order(orders: list[tuple[str, list[str], list[str]]], at: Place) -> tuple[list[str], list[str]]:
    """Removes the first that is of the loop at this place, and gives the kinds as asked for and as achieved."""
    for index, (where, asked, achieved) in enumerate(orders):
        if where == f"{at.file}:{at.line}":
            del orders[index]
            return asked, achieved
    return [], []
