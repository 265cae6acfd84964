"""The schedule that a binary was built with, as plain data. `explain` shows it, and schedule files come from it."""

from __future__ import annotations

from typing import NamedTuple

from treadle.abi.plan import Plan
from treadle.abi.wishes import Settings
from treadle.ir import Span


class Step(NamedTuple):
    """An op of a loop, and its place."""

    op: str  # what it does, in a word or three
    span: Span | None
    stage: int
    cluster: int
    value: str  # the variable that it gives or moves, if that has a name
    listed: bool  # False if it only follows its users


class LoopSummary(NamedTuple):
    span: Span | None
    role: str
    steps: tuple[Step, ...]  # in source order
    batch: int = 1  # trips that go through each stage together


class RoleSummary(NamedTuple):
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


class ScheduleSummary(NamedTuple):
    settings: Settings  # the wishes that would give this plan
    runners_up: tuple[Settings, ...]  # and those for the plans that the cost model ranks next
    plan: Plan[int]  # without its loops' places
    sites: tuple[tuple[str, Span | None], ...]  # by their ids, the word and the source of the ops that a plan can name
    failures: tuple[str, ...]  # of a fallback variant, in words: the guards that it does without
    widths: tuple[int, ...]  # of the accesses, in bytes
    roles: tuple[RoleSummary, ...]
    loops: tuple[LoopSummary, ...]  # the innermost ones
    buffers: tuple[Allocation, ...]
    length: int  # the count of the computing role's ops
    stretches: tuple[tuple[Span | None, int, int], ...]  # the first and last op of each of its innermost loops
    blocks: tuple[tuple[str, int], ...]  # by resource, how many blocks it lets share an SM
