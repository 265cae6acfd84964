"""What a schedule file asks for one kernel, in the file's own words. Those outlast any change to the compiler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from treadle.abi.plan import Plan
from treadle.ir import Span

Setting = bool | int | float | str
Settings = tuple[tuple[str, Setting], ...]
Statements = Mapping[tuple[str, int], str]
"""By file and line, the statement that stands there, without comments and in one spelling."""

# The keys of a file's `plan` table. docs/schedules.md says what each means.
PLAN_WORDS: dict[str, type] = {
    "depth": int, "roles": bool, "persistent": bool, "tma": bool, "overlap": bool, "turns": bool, "prefetch": bool,
    "frugal": bool, "blocks": int, "hint": str, "bytes_in_flight": int, "max_slots": int, "short_trips": int,
    "coarsen": bool, "direct": bool, "reread": bool, "pack": int, "in_turn": int, "along": int, "dependent": bool,
    "batch": int,
}  # fmt: skip


class Name(NamedTuple):
    """An op or a loop, in terms that outlast edits to comments. `what` is an op's word, or a loop's role."""

    what: str
    function: str
    statement: str
    nth: int = 1

    def __str__(self) -> str:
        which = f" (nth = {self.nth})" if self.nth > 1 else ""
        return f"{self.what} at `{self.statement}`{which}"


class Row(NamedTuple):
    """Where an op is to run."""

    name: Name
    stage: int
    cluster: float  # only their order counts


class LoopRows(NamedTuple):
    name: Name
    rows: tuple[Row, ...]


class Lock(NamedTuple):
    """The exact plan, which no judgement of the planner alters. It holds only for what it was made for."""

    plan: Plan[Name]
    wishes: str  # a digest of the `plan` table that gave it
    launch: str  # and of the launch


class Wishes(NamedTuple):
    """One entry of a schedule file. What it leaves out is the planner's to choose."""

    kernel: str
    target: str
    when: Settings = ()  # the arguments' types, constexprs and options that it is for
    widths: tuple[int, ...] | None = None
    cautious: bool | tuple[str, ...] = False  # for a fallback variant, the failures that it is for; True for any
    plan: Settings = ()
    loops: tuple[LoopRows, ...] = ()
    source: tuple[tuple[str, str], ...] = ()  # the text of each function when the file was written
    origin: str = ""  # the file
    statements: tuple[tuple[tuple[str, int], str], ...] = ()  # of the kernel as it is now, once the two are matched
    lock: Lock | None = None

    def allows(self, coarsened: bool) -> bool:
        """A depth counts the author's own tiles, unless the plan says that trips are merged."""
        plan = dict(self.plan)
        return plan.get("coarsen", False if "depth" in plan else coarsened) == coarsened


def names_of(things: Iterable[tuple[str, Span | None]], statements: Statements) -> list[Name]:
    """The names of ops or loops, which are given in source order, each as what it is and where."""
    seen: Counter[Name] = Counter()
    names = []
    for what, span in things:
        first = Name(what, span.function, statements.get(span[:2], "")) if span else Name(what, "", "")
        seen[first] += 1
        names.append(first._replace(nth=seen[first]))
    return names
