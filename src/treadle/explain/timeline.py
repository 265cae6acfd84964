"""Lays a loop's passes end to end, to show what is in flight together. Its axis is the order of ops, and not time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from treadle.explain.model import Loop, Operation, Place
from treadle.explain.wording import kind_of

_MIN_PASSES, _MAX_PASSES = 3, 5
_BRIEF = ("push", "wait", "release", "start dot", "finish dot", "take turn", "give turn", "write shared", "read shared")


class _Interval(NamedTuple):
    """What one op begins and another ends, and its bar."""

    opener: str
    closer: str
    kind: str
    label: str
    lane: str


_INTERVALS = (
    _Interval("start dot", "finish dot", "matrix", "dot", "dot, line {line}"),
    _Interval("dot", "dot", "matrix", "dot", "dot, line {line}"),
    _Interval("push", "wait", "global", "copy", "ring {value}"),
    _Interval("wait", "release", "shared", "in use", "ring {value}"),
    _Interval("load", "write shared", "global", "load", "tile {value}"),
    _Interval("write shared", "read shared", "shared", "shared", "tile {value}"),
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
    last_stage = max(op.stage for op in loop.ops)
    passes = min(max(last_stage + 2, _MIN_PASSES), _MAX_PASSES)
    lanes: dict[str, list[list[Bar]]] = {}
    for iteration in range(passes):
        for lane, bar in _bars(loop, iteration, passes):
            if bar.start < 1:
                _place(bar._replace(end=min(bar.end, 1)), lanes.setdefault(lane, []))
    return Timeline(passes, dict(sorted(lanes.items())))


def _bars(loop: Loop, iteration: int, passes: int) -> Iterator[tuple[str, Bar]]:
    """Those of one iteration, each with its lane. They may run past the last pass."""
    widths = [_width(op) for op in loop.ops]
    total = sum(widths)

    def extent(index: int) -> tuple[float, float]:
        start = (iteration + loop.ops[index].stage) * total + sum(widths[:index])
        return start / (passes * total), (start + widths[index]) / (passes * total)

    for index, op in enumerate(loop.ops):
        start, end = extent(index)
        intervals = list(_intervals_from(loop, op))
        for interval, closer in intervals:
            lane = interval.lane.format(line=op.at.line, value=op.value or op.at.line)
            closed, _ = extent(closer)
            yield lane, Bar(op.at, interval.kind, interval.label, iteration, start, max(end, closed))
        if not intervals and op.op not in _BRIEF:
            yield "warps", Bar(op.at, kind_of(op), op.op, iteration, start, end)


def _width(op: Operation) -> int:
    if op.op in _BRIEF:
        return 1
    return 6 if op.op == "dot" else 2


def _intervals_from(loop: Loop, op: Operation) -> Iterator[tuple[_Interval, int]]:
    """Those that `op` begins, each with the index of the op that ends it."""
    for interval in _INTERVALS:
        if interval.opener == op.op and (closer := _partner(loop, op, interval.closer)) is not None:
            yield interval, closer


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
