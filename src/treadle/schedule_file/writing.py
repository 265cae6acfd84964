"""Lays out the entries of a schedule file, to be edited by hand."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import tomlkit
from tomlkit.items import AoT, Array, Comment, InlineTable, Item, Table, Trivia

from treadle.abi.wishes import Lock, LoopRows, Wishes
from treadle.schedule_file.comments import Comments, Place
from treadle.schedule_file.lock import table_of_lock
from treadle.schedule_file.reading import VERSION
from treadle.schedule_file.tables import whereabouts

_PREFACE = (
    "A schedule for treadle. Apply it with `treadle run --schedule FILE`, or with `schedule=FILE` in a launch.",
    "Each pass of a loop runs the ops cluster by cluster, and an op of stage s works s iterations behind stage 0.",
    "A cluster such as 2.5 lies between two others. Ops that are not listed follow their users.",
)
_PLAN_NOTES = {
    "depth": "# slots in each ring of tiles",
    "roles": "# a producer fills the rings beside the computing warps",
    "persistent": "# a block runs many programs in turn",
    "tma": "# TMA moves tiles",
    "overlap": "# dots run during the arithmetic between them",
    "turns": "# warpgroups then start their dots in rotation",
    "prefetch": "# loads into registers start early",
    "frugal": "# less scratch memory, and more barriers",
    "reread": "# dots read from shared memory what no trip changes",
    "blocks": "# the most that share an SM; 0 leaves it open",
    "hint": "# as schedule_hint",
}
_LOCK_NOTE = "# Exactly what the plan above came to. It is ignored once that is edited."
_SOURCE_NOTE = "# The kernel that this schedule is for. One that has changed since is refused."
_NOTE_COLUMN = 20


def empty_document() -> tomlkit.TOMLDocument:
    document = tomlkit.document()
    for line in _PREFACE:
        document.add(tomlkit.comment(line))
    document["version"] = VERSION
    return document


def table_of(entry: Wishes, comments: Comments) -> Table:
    """The entry's `[[kernel]]` table, with the comments of the entry that it replaces."""
    return _Layout(comments).kernel(entry)


class _Layout:
    """Fills tables in the file's order, because the lines above a heading belong to the table before it."""

    def __init__(self, comments: Comments) -> None:
        self.comments = comments
        self.current = tomlkit.table()

    def kernel(self, entry: Wishes) -> Table:
        table = self.current
        _annotate(table, self.comments.beside(()))
        self._pair(("name",), entry.kernel)
        self._pair(("target",), entry.target)
        self._pair(("when",), _inline(dict(entry.when)))
        if entry.widths is not None:
            self._pair(("widths",), list(entry.widths))
        if entry.cautious:
            self._pair(("cautious",), entry.cautious is True or list(entry.cautious))
        plan = self._heading(("plan",))
        for key, value in entry.plan:
            self._pair(("plan", key), value, _PLAN_NOTES.get(key, ""))
        loops = [self._loop(loop, entry.kernel) for loop in entry.loops]
        lock = self._lock(entry.lock, entry.kernel) if entry.lock else None
        source = self._heading(("source",), _SOURCE_NOTE)
        for name, text in entry.source:
            self._pair(("source", name), _verbatim(text))
        for text in self.comments.ending:
            source.raw_append(None, _line(text))
        for text in self.comments.homeless():
            table.raw_append(None, _line(text))
        table.raw_append("plan", plan)
        if loops:
            table.raw_append("loop", AoT(loops, parsed=True))
        if lock:
            table.raw_append("lock", lock)
        table.raw_append("source", source)
        for inner in plan, *loops, lock or source, source:  # tomlkit would part each heading from the comments above it
            inner.trivia.indent = ""
        return table

    def _loop(self, loop: LoopRows, kernel: str) -> Table:
        table = self._heading((loop.name,))
        for key, value in {"role": loop.name.what, **whereabouts(loop.name, kernel)}.items():
            self._pair((loop.name, key), value)
        self._pair((loop.name, "ops"), self._rows(loop))
        return table

    def _lock(self, lock: Lock, kernel: str) -> Table:
        table = self._heading(("lock",), _LOCK_NOTE)
        for key, value in table_of_lock(lock, kernel).items():
            has_rows = isinstance(value, list) and isinstance(value[0], dict)
            self._pair(("lock", key), _one_to_a_line(value) if has_rows else value)
        return table

    def _rows(self, loop: LoopRows) -> Array:
        lines = ["["]
        widest = max((len(row.name.what) for row in loop.rows), default=0)
        for name, stage, cluster in sorted(loop.rows, key=lambda row: row.cluster):
            place = whereabouts(name, loop.name.function)
            row = _inline({"stage": stage, "cluster": cluster, "op": name.what, **place})
            _trivia(row, next(iter(place))).indent += " " * (widest - len(name.what))
            lines += self.comments.above((loop.name, name))
            lines.append(f"{row.as_string()},  {self.comments.beside((loop.name, name))}".rstrip())
        return tomlkit.array("\n  ".join(lines) + "\n]")  # tomlkit's own way to add a comment would respell it

    def _heading(self, place: Place, note: str = "") -> Table:
        self.current.raw_append(None, tomlkit.nl())
        for text in self.comments.above(place) or filter(None, [note]):
            self.current.raw_append(None, _line(text))
        self.current = tomlkit.table(is_super_table=False)
        _annotate(self.current, self.comments.beside(place))
        return self.current

    def _pair(self, place: Place, value: Any, note: str = "") -> None:
        key, item = str(place[-1]), tomlkit.item(value)
        for text in self.comments.above(place):
            self.current.raw_append(None, _line(text))
        _annotate(item, self.comments.beside(place) or note, _NOTE_COLUMN - len(f"{key} = {item.as_string()}"))
        self.current.raw_append(key, item)


def _inline(pairs: Mapping[str, object]) -> InlineTable:
    """With a space inside each brace."""
    table = tomlkit.inline_table()
    table.update(pairs)
    if keys := list(pairs):
        _trivia(table, keys[0]).indent = " "
        _trivia(table, keys[-1]).trail = " "
    return table


def _one_to_a_line(rows: list[Mapping[str, object]]) -> Array:
    return tomlkit.array("[\n" + "".join(f"  {_inline(row).as_string()},\n" for row in rows) + "]")


def _trivia(table: InlineTable, key: str) -> Trivia:
    return cast(Item, table.item(key)).trivia


def _verbatim(text: str) -> Item:
    if "'''" in text:
        return tomlkit.string(text)
    return tomlkit.value(f"'''\n{text}\n'''")


def _annotate(item: Item, comment: str, gap: int = 2) -> None:
    if comment:
        item.trivia.comment_ws, item.trivia.comment = " " * max(gap, 2), comment


def _line(text: str) -> Item:
    """A comment on a line of its own, or a blank line."""
    return Comment(Trivia(comment=text)) if text else tomlkit.nl()
