"""Reads a schedule file, and says what is wrong with one."""

from __future__ import annotations

import difflib
import io
import math
import os
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from treadle.abi.summary import Name, Pin, Pinned, PinnedLoop
from treadle.errors import TreadleError
from treadle.schedule.kernel import Plan
from treadle.schedule_file.source import spelled

VERSION = 1
MOST = 32  # stages, slots or blocks: more cannot fit, and would only take long to find that out
_LEAST = {"stage": -MOST, "depth": 0, "blocks": 0}

_PLAN: dict[str, type] = {**{name: type(value) for name, value in asdict(Plan()).items()}, "hint": str}
_KERNEL = {
    "name": str, "target": str, "when": dict, "widths": list, "cautious": bool, "plan": dict, "loop": list,
    "source": dict,
}  # fmt: skip
_LOOP = {"role": str, "function": str, "at": str, "nth": int, "ops": list}
_OP = {"stage": int, "cluster": float, "op": str, "function": str, "at": str, "nth": int}
_TYPE_WORDS = {
    int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes", list: "a list",
    dict: "a table",
}  # fmt: skip


class ScheduleFileError(TreadleError, ValueError):
    """A schedule file cannot be read, or is not for this kernel."""


def read(path: str | os.PathLike[str]) -> tuple[Pinned, ...]:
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
def parse(text: str, origin: str = "") -> tuple[Pinned, ...]:
    document = _document(text)
    if "version" not in document:
        raise ScheduleFileError(f"a schedule file begins with `version = {VERSION}`")
    if isinstance(document["version"], int) and document["version"] != VERSION:
        raise ScheduleFileError(f"it has version {document['version']!r}, and this treadle reads version {VERSION}")
    _check(document, "the file", {"version": int, "kernel": list})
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


def _has_type(value: object, wanted: type) -> bool:
    if wanted is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is wanted


def _check(table: Any, where: str, types: Mapping[str, type], *required: str) -> None:
    if not isinstance(table, dict):
        raise ScheduleFileError(f"{where} must be a table, not {table!r}")
    for key, value in table.items():
        if key not in types:
            close = difflib.get_close_matches(key.lower(), types, 1)
            hint = f"did you mean `{close[0]}`?" if close else f"it takes {', '.join(types)}"
            raise ScheduleFileError(f"{where} has the unknown key `{key}`: {hint}")
        if key in ("kernel", "loop") and types[key] is list and isinstance(value, dict):
            raise ScheduleFileError(f"in {where}, the heading of each `{key}` takes double brackets")
        if not _has_type(value, types[key]):
            raise ScheduleFileError(f"in {where}, `{key}` must be {_TYPE_WORDS[types[key]]}, not {value!r}")
        if types[key] is int and key in _LEAST and not _LEAST[key] <= value <= MOST:
            raise ScheduleFileError(f"in {where}, `{key}` must be from {_LEAST[key]} to {MOST}")
    if missing := [key for key in required if key not in table]:
        raise ScheduleFileError(f"{where} lacks `{missing[0]}`")


def _kernel(table: Any, where: str, origin: str) -> Pinned:
    _check(table, where, _KERNEL, "name", "target")
    where = f"the kernel {table['name']}"
    plan, when, source = (table.get(key, {}) for key in ("plan", "when", "source"))
    _check(plan, f"the plan of {where}", _PLAN)
    _check(source, f"the source of {where}", dict.fromkeys(source, str))
    if odd := [key for key, value in when.items() if not isinstance(value, int | float | str)]:
        raise ScheduleFileError(f"in the `when` of {where}, `{odd[0]}` must be a number, true, false or text in quotes")
    if not all(type(width) is int for width in table.get("widths", ())):
        raise ScheduleFileError(f"in {where}, `widths` must be a list of whole numbers")
    loops = tuple(
        _loop(loop, f"loop {at} of {where}", table["name"]) for at, loop in enumerate(table.get("loop", ()), 1)
    )
    _refuse_twins([loop.name for loop in loops], where)
    return Pinned(
        table["name"], table["target"], tuple(when.items()), tuple(table["widths"]) if "widths" in table else None,
        table.get("cautious", False), tuple(plan.items()), loops,
        tuple((name, spelled(text)) for name, text in source.items()), origin,
    )  # fmt: skip


def _loop(table: Any, where: str, kernel: str) -> PinnedLoop:
    _check(table, where, _LOOP, "role", "at", "ops")
    name, pins = _name(table, table["role"], kernel), []
    for at, row in enumerate(table["ops"], 1):
        _check(row, f"op {at} of {where}", _OP, "stage", "cluster", "op", "at")
        pins.append(Pin(_name(row, row["op"], name.function), row["stage"], row["cluster"]))
    _refuse_twins([pin.name for pin in pins], where)
    return PinnedLoop(name, tuple(pins))


def _name(table: dict[str, Any], what: str, function: str) -> Name:
    return Name(" ".join(what.split()), table.get("function", function), spelled(table["at"]), table.get("nth", 1))


def _refuse_twins(names: list[Name], where: str) -> None:
    if twins := [name for name, count in Counter(names).items() if count > 1]:
        raise ScheduleFileError(f"{where} lists the {twins[0]} twice")
