"""What the planner works on, and what it needs of the compiler."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

from treadle.abi.binary import Code
from treadle.abi.options import Options
from treadle.abi.plan import GridPlan, Plan, Registers
from treadle.abi.scale import USUAL_SCALE, Scale
from treadle.abi.wishes import Wishes
from treadle.errors import CompilationError
from treadle.ir import Decision, Function, Op, OpId, Span
from treadle.schedule.facts import IllegalPlan, KernelFacts
from treadle.schedule.scheduling import Scheduling

NO_WISHES = Wishes("", "")


class ScheduleRefused(CompilationError):
    """A schedule file asks for something that would be wrong, or that the kernel has no ops for."""


class Build(Protocol):
    """A plan that has been built."""

    @property
    def plan(self) -> Plan[OpId]: ...

    @property
    def code(self) -> Code: ...

    @property
    def shared_bytes(self) -> int: ...

    def with_registers(self, registers: Registers) -> Build | None:
        """The same, assembled again; None if the assembler refuses."""


class Compiler(Protocol):
    @property
    def facts(self) -> KernelFacts: ...

    def with_share(self, share: GridPlan) -> Compiler:
        """For blocks that have this share of the grid."""

    def restructured(self, plan: Plan[OpId]) -> Scheduling:
        """A copy of the kernel with the plan's transfers, grid and roles, whose loops are not yet pipelined."""

    def build(self, plan: Plan[OpId]) -> Build: ...


@dataclass(frozen=True)
class Problem:
    facts: KernelFacts
    options: Options
    compiler: Compiler
    wishes: Wishes = NO_WISHES
    scale: Scale = USUAL_SCALE

    def with_share(self, share: GridPlan) -> Problem:
        try:
            compiler = self.compiler.with_share(share)
        except IllegalPlan as error:
            raise self.refusal(error.message) from None
        return replace(self, facts=compiler.facts, compiler=compiler)

    def refusal(self, message: str, where: Span | None = None) -> ScheduleRefused:
        return ScheduleRefused(f"{self.wishes.origin}: {message}", where or self.facts.function.span)


class Notes(list[Decision]):
    """The reasons for a plan, which `treadle explain` shows."""

    def add(self, about: Op | Function, topic: str, choice: str, reason: str = "", advice: str = "") -> None:
        self.append(Decision(about.span, topic, choice, reason, advice))
