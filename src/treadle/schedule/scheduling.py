"""The state of applying one plan to one kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from treadle.abi.contract import Guard
from treadle.abi.plan import Plan
from treadle.ir import Function, Level, OpId, Value
from treadle.ir.records import Role
from treadle.schedule.facts import KernelFacts
from treadle.schedule.loop import LoopSchedule


@dataclass
class Scheduling:
    """The passes change `function`, a copy of the kernel. What is legal they ask of `facts`, about the original."""

    facts: KernelFacts
    plan: Plan[OpId]
    function: Function = field(init=False)
    guards: set[Guard] = field(default_factory=set)  # that the schedule relies on
    loops: list[tuple[Role, LoopSchedule]] = field(default_factory=list)  # as they were before they were expanded
    _copies: dict[Value, Value] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.function = self.facts.function.clone(self._copies)
        self.function.level = Level.SCHEDULED

    def copies_of(self, values: Iterable[Value]) -> list[Value]:
        return [self._copies[value] for value in values]
