"""Reads the final assembly: each instruction's kind and source line, and the loops."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.explain.model import Line, Loop, Place
from treadle.targets.dialects import Dialect

_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
_INSTRUCTION = re.compile(r"(?:@\S+ +)?([a-z][\w.:]*)(?=[\s;]|$)")
_LABEL = re.compile(r"([$.\w]+):(?!:)\s*")


class Cycle(NamedTuple):
    """A label, and the last branch back to it."""

    label: str
    first: int
    last: int

    def holds(self, other: Cycle) -> bool:
        return self != other and self.first <= other.first and other.last <= self.last


def read_lines(assembly: str, dialect: Dialect) -> list[Line]:
    """The code, without what only a debugger or a loader reads."""
    declared = re.findall(r"^\s*\.file\s+(\d+)(.*)", assembly, re.MULTILINE)
    files = {number: os.path.join(*map(_unescaped, _QUOTED.findall(rest))) for number, rest in declared}
    lines: list[Line] = []
    at = None
    for raw in re.split(r"\n\s*\.section\s+\.rodata", assembly)[0].split("\n"):
        text = " ".join(raw.partition(dialect.comment)[0].split())
        if text.startswith(".loc "):
            _, number, line, *_ = text.split()
            at = Place(files[number], int(line)) if int(line) else None
        elif text and not text.startswith((".file", ".Ltmp", ".cfi", ".Lfunc")):
            lines += (_line(statement, at, dialect) for statement in re.split(r"(?<=;) (?!\})", text))
    return lines


def _line(text: str, at: Place | None, dialect: Dialect) -> Line:
    label = _LABEL.match(text)
    if found := _INSTRUCTION.match(text[label.end() if label else 0 :].lstrip("{ ")):
        return Line(text, at, found[1], dialect.kind_of(found[1]))
    return Line(text, at if label else None)


def _unescaped(text: str) -> str:
    return os.fsdecode(text.encode().decode("unicode_escape").encode("latin-1"))


def steady_loops(lines: Sequence[Line], loops: Sequence[Loop], dialect: Dialect) -> Iterator[tuple[Place, Cycle]]:
    """The cycles that are loops of the source, each with that loop's place."""
    labels = {line.text[:-1]: index for index, line in enumerate(lines) if line.text.endswith(":")}
    found = {}
    for index, line in enumerate(lines):
        label = line.text.rstrip(";").rpartition(" ")[2]
        if re.match(dialect.branch, line.mnemonic) and labels.get(label, index) < index:
            found[label] = Cycle(label, labels[label], index)
    places = {loop.at for loop in loops}
    # Where the label has lost its loop's line, the lines of the loop's ops tell.
    marked = {cycle: at for cycle in found.values() if (at := lines[cycle.first].at) in places and at}
    for cycle in sorted(found.values(), key=lambda cycle: cycle.first):
        inside = {line.at for line in lines[cycle.first : cycle.last]}
        votes = Counter(loop.at for loop in loops for op in loop.ops if op.at in inside)
        if cycle in marked:
            yield marked[cycle], cycle
        elif votes and not any(map(cycle.holds, found.values())) and not any(own.holds(cycle) for own in marked):
            yield votes.most_common(1)[0][0], cycle
