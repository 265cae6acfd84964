"""A kernel's schedule as plain data: the one that a binary was built with, and one that a schedule file asks for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from treadle.ir import Span

Setting = bool | int | float | str
Settings = tuple[tuple[str, Setting], ...]
Statements = Mapping[tuple[str, int], str]
"""By file and line, the statement that stands there, without comments and in one spelling."""


class Step(NamedTuple):
    """An op of a loop, and its place."""

    op: str  # what it does, in a word or three
    span: Span | None
    stage: int
    cluster: int
    value: str  # the variable that it gives or moves, if that has a name
    listed: bool  # False if it only follows its users


class LoopOutline(NamedTuple):
    span: Span | None
    role: str
    steps: tuple[Step, ...]  # in source order


class RoleOutline(NamedTuple):
    name: str
    warps: int
    registers: int  # of each thread


class Allocation(NamedTuple):
    """A buffer in shared memory. It lives from op `first` to op `last` of the computing role."""

    name: str
    span: Span | None
    offset: int
    bytes: int
    slots: int
    first: int
    last: int


class Outline(NamedTuple):
    """What the compiler made of a kernel, beside its decisions."""

    plan: Settings
    widths: tuple[int, ...]  # of the accesses, in bytes
    grid: str
    roles: tuple[RoleOutline, ...]
    loops: tuple[LoopOutline, ...]  # the innermost ones
    buffers: tuple[Allocation, ...]
    length: int  # the count of the computing role's ops
    stretches: tuple[tuple[Span | None, int, int], ...]  # the first and last op of each of its innermost loops
    blocks: tuple[tuple[str, int], ...]  # by resource, how many blocks it lets share a processor


class Name(NamedTuple):
    """An op or a loop, in terms that outlast edits to comments. `what` is an op's word, or a loop's role."""

    what: str
    function: str
    statement: str
    nth: int = 1

    def __str__(self) -> str:
        return f"{self.what} at `{self.statement}`{f' (nth = {self.nth})' * (self.nth > 1)}"


class Pin(NamedTuple):
    name: Name
    stage: int
    cluster: float  # only their order counts


class PinnedLoop(NamedTuple):
    name: Name
    pins: tuple[Pin, ...]


class Pinned(NamedTuple):
    """The schedule that a file asks for one kernel. What it leaves out is the policy's to choose."""

    kernel: str
    target: str
    when: Settings = ()  # the arguments' types, constexprs and options that it is for
    widths: tuple[int, ...] | None = None
    cautious: bool = False
    plan: Settings = ()
    loops: tuple[PinnedLoop, ...] = ()
    source: tuple[tuple[str, str], ...] = ()  # the text of each function when the file was written
    origin: str = ""  # the file
    statements: tuple[tuple[tuple[str, int], str], ...] = ()  # of the kernel as it is now, once the two are matched


def names_of(things: Iterable[tuple[str, Span | None]], statements: Statements) -> list[Name]:
    """The names of ops or loops, which are given in source order, each as what it is and where."""
    seen: Counter[Name] = Counter()
    names = []
    for what, span in things:
        first = Name(what, span.function, statements.get(span[:2], "")) if span else Name(what, "", "")
        seen[first] += 1
        names.append(first._replace(nth=seen[first]))
    return names
