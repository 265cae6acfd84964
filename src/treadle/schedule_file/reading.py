"""Reads a schedule file, and says what is wrong with one."""

from __future__ import annotations

import io
import os
import re
import tomllib
import unicodedata
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

from treadle.abi.wishes import PLAN_WORDS, LoopRows, Name, Row, Wishes
from treadle.schedule_file import v1
from treadle.schedule_file.lock import lock_in
from treadle.schedule_file.source import spelled
from treadle.schedule_file.tables import WHEREABOUTS, ScheduleFileError, check_table, name_in, whole_numbers

VERSION = 2

_KERNEL = {
    "name": str, "target": str, "when": dict, "widths": list, "cautious": bool, "plan": dict, "loop": list,
    "lock": dict, "source": dict,
}  # fmt: skip
_LOOP = {"role": str, **WHEREABOUTS, "ops": list}
_OP = {"stage": int, "cluster": float, "op": str, **WHEREABOUTS}


def read(path: str | os.PathLike[str]) -> tuple[Wishes, ...]:
    if not isinstance(path, str | os.PathLike):
        raise ScheduleFileError(f"`schedule` is the path of a schedule file, not {path!r}")
    try:
        entries = parse(decoded(Path(path).read_bytes()), os.fspath(path))
        if not entries:
            raise ScheduleFileError("the file lacks `kernel`")
    except OSError as error:
        raise ScheduleFileError(f"cannot read the schedule file {path}: {error.strerror}") from None
    except ScheduleFileError as error:
        raise ScheduleFileError(f"{path}: {error}") from None
    return entries


def decoded(content: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise ScheduleFileError("a schedule file is UTF-8, and this one is in another encoding") from None


@lru_cache(16)
def parse(text: str, origin: str = "") -> tuple[Wishes, ...]:
    document = _document(text)
    if "version" not in document:
        raise ScheduleFileError(f"a schedule file begins with `version = {VERSION}`")
    version = document["version"]
    if type(version) is int and not 1 <= version <= VERSION:
        raise ScheduleFileError(f"it has version {version}, and this treadle reads versions 1 to {VERSION}")
    if type(version) is int and version == 1:
        v1.upgrade(document)
    check_table(document, "the file", {"version": int, "kernel": list})
    return tuple(_kernel(table, f"[[kernel]] {at}", origin) for at, table in enumerate(document.get("kernel", ()), 1))


def _document(text: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
        _refuse_huge_numbers(document)
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error(error, text) from None
    except (ValueError, OverflowError):  # the first is Python's limit on the digits of a number
        raise ScheduleFileError("it has a number with hundreds of digits") from None
    except RecursionError:
        raise ScheduleFileError("its lists or tables are nested hundreds deep") from None
    return document


def _refuse_huge_numbers(value: object) -> None:
    """A whole number that no float can hold could be neither compared nor shown in a message."""
    if isinstance(value, int):
        float(value)
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _refuse_huge_numbers(inner)


def _syntax_error(error: tomllib.TOMLDecodeError, text: str) -> ScheduleFileError:
    """With the line, and the name of a character that only looks like one of TOML's."""
    place = re.search(r"at line (\d+), column (\d+)", str(error))
    if place is None:
        return ScheduleFileError(str(error))
    line = text.split("\n")[int(place[1]) - 1]
    culprit = line[int(place[2]) - 1 :][:1]
    name = "" if culprit.isascii() else f", which is a {unicodedata.name(culprit, 'control character').lower()}"
    return ScheduleFileError(f"{error}{name}:\n  {line.strip(' ')}")


def _kernel(table: Any, where: str, origin: str) -> Wishes:
    lists_failures = isinstance(table, dict) and isinstance(table.get("cautious"), list)
    check_table(table, where, _KERNEL | {"cautious": list} if lists_failures else _KERNEL, "name", "target")
    name, where = table["name"], f"the kernel {table['name']}"
    plan, when, source = (table.get(key, {}) for key in ("plan", "when", "source"))
    check_table(plan, f"the plan of {where}", PLAN_WORDS)
    check_table(source, f"the source of {where}", dict.fromkeys(source, str))
    if odd := [key for key, value in when.items() if not isinstance(value, int | float | str)]:
        raise ScheduleFileError(f"in the `when` of {where}, `{odd[0]}` must be a number, true, false or text in quotes")
    loops = tuple(_loop(loop, f"loop {at} of {where}", name) for at, loop in enumerate(table.get("loop", ()), 1))
    _refuse_twins([loop.name for loop in loops], where)
    return Wishes(
        kernel=name,
        target=table["target"],
        when=tuple(when.items()),
        widths=whole_numbers(table, "widths", where) if "widths" in table else None,
        cautious=_failures(table["cautious"]) if lists_failures else table.get("cautious", False),
        plan=tuple(plan.items()),
        loops=loops,
        source=tuple((function, spelled(text)) for function, text in source.items()),
        origin=origin,
        lock=lock_in(table["lock"], name) if "lock" in table else None,
    )


def _failures(texts: list[object]) -> tuple[str, ...] | bool:
    return tuple(sorted(map(str, texts))) or False


def _loop(table: Any, where: str, kernel: str) -> LoopRows:
    check_table(table, where, _LOOP, "role", "at", "ops")
    name, rows = name_in(table, table["role"], kernel), []
    for at, row in enumerate(table["ops"], 1):
        check_table(row, f"op {at} of {where}", _OP, "stage", "cluster", "op", "at")
        rows.append(Row(name_in(row, row["op"], name.function), row["stage"], row["cluster"]))
    _refuse_twins([row.name for row in rows], where)
    return LoopRows(name, tuple(rows))


def _refuse_twins(names: list[Name], where: str) -> None:
    if twins := [name for name, count in Counter(names).items() if count > 1]:
        raise ScheduleFileError(f"{where} lists the {twins[0]} twice")
