"""Warns of entries that can never apply. They are no errors, since the rest of their file is good."""

from __future__ import annotations

import difflib
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence

from treadle.abi.options import Options
from treadle.abi.wishes import Setting, Wishes
from treadle.language.dtypes import dtype
from treadle.schedule_file.source import name_defined_in
from treadle.targets import TARGET_NAMES

_WIDTHS = (1, 2, 4, 8, 16)
_ELEMENTS = {*dtype.FP_TYPES, *(dtype(name).ir.name for name in dtype.SINT_TYPES + dtype.UINT_TYPES)}


class ScheduleNotUsed(UserWarning):
    """A schedule file is in force, but has nothing for a launch, or has an entry that no launch can use."""


def warn(entry: Wishes, message: str) -> None:
    warnings.warn(f"{entry.origin}: an entry for {entry.kernel} {message}", ScheduleNotUsed, stacklevel=1)


def warn_of_file(entries: Sequence[Wishes]) -> None:
    """Of what is wrong whichever kernel is launched."""
    seen = set()
    for entry in entries:
        keys = entry.kernel, entry.target, frozenset(entry.when), entry.widths, entry.cautious, entry.source
        if keys in seen:
            warn(entry, "never applies: an earlier one has the same `target`, `when`, `widths` and `cautious`")
        seen.add(keys)
        for mistake in _mistakes(entry):
            warn(entry, mistake)


def _mistakes(entry: Wishes) -> Iterator[str]:
    if not re.fullmatch(TARGET_NAMES, entry.target):
        yield f"never applies: its target is {entry.target!r}, and a GPU's name is like sm90 or gfx942"
    if not all(width in _WIDTHS for width in entry.widths or ()):
        yield "never applies: each of its `widths` must be 1, 2, 4, 8 or 16"
    warps = dict(entry.when).get("num_warps", 1)
    if isinstance(warps, int | float) and warps not in (1, 2, 4, 8, 16, 32):
        yield f"never applies: no launch has num_warps = {warps}"
    source = dict(entry.source)
    if len(source) > 0 and entry.kernel not in source and entry.kernel not in map(name_defined_in, source.values()):
        yield f"has the source of `{next(iter(source))}`: one of the two names is misspelt"


def warn_of_conditions(entry: Wishes, facts: Mapping[str, object]) -> None:
    """`facts` are those of a launch of the entry's kernel, with every option."""
    for key, value in entry.when:
        if key not in facts:
            guess = "".join(f"; did you mean `{close}`?" for close in difflib.get_close_matches(key, facts, 1))
            warn(entry, f"never applies: it is for a kernel that has `{key}`{guess}")
        elif _is_misspelt(key, value, facts[key]):
            warn(entry, f"never applies: it is for {key} {value!r}, not {facts[key]!r}")


def _is_misspelt(key: str, value: Setting, actual: object) -> bool:
    """Whether a condition's value is a slip, and not that of some other launch."""
    if value == actual or not isinstance(value, str):
        return False
    if value.strip().lower() == str(actual).lower() or isinstance(getattr(Options, key, None), int):
        return True
    return value.startswith("*") and value.lstrip("*").removeprefix("k") not in _ELEMENTS


def warn_of_impossible_widths(entries: Sequence[Wishes], accesses: int) -> None:
    """`entries` are those that fit a kernel which has so many accesses."""
    for entry in entries:
        if entry.widths is not None and len(entry.widths) != accesses:
            warn(entry, f"does not apply: it has {len(entry.widths)} `widths`, and the kernel has {accesses} accesses")
