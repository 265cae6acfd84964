"""Checks the tables of a schedule file, and names the ops that they speak of."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping
from typing import Any

from treadle.abi.wishes import Name
from treadle.errors import TreadleError
from treadle.schedule_file.source import spelled

WHEREABOUTS = {"function": str, "at": str, "nth": int}

_MAX_COUNT = 32  # of stages, slots or blocks: more cannot fit, and would only take long to find that out
_RANGES = {
    "stage": (-_MAX_COUNT, _MAX_COUNT), "depth": (0, _MAX_COUNT), "blocks": (0, _MAX_COUNT),
    "max_slots": (0, _MAX_COUNT), "slots": (1, _MAX_COUNT), "bytes_in_flight": (0, 1 << 20),
    "short_trips": (0, 1 << 20), "registers": (0, 512), "hint_warps": (0, 1 << 20), "resident": (1, 2 * _MAX_COUNT),
}  # fmt: skip
_TYPE_WORDS = {
    int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes", list: "a list",
    dict: "a table",
}  # fmt: skip


class ScheduleFileError(TreadleError, ValueError):
    """A schedule file cannot be read, or is not for this kernel."""


def check_table(table: Any, where: str, types: Mapping[str, type], *required: str) -> None:
    if not isinstance(table, dict):
        raise ScheduleFileError(f"{where} must be a table, not {table!r}")
    for key, value in table.items():
        if key not in types:
            close = difflib.get_close_matches(key.lower(), types, 1)
            hint = f"did you mean `{close[0]}`?" if close else f"it takes {', '.join(types)}"
            raise ScheduleFileError(f"{where} has the unknown key `{key}`: {hint}")
        _check_value(key, value, types[key], where)
    if missing := [key for key in required if key not in table]:
        raise ScheduleFileError(f"{where} lacks `{missing[0]}`")


def _check_value(key: str, value: Any, wanted: type, where: str) -> None:
    if key in ("kernel", "loop") and wanted is list and isinstance(value, dict):
        raise ScheduleFileError(f"in {where}, the heading of each `{key}` takes double brackets")
    if not _has_type(value, wanted):
        raise ScheduleFileError(f"in {where}, `{key}` must be {_TYPE_WORDS[wanted]}, not {value!r}")
    if wanted is int and key in _RANGES and not _RANGES[key][0] <= value <= _RANGES[key][1]:
        raise ScheduleFileError(f"in {where}, `{key}` must be from {_RANGES[key][0]} to {_RANGES[key][1]}")


def _has_type(value: object, wanted: type) -> bool:
    if wanted is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is wanted


def whole_numbers(table: Mapping[str, Any], key: str, where: str) -> tuple[int, ...]:
    if not all(type(item) is int for item in table.get(key, ())):
        raise ScheduleFileError(f"in {where}, `{key}` must be a list of whole numbers")
    return tuple(table.get(key, ()))


def name_in(table: Mapping[str, Any], what: str, function: str) -> Name:
    return Name(" ".join(what.split()), table.get("function", function), spelled(table["at"]), table.get("nth", 1))


def whereabouts(name: Name, function: str) -> dict[str, str | int]:
    """Where an op or a loop stands. `function` goes without saying."""
    keys: dict[str, str | int] = {}
    if name.function != function:
        keys["function"] = name.function
    keys["at"] = name.statement
    if name.nth > 1:
        keys["nth"] = name.nth
    return keys
