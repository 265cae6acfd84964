"""What the compiler's driver needs of a target."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from treadle.abi.binary import TensorMapRecipe
from treadle.abi.options import Options
from treadle.analysis.aliasing import AliasAnalysis
from treadle.hardware.machine import Machine
from treadle.ir import Function, Op
from treadle.memory.buffers import Buffers
from treadle.schedule import policy
from treadle.schedule.kernel import KernelSchedule, Plan
from treadle.schedule.loop import LoopSchedule


@dataclass(frozen=True)
class Budget:
    """Registers for each thread: at the launch, and then in each role if the roles hand them over."""

    at_launch: int
    by_role: tuple[int, ...] = ()


@dataclass
class Code:
    assembly: str
    image: bytes = b""
    registers: int = 0
    spills: int = 0  # bytes
    complaint: str = ""  # of the assembler, about something that costs speed
    tensor_maps: tuple[TensorMapRecipe, ...] = ()
    reach: tuple[tuple[int, int], ...] = ()
    listings: dict[str, str] = field(default_factory=dict)


class Target(ABC):
    schedule_hints: tuple[str, ...] = ()  # the values of `schedule_hint` that it tells apart
    reserved_names: tuple[str, ...] = ()  # patterns of the names that an entry cannot have

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def configured(self, options: Options, cautious: bool) -> Target:
        """The target for one compilation, whose machine may depend on the options."""
        return self

    def refine_dots(self, function: Function) -> None:  # noqa: B027
        """Adjust the dots' plans, before layouts follow from them."""

    def before_scheduling(self, function: Function, plan: Plan) -> None:  # noqa: B027
        """Add the ops that the target's policy will place."""

    def entry_name(self, name: str) -> str:
        """A kernel's name, as the assembler takes it."""
        name = re.sub(r"^_$|[^A-Za-z0-9_]", lambda found: f"u{ord(found[0]):x}", name)
        if not name or name[0].isdigit():  # the `repr` of `jit` can give any text
            return f"kernel_{name}"
        if re.fullmatch("|".join(self.reserved_names), name):
            return f"{name}_kernel"
        return name

    def propose(self, loop: Op, plan: Plan, ordering: AliasAnalysis, options: Options) -> LoopSchedule:
        return policy.propose(loop, plan, ordering)

    def within_registers(self, code: Code, limit: int) -> Code | None:
        """`code` assembled again with a limit on each thread's registers, if the assembler takes one."""
        return None

    @abstractmethod
    def generate(
        self, function: Function, schedule: KernelSchedule, buffers: Buffers, options: Options, budget: Budget
    ) -> Code:
        """Lower, print and assemble a kernel that is scheduled and has its memory."""
