"""Puts what a schedule file asks for in the place of the policy's choices. The checker still has the last word."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable
from dataclasses import fields, replace
from typing import Any

from treadle.abi.options import Options
from treadle.abi.summary import Name, Pinned, PinnedLoop, names_of
from treadle.analysis.aliasing import AliasAnalysis, Pairs
from treadle.compiler import plans
from treadle.compiler.recording import record_loads
from treadle.errors import CompilationError, render
from treadle.ir import Decision, Function, Op
from treadle.schedule import steps
from treadle.schedule.checker import IllegalSchedule, check
from treadle.schedule.kernel import KernelSchedule, Plan
from treadle.schedule.loop import LoopSchedule
from treadle.schedule.overlap import remove_turns
from treadle.schedule.scheduler import LoopPolicy, Scheduler

_PLAN_FIELDS = {field.name for field in fields(Plan)}
# Ops that follow from layouts and types, hints and checks. A later release may need others, so a file can do without
# their rows.
_INCIDENTAL = ("convert", "write shared", "read shared", "cast", "prefetch", "assert")
_TURN = ("take turn", "give turn")
_MIN_LIKENESS = 0.75  # of a misspelt word to the right one; "take turn" and "give turn" have less
_AFTER_A_NEW_PLAN = "After a change to the plan, delete the [[kernel.loop]] tables, and save the schedule again"


class ScheduleRefused(CompilationError):
    """A schedule file asks for something that would be wrong, or that the kernel has no ops for."""


def access_bytes(function: Function) -> tuple[int, ...]:
    accesses = (op for op in function.walk() if "access" in op.attrs)
    return tuple(op.attrs["access"].width * op.operands[2].dtype.bytes for op in accesses)


class Pinning:
    """With no schedule for this variant among the options, it changes nothing."""

    def __init__(self, function: Function, options: Options, cautious: bool) -> None:
        self.span, self.widths = function.span, access_bytes(function)
        fitting = (p for p in options.schedule if p.cautious == cautious and p.widths in (None, self.widths))
        self.pinned = next(fitting, Pinned("", ""))
        self.is_for_cautious = not (cautious or self.pinned.origin) and any(p.cautious for p in options.schedule)
        self.statements = dict(self.pinned.statements)
        self.plan: dict[str, Any] = dict(self.pinned.plan)
        self.options = replace(options, schedule_hint=self.plan.pop("hint", options.schedule_hint))
        if self.pinned.origin:
            function.decisions.append(Decision(self.span, "schedule", f"from {self.pinned.origin}"))
        elif options.schedule:
            reason = f"{options.schedule[0].origin} is for launches with other alignments, strides or overlaps"
            advice = "save or tune a schedule with arguments like these"
            function.decisions.append(Decision(self.span, "schedule", "the default", reason, advice))

    def refusal(self, message: str, where: Op | None = None) -> ScheduleRefused:
        return ScheduleRefused(f"{self.pinned.origin}: {message}", where.span if where else self.span)

    def candidates(self, function: Function, allowed: Plan) -> list[Plan]:
        """The plans to try, as the file changes them. Placed ops belong to a plan that no judgement has trimmed."""
        for name, value in self.plan.items():
            if name not in _PLAN_FIELDS:
                raise self.refusal(f"a plan has no `{name}`")
            if value is True and name != "frugal" and not getattr(allowed, name):
                raise self.refusal(f"the plan has `{name} = true`, which the target or the launch's options rule out")
        decided = self.pinned.loops or "roles" in self.plan
        best = allowed if decided else plans.preferred(function, allowed)
        return list(dict.fromkeys(replace(plan, **self.plan) for plan in plans.with_fallbacks(function, best)))

    def applied(self, attempts: Iterable[Plan]) -> list[Plan]:
        """A depth may still shrink to fit, unless ops have been placed for it."""
        fixed = {name: value for name, value in self.plan.items() if name != "depth" or self.pinned.loops}
        return list(dict.fromkeys(replace(attempt, **fixed) for attempt in attempts))

    def pairs_kept_apart(self, function: Function) -> Pairs:
        """If the file has only the variant for overlapping arguments, every launch with such must come to that one."""
        if not self.is_for_cautious:
            return set()
        ordering = AliasAnalysis(function.body, apart=True)
        return {pair for op in ordering.effects for pair in ordering.passing(op, ordering.effects)}

    def schedule(self, scheduler: Scheduler, policy: LoopPolicy) -> KernelSchedule:
        waiting = {loop.name: loop for loop in self.pinned.loops}
        met: list[tuple[str, Any]] = []

        def propose(loop: Op, plan: Plan, ordering: AliasAnalysis) -> LoopSchedule:
            pinned = None
            if self.pinned.loops and steps.has_lasting_names(loop):
                met.append((_role_of(loop, scheduler), loop.span))
                pinned = waiting.pop(names_of(met, self.statements)[-1], None)
            if pinned and not any(pin.name.what in _TURN for pin in pinned.pins):  # a loop can do without turns
                remove_turns(loop)
            proposed = policy(loop, plan, ordering)
            if pinned:
                proposed = self._placed(scheduler.function, pinned, proposed, ordering)
            record_loads(scheduler.function, proposed, plan, ordering)
            return proposed

        schedule = scheduler.run(propose)
        for name in waiting:
            roles = " and ".join(role.name for role in schedule.roles)
            raise self.refusal(f"there is no loop in the role {name}; this plan has {roles}. {_AFTER_A_NEW_PLAN}")
        return schedule

    def _placed(
        self, function: Function, pinned: PinnedLoop, proposed: LoopSchedule, ordering: AliasAnalysis
    ) -> LoopSchedule:
        loop, ops = proposed.loop, proposed.ops
        names = dict(zip(ops, names_of(((steps.word_for(op), op.span) for op in ops), self.statements), strict=True))
        by_name = {name: op for op, name in names.items()}
        statements = {(name.function, name.statement) for name in by_name}
        for name in (pin.name for pin in pinned.pins if pin.name not in by_name):
            if name.what not in _INCIDENTAL or (name.function, name.statement) not in statements:
                advice = _guess(name, by_name, pinned) or _AFTER_A_NEW_PLAN
                raise self.refusal(f"this loop has no {name}. {advice}", loop)
            function.decide(loop, "schedule", f"no {name}", "the kernel no longer needs it, so its row has no effect")
        places = {by_name[pin.name]: (pin.stage, pin.cluster) for pin in pinned.pins if pin.name in by_name}
        for op in (op for op in ops if op not in places and steps.needs_place(proposed, op)):
            if names[op].what not in _INCIDENTAL:
                raise self.refusal(f"the {names[op]} needs a stage and a cluster. {_AFTER_A_NEW_PLAN}", op)
        schedule = steps.with_places(loop, places)
        if steps.listed_places(schedule) == steps.listed_places(proposed):
            return proposed  # which may have the indices' arithmetic elsewhere
        try:
            check(schedule, ordering)
        except IllegalSchedule as error:
            raise self._illegal(error, schedule, places) from None
        return schedule

    def _illegal(self, error: IllegalSchedule, schedule: LoopSchedule, places: dict[Op, Any]) -> ScheduleRefused:
        first, second, distance, reason = error.broken
        while second not in places:  # it only follows a user, which is what the file names
            users = (op for op in schedule.ops if second in schedule.producers(op))
            second = next(op for op in users if schedule.places.get(op) == schedule.places.get(second))

        def described(op: Op) -> str:
            place = " (stage {}, cluster {:g})".format(*places[op]) if op in places else ""
            return f"the `{steps.word_for(op)}` of line {op.span.line if op.span else '?'}{place}"

        apart = f" of {abs(distance)} iteration{'s' * (abs(distance) > 1)} {'later' if distance > 0 else 'earlier'}"
        when = apart if distance else ""
        headline = f"{self.pinned.origin}: {described(second)}{when} would run before {described(first)}, but {reason}"
        lines = [headline]
        for role, op in ("must come first:", first), ("must come after it:", second):
            lines.append(render(role, op.span and op.span._replace(caller=None)))
        return ScheduleRefused("\n".join(lines))


def _role_of(loop: Op, scheduler: Scheduler) -> str:
    roles, top = scheduler.schedule.roles, scheduler.function.body.ops[0]
    blocks = top.blocks if top.opcode == "roles" else [scheduler.function.body]
    return next(role.name for role, block in zip(roles, blocks, strict=True) if loop in block.walk())


def _guess(name: Name, known: Collection[Name], pinned: PinnedLoop) -> str:
    """Which op without a row a misspelt row is for. A row that is spelt right and fits no op is of another plan."""
    is_statement_known = any(other.statement == name.statement for other in known)

    def likeness(other: Name) -> float:
        if other.statement == name.statement:
            return difflib.SequenceMatcher(None, name.what.lower(), other.what).ratio()
        if other.what == name.what and not is_statement_known:
            return difflib.SequenceMatcher(None, name.statement, other.statement).ratio()
        return 0

    listed = {pin.name for pin in pinned.pins}
    nearest = max((other for other in known if other not in listed), key=likeness, default=None)
    return f"Is it the {nearest}?" if nearest and likeness(nearest) >= _MIN_LIKENESS else ""
