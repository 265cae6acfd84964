"""Places a loop's ops where a schedule file's rows put them. The checker still has the last word."""

from __future__ import annotations

import difflib
from collections import Counter, defaultdict
from collections.abc import Collection

from treadle.abi.plan import COMPUTE
from treadle.abi.wishes import LoopRows, Name, Row, names_of
from treadle.analysis.aliasing import AliasAnalysis
from treadle.errors import render
from treadle.ir import Op, Span
from treadle.planner.problem import Notes, Problem, ScheduleRefused
from treadle.schedule import steps
from treadle.schedule.checker import IllegalSchedule, check
from treadle.schedule.loop import LoopSchedule
from treadle.schedule.pipelining import LoopSite

# What a release makes of a statement's layouts, types and checks is its own business. So these ops need no row, and a
# row for one that is gone has no effect.
_INCIDENTAL = ("convert", "write shared", "read shared", "cast", "prefetch", "assert")
# A row for one of these serves for the others, where another instruction is chosen for the same dot.
_SAME_DOT = {"start dot": "dot", "finish dot": "dot", "dot": "start dot"}
_MIN_LIKENESS = 0.75  # of a misspelt word to the right one; "take turn" and "give turn" have less
_AFTER_A_NEW_PLAN = "After a change to the plan, delete the [[kernel.loop]] tables, and save the schedule again"


class RowsByLoop:
    """Hands out a file's rows, as the loops that they are for come up."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.statements = problem, dict(problem.wishes.statements)
        self._waiting = {loop.name: loop for loop in problem.wishes.loops}
        self._met: list[tuple[str, Span | None]] = []

    def take(self, site: LoopSite) -> LoopRows | None:
        if not self._waiting or not steps.has_lasting_names(site.loop):
            return None
        self._met.append((site.role.name, site.loop.span))
        return self._waiting.pop(names_of(self._met, self.statements)[-1], None)

    def refuse_leftovers(self, roles: Collection[str]) -> None:
        for name in self._waiting:
            message = f"there is no loop in the role {name}; this plan has {' and '.join(roles)}. {_AFTER_A_NEW_PLAN}"
            raise self.problem.refusal(message)

    def placed(self, wished: LoopRows, proposed: LoopSchedule, aliasing: AliasAnalysis, notes: Notes) -> LoopSchedule:
        names = names_of(((steps.word_for(op), op.span) for op in proposed.ops), self.statements)
        matching = _Matching(proposed, dict(zip(proposed.ops, names, strict=True)), wished)
        for row in matching.spare_rows():
            if not matching.can_do_without(row) and not self._is_for_a_fused_product(row, proposed):
                advice = _guess(row.name, names, wished) or _AFTER_A_NEW_PLAN
                raise self.problem.refusal(f"this loop has no {row.name}. {advice}", proposed.loop.span)
            reason = "the kernel no longer needs it, so its row has no effect"
            notes.add(proposed.loop, "schedule", f"no {row.name}", reason)
        for op in matching.unplaced():
            message = f"the {matching.names[op]} needs a stage and a cluster. {_AFTER_A_NEW_PLAN}"
            raise self.problem.refusal(message, op.span)
        places = {op: (row.stage, row.cluster) for op, row in matching.rows.items()}
        schedule = steps.with_places(proposed.loop, places)
        if steps.listed_places(schedule) == steps.listed_places(proposed):
            return proposed  # which may have the indices' arithmetic elsewhere
        try:
            check(schedule, aliasing)
        except IllegalSchedule as error:
            raise _broken_dependence(self.problem.wishes.origin, error, schedule, places) from None
        return schedule

    def _is_for_a_fused_product(self, row: Row, schedule: LoopSchedule) -> bool:
        """A sum takes over the product that only it uses, and may so leave that product's statement with no op."""
        has_such_a_sum = any(op.attrs.get("products") for op in schedule.loop.walk())
        return has_such_a_sum and row.name.what == "mul" and row.name.statement in self.statements.values()


def loads_with_rows(problem: Problem) -> set[Op]:
    """The loads that a file places as such. They get no ring, whatever the planner would think of one.

    Where a statement has pushes too, those are for its largest loads.
    """
    rows = (row.name for loop in problem.wishes.loops if loop.name.what == COMPUTE for row in loop.rows)
    counts = Counter((name.function, name.statement) for name in rows if name.what == "load")
    loads = [op for op in problem.facts.ops.values() if op.opcode == "load"] if counts else []
    names = names_of((("load", load.span) for load in loads), dict(problem.wishes.statements))
    kept = set()
    for load, name in sorted(zip(loads, names, strict=True), key=lambda pair: pair[0].result.type.bytes):
        if counts[name.function, name.statement] > 0:
            counts[name.function, name.statement] -= 1
            kept.add(load)
    return kept


