"""Finds the ops that a schedule file's lock names."""

from __future__ import annotations

from treadle.abi.plan import Plan
from treadle.abi.wishes import Name, names_of
from treadle.ir import OpId
from treadle.planner.problem import Problem
from treadle.schedule.facts import IllegalPlan
from treadle.schedule.steps import source_word


def plan_of_lock(problem: Problem) -> Plan[OpId]:
    ops, lock = problem.facts.ops, problem.wishes.lock
    assert lock is not None
    names = names_of(((source_word(op), op.span) for op in ops.values()), dict(problem.wishes.statements))
    ids = dict(zip(names, ops, strict=True))

    def id_of(name: Name) -> OpId:
        if name not in ids:
            raise IllegalPlan(f"the lock names a {name}, which the kernel does not have")
        return ids[name]

    return lock.plan.renamed(id_of)
