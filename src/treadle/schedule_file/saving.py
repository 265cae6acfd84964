"""Saves entries in a schedule file, beside those that it has."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from treadle.abi.wishes import Wishes
from treadle.schedule_file.reading import decoded, parse
from treadle.schedule_file.tables import ScheduleFileError
from treadle.support import files


def text_of(entries: Iterable[Wishes]) -> str:
    """Of a new file."""
    return _with_entries(list(entries), b"").decode()


def save(path: Path, entries: Iterable[Wishes]) -> None:
    files.update(path, partial(_with_entries, list(entries)))


def check_destination(path: Path) -> None:
    """Raise whatever can be foreseen of `save`."""
    files.check(path, partial(_with_entries, []))


def _with_entries(entries: list[Wishes], old: bytes) -> bytes:
    """The file keeps its byte order mark and its line endings."""
    from treadle.schedule_file.merging import merged  # only writing needs tomlkit

    try:
        text = decoded(old)
        if text.strip():
            parse(text)
    except ScheduleFileError as error:
        raise ScheduleFileError(f"it is no schedule file, or has a fault to mend first: {error}") from None
    text = merged(text, entries)
    if b"\r\n" in old:
        text = text.replace("\n", "\r\n")
    return text.encode("utf-8-sig" if old.startswith(codecs.BOM_UTF8) else "utf-8", "replace")