class _Matching:
    """`rows` has the row of each op that has one."""

    def __init__(self, schedule: LoopSchedule, names: dict[Op, Name], wished: LoopRows) -> None:
        self.schedule, self.names, self.wished = schedule, names, wished
        by_name = {row.name: row for row in wished.rows}
        self.rows = {op: by_name[name] for op, name in names.items() if name in by_name}
        self._match_carried_arithmetic()
        for op in self.unplaced():
            name = names[op]
            if name.what in _SAME_DOT and (row := by_name.get(name._replace(what=_SAME_DOT[name.what]))):
                self.rows[op] = row

    def _match_carried_arithmetic(self) -> None:
        """A release may spell a statement's arithmetic in other ops, but it carries the same values, in one order.

        So where a statement's rows of arithmetic do not fit, and are as many as its carried values, they go by order.
        """
        ops, rows = defaultdict(list), defaultdict(list)
        for op, name in self.names.items():
            if name.what in steps.ARITHMETIC_WORDS and steps.needs_place(self.schedule, op):
                ops[name.function, name.statement].append(op)
        for row in sorted(self.wished.rows, key=lambda row: row.name.nth):
            if row.name.what in steps.ARITHMETIC_WORDS:
                rows[row.name.function, row.name.statement].append(row)
        for statement, carried in ops.items():
            if len(carried) == len(rows[statement]) and not all(op in self.rows for op in carried):
                self.rows = {op: row for op, row in self.rows.items() if row not in rows[statement]}
                self.rows.update(zip(carried, rows[statement], strict=True))

    def spare_rows(self) -> list[Row]:
        used = set(self.rows.values())
        return [row for row in self.wished.rows if row not in used]

    def can_do_without(self, row: Row) -> bool:
        _, function, statement, _ = name = row.name
        is_there = any((function, statement) == (other.function, other.statement) for other in self.names.values())
        ends_plain_dot = name.what == "finish dot" and name._replace(what="dot") in self.names.values()
        return is_there and (name.what in _INCIDENTAL or name.what in steps.ARITHMETIC_WORDS or ends_plain_dot)

    def unplaced(self) -> list[Op]:
        ops = (op for op, name in self.names.items() if op not in self.rows and name.what not in _INCIDENTAL)
        return [op for op in ops if steps.needs_place(self.schedule, op) and "repeated" not in op.attrs]


def _broken_dependence(
    origin: str, error: IllegalSchedule, schedule: LoopSchedule, places: dict[Op, steps.Time]
) -> ScheduleRefused:
    first, second, distance, reason = error.broken
    while second not in places:  # it only follows a user, which is what the file names
        users = (op for op in schedule.ops if second in schedule.producers(op))
        follows = next((op for op in users if schedule.time(op) == schedule.time(second)), None)
        if follows is None:
            break
        second = follows

    def described(op: Op) -> str:
        place = " (stage {}, cluster {:g})".format(*places[op]) if op in places else ""
        return f"the `{steps.word_for(op)}` of line {op.span.line if op.span else '?'}{place}"

    when = ""
    if distance:
        iterations = "1 iteration" if abs(distance) == 1 else f"{abs(distance)} iterations"
        when = f" of {iterations} {'later' if distance > 0 else 'earlier'}"
    lines = [f"{origin}: {described(second)}{when} would run before {described(first)}, but {reason}"]
    for role, op in ("must come first:", first), ("must come after it:", second):
        lines.append(render(role, op.span and op.span._replace(caller=None)))
    return ScheduleRefused("\n".join(lines))


def _guess(name: Name, known: Collection[Name], wished: LoopRows) -> str:
    """Which op without a row a misspelt row is for. A row that is spelt right and fits no op is of another plan."""
    is_statement_known = any(other.statement == name.statement for other in known)

    def likeness(other: Name) -> float:
        if other.statement == name.statement:
            return difflib.SequenceMatcher(None, name.what.lower(), other.what).ratio()
        if other.what == name.what and not is_statement_known:
            return difflib.SequenceMatcher(None, name.statement, other.statement).ratio()
        return 0

    listed = {row.name for row in wished.rows}
    nearest = max((other for other in known if other not in listed), key=likeness, default=None)
    return f"Is it the {nearest}?" if nearest and likeness(nearest) >= _MIN_LIKENESS else ""
