"""A kernel's report for a terminal. Users' text only ever goes into `Text`, which reads no markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich import box
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.rule import Rule
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from treadle.explain import wording
from treadle.explain.model import Cost, Kernel, Loop, Note, Place, Source, Strip
from treadle.targets.dialects import dialect_of

_COLOURS = {
    "matrix": "magenta", "global": "blue", "shared": "cyan", "sync": "red", "special": "yellow", "float": "green",
    "other": "bright_black",
}  # fmt: skip
_BAR = 32  # characters, as is the next
_LONGEST_CODE = 48
_SHOWN_MNEMONICS = 3
_LEAST_SHARE = 0.01  # of the time, for a line or a unit to be shown
_PYTHON = Syntax("", "python", theme="ansi_dark", background_color="default")


def plain(text: str, style: str = "") -> Text:
    return Text("".join(c if c.isprintable() else "?" for c in text), style)


def columns(*options: dict[str, object]) -> Table:
    table = Table.grid(padding=(0, 2))
    for column in options:
        table.add_column(**{"overflow": "fold", **column})  # type: ignore[arg-type]
    return table


def _indented(part: RenderableType) -> Padding:
    return Padding(part, (0, 0, 0, 2), expand=False)


def section(title: str, *parts: RenderableType) -> Iterator[RenderableType]:
    yield ""
    yield plain(title, "bold")
    yield from map(_indented, parts)


def render(kernel: Kernel) -> Iterator[RenderableType]:
    title = f"{kernel.name}  {kernel.target}  {wording.where(kernel.at)}"
    yield Rule(plain(title, "bold"), align="left", style="dim")
    yield plain(" ".join(wording.settings(kernel)), "dim")
    if kernel.cost:
        first, *others = wording.verdict(kernel.cost)
        yield Group("", plain(first, "bold"), *map(plain, others), _indented(_units(kernel.cost)))
    title = wording.counted(len(kernel.findings), "finding") if kernel.findings else "No findings"
    yield from section(title, *(_finding(kernel, notes) for notes in kernel.findings_by_cause))
    if kernel.cost:
        yield from section("Cost by line", _costs(kernel, kernel.cost))
    figures = columns({"style": "dim"}, {})
    for name, figure, remark in wording.figures(kernel):
        figures.add_row(name, Text.assemble((figure, "bold"), "  ", (remark, "dim")))
    yield from ("", figures)
    instructions = wording.instructions_by_place(kernel)
    for source in kernel.sources:
        if (table := _source(kernel, source, instructions)).row_count:
            yield from section(f"{source.function}, {wording.where(source.at)}", table)
    for loop in kernel.loops:
        yield from section(f"Loop at {wording.where(loop.at)}: {wording.loop_title(loop)}", _grid(loop))
    if kernel.buffers:
        yield from section("Shared memory", _memory(kernel))
    for strip in kernel.strips:
        title = f"{kernel.dialect} of the loop at {wording.where(strip.at)}: {wording.strip_title(kernel, strip)}"
        yield from section(title, *_strip(kernel, strip))
    yield ""


def _units(cost: Cost) -> Table:
    table = columns({"style": "dim"}, {"justify": "right"}, {"no_wrap": True})
    for unit, time in cost.units.items():
        if (share := time / cost.microseconds) >= _LEAST_SHARE:
            table.add_row(unit, wording.time(time), _bar((0, share), "#", "cyan"))
    return table


def _costs(kernel: Kernel, cost: Cost) -> Table:
    """The dearest first."""
    right = {"justify": "right", "no_wrap": True}
    table = columns({**right, "style": "bold"}, {"style": "dim", "no_wrap": True}, {**right, "style": "dim"}, {})
    for line in sorted(cost.lines, key=lambda line: -line.microseconds):
        if (share := line.microseconds / cost.microseconds) >= _LEAST_SHARE:
            at = str(line.at.line) if line.at.file == kernel.at.file else wording.where(line.at)
            table.add_row(f"{share:.0%}", line.unit, plain(at), _code(kernel.source_line(line.at)))
    return table


def _code(line: str) -> Text:
    code = _PYTHON.highlight(plain(line.strip()).plain)
    code.rstrip()
    return code


def _finding(kernel: Kernel, notes: Sequence[Note]) -> Group:
    note = notes[0]
    places = dict.fromkeys(each.at for each in notes)
    lines = (
        Text.assemble(plain(wording.where(at), "bold yellow"), "  ", plain(kernel.source_line(at))) for at in places
    )
    cause = plain(f"{note.topic}: {note.choice}{wording.cause(note)}", "yellow")
    return Group(*lines, _indented(Group(cause, plain(f"try: {note.advice}", "green"))))


def _source(kernel: Kernel, source: Source, instructions: dict[Place, Counter[str]]) -> Table:
    """The lines about which something was decided, each with its notes."""
    table = columns({"style": "dim", "justify": "right", "no_wrap": True}, {})
    for number, line in enumerate(source.lines, source.at.line):
        at = Place(source.at.file, number)
        if notes := [note for note in kernel.notes if note.at == at]:
            table.add_row(str(number), _code(line))
            table.add_row("", _indented(_notes(kernel, notes, instructions.get(at, Counter()))))
    return table


def _notes(kernel: Kernel, notes: Sequence[Note], instructions: Counter[str]) -> Table:
    table = columns({"style": "dim", "min_width": 10, "no_wrap": True}, {})
    several = len({note.code for note in notes}) > 1
    for code, group in groupby(notes, lambda note: note.code):
        if several:
            table.add_row("in", plain(code if len(code) <= _LONGEST_CODE else f"{code[:_LONGEST_CODE]}...", "italic"))
        for note in group:
            choice = plain(note.choice, "bold yellow" if note.advice else "bold")
            reason = f": {wording.shortened(note.reason)}" if note.reason else ""
            table.add_row(note.topic, Text.assemble(choice, plain(reason, "dim")))
            if note.advice:
                table.add_row("", plain(f"try: {note.advice}", "green"))
    if notes[0].at != kernel.at:
        for index, text in enumerate(_memory_and_matrix_instructions(kernel, instructions)):
            table.add_row("" if index else kernel.dialect, text)
    return table


def _memory_and_matrix_instructions(kernel: Kernel, instructions: Counter[str]) -> list[Text]:
    """The most frequent ones."""
    texts = []
    for mnemonic, count in instructions.most_common():
        kind = dialect_of(kernel.target).kind_of(mnemonic)
        if kind in ("matrix", "global", "shared"):
            texts.append(plain(f"{count} x {mnemonic}", _COLOURS[kind]))
    return texts[:_SHOWN_MNEMONICS]


def _grid(loop: Loop) -> Table:
    stages = range(max(op.stage for op in loop.ops) + 1)
    table = Table("cluster", box=box.ROUNDED, border_style="dim", header_style="dim")
    for stage in stages:
        table.add_column(f"stage {stage} ({wording.iteration(stage)})", overflow="fold")
    for cluster, ops in groupby(loop.ops, lambda op: op.cluster):
        for index, op in enumerate(ops):
            word = Text(op.op, _COLOURS[wording.kind_of(op)])
            cell = Text.assemble((f"{op.at.line} ", "dim"), word, plain(f" {op.value}".rstrip()))
            table.add_row("" if index else str(cluster), *(cell if stage == op.stage else "" for stage in stages))
    return table


def _bar(life: tuple[float, float], mark: str, style: str) -> Text:
    first = min(int(life[0] * _BAR), _BAR - 1)
    count = max(round(life[1] * _BAR) - first, 1)
    return Text.assemble(("." * first, "dim"), (mark * count, style), ("." * (_BAR - first - count), "dim"))


def _memory(kernel: Kernel) -> Table:
    right = {"justify": "right", "no_wrap": True}
    table = columns(right, right, {}, right, {"no_wrap": True})
    table.add_row("offset", "size", "buffer", "line", "lifetime", style="dim")
    for buffer in kernel.buffers:
        cells = str(buffer.offset), wording.size(buffer.bytes), plain(buffer.name), str(buffer.at.line)
        table.add_row(*cells, _bar(buffer.life, "#", "cyan"))
    for stretch in kernel.stretches:
        table.add_row("", "", "(the loop)", str(stretch.at.line), _bar(stretch.life, "-", ""), style="dim")
    return table


def _order(kinds: Sequence[str]) -> Text:
    return Text.assemble(*((text, _COLOURS.get(kind, "dim")) for text, kind in wording.order_of(kinds)))


def _strip(kernel: Kernel, strip: Strip) -> Iterator[RenderableType]:
    counts = (Text(f"{n} {kind}", _COLOURS[kind]) for kind, n in strip.counts.items())
    yield Text(", ").join(counts)
    table = columns({"style": "dim", "no_wrap": True}, {})
    kinds = [line.kind for line in kernel.assembly[strip.first : strip.last + 1] if line.kind]
    table.add_row("order", _order(kinds))
    if strip.asked:
        table.add_row("asked", _order(strip.asked))
        table.add_row("achieved", _order(strip.achieved))
    yield table
    if strip.cycles:
        yield Text(wording.modelled(strip))
