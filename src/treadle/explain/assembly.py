"""Reads the final assembly: each instruction's kind and source line, and the loops."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from treadle.explain.model import Line, Place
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


def source_loops(
    lines: Sequence[Line], bodies: Mapping[Place, Collection[Place]], dialect: Dialect
) -> Iterator[tuple[Place, Cycle]]:
    """The cycles that are loops of the source, each with that loop's place. `bodies` has the places in each loop."""
    cycles = _cycles(lines, dialect)
    marked = {cycle: at for cycle in cycles if (at := lines[cycle.first].at) and at in bodies}
    for cycle in cycles:
        if cycle in marked:
            yield marked[cycle], cycle
            continue
        # Its label has lost its loop's line. If it is an innermost loop of its own, the lines of the loops' ops tell.
        if _is_within_one_op(lines, cycle) or any(map(cycle.holds, cycles)):
            continue
        inside = {line.at for line in lines[cycle.first : cycle.last]}
        outer = {at for other, at in marked.items() if other.holds(cycle)}
        shares = {at: len(inside.intersection(body)) / len(body) for at, body in bodies.items() if at not in outer}
        if any(shares.values()):
            yield max(shares, key=shares.__getitem__), cycle


def _is_within_one_op(lines: Sequence[Line], cycle: Cycle) -> bool:
    """As is the loop of a copy by threads, or of a function of the device library."""
    return lines[cycle.first].at is not None and lines[cycle.first].at == lines[cycle.last].at


def slow_paths(lines: Sequence[Line], loops: Sequence[Cycle], dialect: Dialect) -> Iterator[tuple[int, int]]:
    """The stretches that a branch jumps over, and that have a loop which is not the source's, and is no mere wait.

    They are for rare cases, such as a tile at an edge, or the sine of a huge number.
    """
    jumps = [(index, target) for index, target in _jumps(lines, dialect) if index < target]
    for cycle in _cycles(lines, dialect):
        kinds = {line.kind for line in lines[cycle.first : cycle.last]}
        if cycle in loops or any(map(cycle.holds, loops)) or "sync" in kinds:
            continue
        around = [(index + 1, target) for index, target in jumps if index < cycle.first and cycle.last < target]
        first, last = min(around, key=lambda jump: jump[1] - jump[0], default=(0, 0))
        is_of_its_op = lines[first - 1].at == lines[cycle.last].at
        if last and is_of_its_op and not any(first <= loop.first < last for loop in loops):
            yield first, last


def _jumps(lines: Sequence[Line], dialect: Dialect) -> Iterator[tuple[int, int]]:
    """The index of each branch, and that of its label. In PTX, a label is known only within its braces."""
    scopes, labels, branches = [-1], {}, []
    for index, line in enumerate(lines):
        if line.text.endswith(":"):
            labels[scopes[-1], line.text[:-1]] = index
        elif re.match(dialect.branch, line.mnemonic):
            branches.append((index, line.text.partition(";")[0].rpartition(" ")[2], scopes[::-1]))
        opened = line.text.count("{") - line.text.count("}")
        scopes = scopes + [index] * opened if opened >= 0 else scopes[:opened] or [-1]
    for index, label, around in branches:
        if targets := [labels[scope, label] for scope in around if (scope, label) in labels]:
            yield index, targets[0]


def _cycles(lines: Sequence[Line], dialect: Dialect) -> list[Cycle]:
    """In the order of their labels."""
    lasts = {target: index for index, target in _jumps(lines, dialect) if target < index}
    return [Cycle(lines[first].text[:-1], first, last) for first, last in sorted(lasts.items())]
