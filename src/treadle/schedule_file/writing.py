"""Writes schedule files, laid out to be edited by hand."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

from treadle.outline import Name, Pinned, PinnedLoop, Setting
from treadle.schedule_file.reading import VERSION

_PREFACE = f"""\
# A schedule for treadle. Apply it with `treadle run --schedule FILE`, or with `schedule=FILE` in a launch.
# Each pass of a loop runs the ops cluster by cluster, and an op of stage s works s iterations behind stage 0.
# A cluster such as 2.5 lies between two others. Ops that are not listed follow their users.
version = {VERSION}"""
_PLAN_NOTES = {
    "depth": "slots in each ring of tiles",
    "roles": "a producer fills the rings beside the computing warps",
    "persistent": "a block runs many programs in turn",
    "tma": "the copy engine moves tiles",
    "overlap": "dots run during the arithmetic between them",
    "turns": "groups of warps then start their dots in rotation",
    "prefetch": "loads into registers start early",
    "frugal": "less scratch memory, and more barriers",
    "blocks": "the most that share a processor; 0 leaves it open",
    "hint": "as schedule_hint",
}


def text_of(schedules: Iterable[Pinned]) -> str:
    return "\n".join([_PREFACE, *(line for pinned in schedules for line in _kernel(pinned)), ""])


def _value(value: Setting) -> str:
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")  # JSON's escapes are TOML's too


def _pair(key: str, value: Setting) -> str:
    return f"{_key(key)} = {_value(value)}"


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_]+", key) else _value(key)


def _place(name: Name, function: str) -> Iterator[str]:
    if name.function != function:
        yield _pair("function", name.function)
    yield _pair("at", name.statement)
    if name.nth > 1:
        yield _pair("nth", name.nth)


def _kernel(pinned: Pinned) -> Iterator[str]:
    yield from ("", "[[kernel]]", _pair("name", pinned.kernel), _pair("target", pinned.target))
    yield f"when = {{ {', '.join(_pair(*pair) for pair in pinned.when)} }}"
    if pinned.widths is not None:
        yield f"widths = {list(pinned.widths)}"
    if pinned.cautious:
        yield "cautious = true"
    yield from ("", "[kernel.plan]")
    for key, value in pinned.plan:
        yield f"{_pair(key, value):<20}{f'# {_PLAN_NOTES[key]}' if key in _PLAN_NOTES else ''}".rstrip()
    for loop in pinned.loops:
        yield from _loop(loop, pinned.kernel)
    yield from ("", "# The kernel that this schedule is for. One that has changed since is refused.", "[kernel.source]")
    for name, text in pinned.source:
        yield _pair(name, text) if "'''" in text else f"{_key(name)} = '''\n{text}\n'''"


def _loop(loop: PinnedLoop, kernel: str) -> Iterator[str]:
    yield from ("", "[[kernel.loop]]", _pair("role", loop.name.what), *_place(loop.name, kernel), "ops = [")
    width = max((len(pin.name.what) for pin in loop.pins), default=0)
    for name, stage, cluster in sorted(loop.pins, key=lambda pin: pin.cluster):
        what = f"{_pair('op', name.what)},{' ' * (width - len(name.what))}"
        yield f"  {{ stage = {stage}, cluster = {cluster:g}, {what} {', '.join(_place(name, loop.name.function))} }},"
    yield "]"
