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
    code, *_ = re.split(r"\n\s*\.section\s+\.rodata", assembly)
    for raw in code.split("\n"):
        text = " ".join(raw.partition(dialect.comment)[0].split())
        if text.startswith(".loc "):
            _, number, line, *_ = text.split()
            at = Place(files[number], int(line)) if int(line) else None
        elif text and not text.startswith((".file", ".Ltmp", ".cfi", ".Lfunc")):
            lines += (_line(statement, at, dialect) for statement in re.split(r"(?<=;) (?!\})", text))
    return lines


def _line(text: str, at: Place | None, dialect: Dialect) -> Line:
    label = _LABEL.match(text)
    after_label = text[label.end() :] if label else text
    if found := _INSTRUCTION.match(after_label.lstrip("{ ")):
        return Line(text, at, found[1], dialect.kind_of(found[1]))
    return Line(text, at if label else None)


def _unescaped(text: str) -> str:
    return os.fsdecode(text.encode().decode("unicode_escape").encode("latin-1"))


def steady_loops(lines: Sequence[Line], loops: Sequence[Loop], dialect: Dialect) -> Iterator[tuple[Place, Cycle]]:
    """The cycles that are loops of the source, each with that loop's place."""
    cycles = _cycles(lines, dialect)
    places = {loop.at for loop in loops}
    marked = {cycle: at for cycle in cycles if (at := lines[cycle.first].at) and at in places}
    for cycle in cycles:
        if cycle in marked:
            yield marked[cycle], cycle
            continue
        # Its label has lost its loop's line. If it is an innermost loop of its own, the lines of the loops' ops tell.
        if any(map(cycle.holds, cycles)) or any(outer.holds(cycle) for outer in marked):
            continue
        inside = {line.at for line in lines[cycle.first : cycle.last]}
        if votes := Counter(loop.at for loop in loops for op in loop.ops if op.at in inside):
            ((place, _),) = votes.most_common(1)
            yield place, cycle


def _cycles(lines: Sequence[Line], dialect: Dialect) -> list[Cycle]:
    """In the order of their labels."""
    labels = {line.text[:-1]: index for index, line in enumerate(lines) if line.text.endswith(":")}
    by_label = {}
    for index, line in enumerate(lines):
        _, _, label = line.text.rstrip(";").rpartition(" ")
        if re.match(dialect.branch, line.mnemonic) and labels.get(label, index) < index:
            by_label[label] = Cycle(label, labels[label], index)
    return sorted(by_label.values(), key=lambda cycle: cycle.first)
