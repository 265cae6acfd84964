"""Sets the reports on two versions of some kernels side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest

from rich.console import RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from treadle.explain import wording
from treadle.explain.model import Kernel, Place
from treadle.explain.terminal import columns, plain, section

_Line = tuple[int, str, float]  # its number, its text and its microseconds

_RIGHT = {"justify": "right", "no_wrap": True}
_SAME = 0.01  # of the whole time: a line that changes by less is not shown for that


def render(before: Sequence[Kernel], after: Sequence[Kernel]) -> Iterator[RenderableType]:
    for old, new in _paired(before, after):
        if old and new:
            yield from _compared(old, new)
        elif alone := old or new:
            yield plain(f"{alone.name} is launched only {'before' if old else 'after'}")
        yield ""


def _paired(before: Sequence[Kernel], after: Sequence[Kernel]) -> list[tuple[Kernel | None, Kernel | None]]:
    """By name, in the order of their launches. If just one is left over on each side, it has been renamed."""
    unpaired, pairs = list(before), list[tuple[Kernel | None, Kernel | None]]()
    for new in after:
        at = next((at for at, old in enumerate(unpaired) if old.name == new.name), None)
        pairs.append((None if at is None else unpaired.pop(at), new))
    if len(unpaired) == 1 == sum(old is None for old, _ in pairs):
        return [(old or unpaired[0], new) for old, new in pairs]
    return pairs + [(old, None) for old in unpaired]


def _compared(old: Kernel, new: Kernel) -> Iterator[RenderableType]:
    title = f"{new.name}  {new.target}  {wording.where(old.at)} -> {wording.where(new.at)}"
    yield Rule(plain(title, "bold"), align="left", style="dim")
    if old.cost and new.cost:
        yield Text(wording.change(old.cost, new.cost), "bold")
    table = columns({"style": "dim"}, {}, {})
    table.add_row("", "before", "after", style="dim")
    olds, news = _figures(old), _figures(new)
    for name in olds | news:
        was, now = olds.get(name, ""), news.get(name, "")
        if was or now:
            table.add_row(plain(name), plain(was), plain(now, "bold" if now != was else ""))
    yield from ("", table)
    if (lines := _lines(old, new)).row_count > 1:
        yield from section("Lines that differ in their text or their cost", lines)
    for title, ours, theirs in ("Findings that have gone", old, new), ("New findings", new, old):
        others = {(note.topic, note.advice) for note in theirs.findings}
        if own := [note for note in ours.findings if (note.topic, note.advice) not in others]:
            yield from section(title, *(plain(f"{wording.where(n.at)}  {n.topic}: {n.choice}") for n in own))


def _figures(kernel: Kernel) -> dict[str, str]:
    units = {f"time of {unit}": wording.time(time) for unit, time in kernel.cost.units.items()} if kernel.cost else {}
    figures = {name: figure for name, figure, _ in wording.figures(kernel)}
    loops = " + ".join(str(sum(strip.counts.values())) for strip in kernel.strips)
    return {"settings": " ".join(wording.settings(kernel))} | units | figures | {"instructions in loops": loops}


def _source(kernel: Kernel) -> list[_Line]:
    costs = {line.at: line.microseconds for line in kernel.cost.lines} if kernel.cost else {}
    return [
        (number, text.strip(), costs.get(Place(source.at.file, number), 0.0))
        for source in kernel.sources
        for number, text in enumerate(source.lines, source.at.line)
        if text.strip()
    ]


def _lines(old: Kernel, new: Kernel) -> Table:
    table = columns({**_RIGHT, "style": "dim"}, {"ratio": 1}, _RIGHT, {**_RIGHT, "style": "dim"}, {"ratio": 1}, _RIGHT)
    table.add_row("", "before", "", "", "after", "", style="dim")
    olds, news = _source(old), _source(new)
    noticeable = _SAME * max(sum(time for *_, time in side) for side in (olds, news))
    matcher = SequenceMatcher(None, [text for _, text, _ in olds], [text for _, text, _ in news], autojunk=False)
    for change, first, last, start, end in matcher.get_opcodes():
        for was, now in zip_longest(olds[first:last], news[start:end], fillvalue=(0, "", 0.0)):
            if change != "equal" or abs(was[2] - now[2]) > noticeable:
                gone, added = ("", "") if change == "equal" else ("red", "green")
                table.add_row(*_cells(was, gone), *_cells(now, added))
    return table


def _cells(line: _Line, style: str) -> tuple[str, Text, str]:
    number, text, time = line
    return str(number or ""), plain(text, style), wording.time(time) if time else ""
