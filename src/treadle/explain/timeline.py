"""Lays a loop's passes end to end, to show what is in flight together. Its axis is the order of ops, and not time."""

from __future__ import annotations

from typing import NamedTuple

from treadle.explain.model import Loop, Operation, Place
from treadle.explain.wording import kind_of

_MIN_PASSES, _MAX_PASSES = 3, 5
_BRIEF = ("push", "wait", "release", "start dot", "finish dot", "take turn", "give turn", "write shared", "read shared")
# What one op begins and another ends: the two ops, then the bar's kind, its label and its lane.
_SPANS = (
    ("start dot", "finish dot", "matrix", "dot", "dot, line {line}"),
    ("dot", "dot", "matrix", "dot", "dot, line {line}"),
    ("push", "wait", "global", "copy", "ring {value}"),
    ("wait", "release", "shared", "in use", "ring {value}"),
    ("load", "write shared", "global", "load", "tile {value}"),
    ("write shared", "read shared", "shared", "shared", "tile {value}"),
)


class Bar(NamedTuple):
    at: Place
    kind: str
    label: str
    iteration: int
    start: float  # as shares of the whole
    end: float


class Timeline(NamedTuple):
    passes: int
    lanes: dict[str, list[list[Bar]]]  # each has as many rows as it needs


def timeline(loop: Loop) -> Timeline:
    """From the first pass on, so that the pipeline is seen to fill."""
    passes = min(max(max(op.stage for op in loop.ops) + 2, _MIN_PASSES), _MAX_PASSES)
    widths = [1 if op.op in _BRIEF else 6 if op.op == "dot" else 2 for op in loop.ops]
    total = sum(widths)

    def extent(index: int, iteration: int) -> tuple[float, float]:
        start = (iteration + loop.ops[index].stage) * total + sum(widths[:index])
        return start / (passes * total), (start + widths[index]) / (passes * total)

    lanes: dict[str, list[list[Bar]]] = {}

    def add(lane: str, op: Operation, kind: str, label: str, number: int, start: float, end: float) -> None:
        if start < 1:
            _place(Bar(op.at, kind, label, number, start, min(end, 1)), lanes.setdefault(lane, []))

    for number in range(passes):
        for index, op in enumerate(loop.ops):
            start, end = extent(index, number)
            spans = [(span, _partner(loop, op, span[1])) for span in _SPANS if span[0] == op.op]
            for (_, _, kind, label, lane), closer in spans:
                if closer is not None:
                    lane = lane.format(line=op.at.line, value=op.value or op.at.line)
                    add(lane, op, kind, label, number, start, max(end, extent(closer, number)[0]))
            if op.op not in _BRIEF and all(closer is None for _, closer in spans):
                add("warps", op, kind_of(op), op.op, number, start, end)
    return Timeline(passes, dict(sorted(lanes.items())))


def _place(bar: Bar, rows: list[list[Bar]]) -> None:
    """In the first row where it covers no other."""
    for row in rows:
        if all(other.end <= bar.start or bar.end <= other.start for other in row):
            row.append(bar)
            return
    rows.append([bar])


def _partner(loop: Loop, op: Operation, word: str) -> int | None:
    """The op that ends what `op` began. Those from one place in the source pair up in their order."""
    kin = [(index, other) for index, other in enumerate(loop.ops) if (other.at, other.column) == (op.at, op.column)]
    own = [other is op for _, other in kin if other.op == op.op].index(True)
    closers = [index for index, other in kin if other.op == word]
    return closers[own] if own < len(closers) else None
