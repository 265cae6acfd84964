"""The schedule of a whole kernel, and the plan that asks for one."""

from __future__ import annotations

from dataclasses import dataclass, field

from treadle.ir import Span
from treadle.schedule.loop import LoopSchedule


@dataclass(frozen=True)
class Plan:
    """The mechanisms that a schedule may use. Each is applied wherever it is legal; none changes a result."""

    depth: int = 0  # the most slots of a ring; below 2 there are no rings
    roles: bool = False
    persistent: bool = False
    tma: bool = False
    overlap: bool = False  # of a dot with the arithmetic that follows the one before it
    turns: bool = False  # of the groups of warps at the matrix unit, where dots overlap
    prefetch: bool = False  # of loads into registers
    frugal: bool = False  # with scratch memory, at the price of barriers
    blocks: int = 0  # the most that should share a processor; 0 leaves that to the estimates


@dataclass(frozen=True)
class Role:
    """Warps that run the same code. Of `reserved` warps, the first `warps` work, and the rest only give registers."""

    name: str
    first_warp: int
    warps: int
    reserved: int


@dataclass(eq=False)
class Ring:
    """A queue of slots in shared memory. Loads that never need slots at the same time may share one."""

    name: str
    slot_bytes: int
    depth: int
    span: Span | None
    swizzled: bool = False
    read_by_threads: bool = False

    def __repr__(self) -> str:
        return f"{self.name}[{self.depth}]"


@dataclass
class KernelSchedule:
    plan: Plan
    roles: list[Role]  # the computing one first
    rings: list[Ring] = field(default_factory=list)
    loops: list[tuple[Role, LoopSchedule]] = field(default_factory=list)
    grid: str = "plain"  # or "persistent", or "heaviest first"
    turns: bool = False  # whether the groups of computing warps take turns at the matrix unit
    disjoint: set[tuple[int, int]] = field(default_factory=set)  # parameters that a launch must keep apart

    @property
    def warps(self) -> int:
        return sum(role.reserved for role in self.roles)
