"""Puts a compiled kernel's records beside its source and its assembly. Nothing here guesses at a reason."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Iterator, Sequence

from treadle.abi.binary import Binary
from treadle.abi.summary import LoopSummary
from treadle.explain import assembly
from treadle.explain.model import Buffer, Kernel, Line, Loop, Note, Operation, Place, Role, Source, Stretch, Strip
from treadle.ir import Decision, Span
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.launch.arguments import Constant
from treadle.runtime.schedules import summary_of
from treadle.schedule_file.source import definitions_of
from treadle.targets.dialects import KINDS, dialect_of, orders_in

_ORDER = ("schedule", "plan", "grid", "recipe", "order", "pipeline", "repeats", "width", "way", "copy", "prefetch")


def gather(kernel: CompiledKernel, launches: int = 1) -> Kernel:
    summary, binary, specialization = summary_of(kernel), kernel.binary, kernel.specialization
    function, kinds = specialization.function, zip(specialization.names, specialization.kinds, strict=True)
    assert binary is not None
    home = function.span or Span("", 0)

    def place(span: Span | None) -> Place:
        return Place(*(span or home)[:2])

    def life(first: int, last: int) -> tuple[float, float]:
        return round(first / (summary.length + 1), 4), round((last + 1) / (summary.length + 1), 4)

    dialect = dialect_of(binary.target)
    lines = assembly.read_lines(binary.assembly, dialect)
    loops = [_loop(loop, home) for loop in summary.loops]
    strips = _strips(binary, sum(role.warps for role in summary.roles), lines, loops)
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
        notes=_notes(binary, home),
        loops=[loop for loop in loops if loop.ops],
        buffers=[
            Buffer(place(b.span), b.name, b.offset, b.bytes, b.slots, life(b.first, b.last))
            for b in sorted(summary.buffers, key=lambda b: (b.offset, b.first))
        ],
        stretches=[Stretch(place(span), life(first, last)) for span, first, last in summary.stretches],
        strips=sorted(strips, key=lambda strip: "matrix" not in strip.counts),
        sources=[
            Source(d.name, Place(d.file, d.first), _dedented(linecache.getlines(d.file)[d.first - 1 : d.last]))
            for d in definitions_of(function)
        ],
        dialect=dialect.name,
        assembly=lines,
    )


def _dedented(lines: Sequence[str]) -> list[str]:
    indent = lines[0][: len(lines[0]) - len(lines[0].lstrip())]
    return [line.removeprefix(indent).rstrip().expandtabs(4) for line in lines]


def _notes(binary: Binary, home: Span) -> list[Note]:
    """In the order of the source. A function that is inlined twice is decided twice, but gets its notes once."""
    words = dialect_of(binary.target).words

    def order(decision: Decision) -> tuple[object, ...]:
        rank = _ORDER.index(decision.topic) if decision.topic in _ORDER else len(_ORDER)
        return (decision.span or home)[:3], rank, not decision.advice

    notes: dict[object, Note] = {}
    for where, topic, choice, reason, advice in sorted(binary.decisions, key=order):
        if topic == "copy" and not reason:  # the way says as much
            continue
        span = (where or home)._replace(caller=None)
        code = linecache.getline(span.file, span.line)[span.column : span.end_column or None].strip()
        reason = reason.replace(f" at {span.file}:", " at line ")
        one_obstacle = topic == "prefetch" and reason  # that two passes met, each of which made its own choice
        key = span, topic, reason, None if one_obstacle else choice
        notes.setdefault(key, Note(Place(*span[:2]), code, topic, words.get(choice, choice), reason, advice))
    return list(notes.values())


def _loop(loop: LoopSummary, home: Span) -> Loop:
    span = loop.span or home
    steps = sorted((step for step in loop.steps if step.listed), key=lambda step: step.cluster)
    ops = [
        Operation(Place(*(s.span or span)[:2]), s.op, s.value, s.stage, s.cluster, (s.span or span).column)
        for s in steps
    ]
    return Loop(Place(*span[:2]), loop.role, span.caller and Place(*span.caller[:2]), ops)


def _strips(binary: Binary, warps: int, lines: list[Line], loops: list[Loop]) -> Iterator[Strip]:
    dialect = dialect_of(binary.target)
    modelled = dialect.cycles(binary.assembly, binary.target, warps)
    orders = orders_in(binary.listings.get("order", ""))
    for at, cycle in assembly.steady_loops(lines, loops, dialect):
        counts = Counter(line.kind for line in lines[cycle.first : cycle.last + 1])
        cycles, matrix, stalls = modelled.get(cycle.label, (None, None, {}))
        own = next((order for order in orders if order[0] == f"{at.file}:{at.line}"), None)
        _, asked, achieved = orders.pop(orders.index(own)) if own else ("", [], [])
        yield Strip(at, *cycle, {k: counts[k] for k in KINDS if counts[k]}, asked, achieved, cycles, matrix, stalls)
