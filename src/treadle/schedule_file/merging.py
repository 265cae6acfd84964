"""Puts entries into the text of a schedule file. Each takes the place of the one for the same launches, or is added."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, Table

from treadle.abi.wishes import Wishes
from treadle.schedule_file import v1
from treadle.schedule_file.comments import Comments, walk
from treadle.schedule_file.lock import table_of_lock
from treadle.schedule_file.matching import is_for_same_launches
from treadle.schedule_file.reading import parse
from treadle.schedule_file.tables import ScheduleFileError
from treadle.schedule_file.writing import empty_document, table_of


def merged(text: str, entries: Sequence[Wishes]) -> str:
    """`text` is a schedule file, or blank."""
    if not text.strip():
        text = empty_document().as_string()
    expected = list(parse(text))
    try:
        document = tomlkit.parse(text if text.endswith("\n") else f"{text}\n")
    except TOMLKitError as error:
        raise ScheduleFileError(f"its layout cannot be kept: {error}") from None
    comments = _comments_in(document)
    if entries and document["version"] == 1:
        v1.upgrade(document)
    if "kernel" not in document:
        document["kernel"] = tomlkit.aot()
    tables, unclaimed = document["kernel"], dict(enumerate(expected))
    for entry in entries:
        position = _predecessor(entry, unclaimed)
        if position is None:
            _append(tables, table_of(entry, Comments()))
            expected.append(entry)
            continue
        old = unclaimed.pop(position)
        expected[position] = entry = entry._replace(when=old.when)
        if _content(entry) != _content(old):
            _put(tables, position, table_of(entry, Comments.of(tables[position], old)))
    text = document.as_string()
    # TOML has many ways to say one thing. Whichever the file takes, nothing of it may be lost.
    is_whole = list(map(_content, parse(text))) == list(map(_content, expected))
    if not is_whole or not all(comment in text for comment in comments):
        raise ScheduleFileError("its layout cannot be kept: give each entry a [[kernel]] heading")
    return text


def _predecessor(entry: Wishes, known: dict[int, Wishes]) -> int | None:
    """Kernels of different modules may share a name and a signature, so the one with the nearest source is taken."""

    def likeness(position: int) -> float:
        return SequenceMatcher(None, str(known[position].source).split(), str(entry.source).split()).ratio()

    alike = [position for position, old in known.items() if is_for_same_launches(old, entry)]
    return max(alike, key=likeness, default=None)


def _append(tables: Any, table: Table) -> None:
    if not isinstance(tables, AoT):  # the file has `kernel = [...]`
        tables.append(table.unwrap())
        return
    tables.append(table)
    table.trivia.indent = "\n"


def _put(tables: Any, position: int, table: Table) -> None:
    if isinstance(tables, AoT):
        table.trivia.indent = tables[position].trivia.indent
        tables.body[position] = table
    else:
        tables[position] = table.unwrap()


def _content(entry: Wishes) -> object:
    """What an entry says, in whatever order."""
    loops = {loop.name: set(loop.rows) for loop in entry.loops}
    tables = map(dict, (entry.when, entry.plan, entry.source))
    lock = entry.lock and table_of_lock(entry.lock, entry.kernel)
    return entry.kernel, entry.target, entry.widths, entry.cautious, loops, lock, *tables


def _comments_in(document: tomlkit.TOMLDocument) -> list[str]:
    return [text for key, item in document.body if key is not None for _, text in walk(item)]
