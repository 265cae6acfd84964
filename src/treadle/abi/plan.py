"""A plan: exactly how one kernel is scheduled. No plan changes a bit of the result.

The planner makes plans, and everything after it only builds one, or refuses it as illegal. For a Hopper matmul:

    roles       compute, 8 warps; produce, 1 warp of 4 reserved
    rings       two of 4 slots, both filled by `produce`
    ring_loads  `a` into the first by TMA, `b` into the second by TMA
    tma_stores  `c`, with 2 staging buffers for each warp
    grid        persistent
    loops       for each role's copy of the loop, the stage and cluster of each op
    registers   168 at the launch, then 232 and 40

A plan names ops by their ids. In a schedule file's lock it names them by their source, so the key is a type variable.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from treadle.ir.records import Role

Key = TypeVar("Key")
OtherKey = TypeVar("OtherKey")

COMPUTE, PRODUCE, ISSUE = "compute", "produce", "issue"  # the first role, and the usual second and third


class RingPlan(NamedTuple):
    slots: int
    producer: str = COMPUTE  # the role that fills it
    consumer: str = COMPUTE


class RingLoad(NamedTuple, Generic[Key]):
    """A load that is copied straight into a ring in shared memory."""

    op: Key
    ring: int  # its position among the plan's rings
    by_tma: bool = False  # or else by threads' asynchronous copies


class TmaStore(NamedTuple, Generic[Key]):
    op: Key
    buffers: int = 1  # how many pieces each warp may have on their way


class IssuedLoop(NamedTuple, Generic[Key]):
    """A loop whose dots another role starts. Their sums reach the computing warps through rings in tensor memory."""

    loop: Key
    role: str = ISSUE
    slots: int = 1  # of each such ring


class GridPlan(NamedTuple):
    """How programs are dealt to blocks. A block has one, unless it is persistent or has several `along` an axis."""

    persistent: bool = False  # whether there are only as many blocks as fit at once, each with many programs in turn
    reversed_axes: tuple[int, ...] = ()  # along which the last program starts first
    along: int = 0
    packed: int = 1  # programs of a block that run side by side, each on its share of the threads
    in_turn: int = 1  # or one after the other
    dependent: bool = False  # whether blocks may start while the launch before ends. They wait for it themselves.

    @property
    def programs_per_block(self) -> tuple[int, int, int]:
        """Along each axis, in a grid that is not persistent."""
        x, y, z = (self.packed * self.in_turn if axis == self.along else 1 for axis in range(3))
        return x, y, z

    @property
    def share(self) -> GridPlan:
        """Only which programs a block has."""
        return GridPlan(along=self.along, packed=self.packed, in_turn=self.in_turn)

    @property
    def is_a_parameter(self) -> bool:
        return self.persistent or self.packed > 1 or self.in_turn > 1

    def __str__(self) -> str:
        if self.persistent:
            return "persistent"
        if self.packed > 1:
            return f"{self.packed} programs side by side"
        if self.in_turn > 1:
            return f"{self.in_turn} programs in turn"
        return "heaviest first" if self.reversed_axes else "plain"


class Places(NamedTuple):
    """A loop's schedule, serialised: for each op in source order, its stage and the rank of its cluster."""

    stages: int
    clusters: int
    places: tuple[tuple[int, int] | None, ...]


class LoopPlan(NamedTuple, Generic[Key]):
    """The ops that are added to one role's copy of a loop, and when each op runs."""

    loop: Key
    role: str = COMPUTE
    turn: tuple[Key, ...] = ()  # for ping-pong, the first and the last dot that warpgroups take turns at
    cache_hints: tuple[Key, ...] = ()  # the loads that are announced to the cache
    recipe: str = ""  # on CDNA, the order of instructions
    read_ahead: str = ""  # "half" or "all": how much of k is read from shared memory an iteration early
    is_tight: bool = False  # whether registers are too few for reads to start before the last ones are used
    speculative: tuple[Key, ...] = ()  # the staged loads whose writes and reads need no predicate
    batch: int = 1  # if more than 1, each stage runs for so many trips before the next one does
    places: Places | None = None  # None only in a lock, which leaves them to the file's rows

    def renamed(self, name: Callable[[Key], OtherKey]) -> LoopPlan[OtherKey]:
        turn, hints, speculative = (tuple(map(name, ops)) for ops in (self.turn, self.cache_hints, self.speculative))
        return LoopPlan(
            name(self.loop),
            self.role,
            turn,
            hints,
            self.recipe,
            self.read_ahead,
            self.is_tight,
            speculative,
            self.batch,
        )


class Registers(NamedTuple):
    """What the assembler is told."""

    limit: int = 0  # of each thread, at the launch; 0 for none
    by_role: tuple[int, ...] = ()  # after the roles have reallocated them, if they do
    one_block: bool = False  # whether it may take all that one block can have
    accumulator_file: bool = False  # on CDNA, whether MFMAs may use the second half of the register file


class Plan(NamedTuple, Generic[Key]):
    roles: tuple[Role, ...]  # the computing one first
    rings: tuple[RingPlan, ...] = ()
    ring_loads: tuple[RingLoad[Key], ...] = ()
    staged_loads: tuple[Key, ...] = ()  # those that go through registers into shared memory, for a dot
    direct_loads: tuple[Key, ...] = ()  # those of them that skip the registers
    direct_slots: int = 2  # that each of those has there
    hoisted_loads: tuple[Key, ...] = ()  # those outside loops that start as early as they can, in this order
    tma_stores: tuple[TmaStore[Key], ...] = ()
    issued_loops: tuple[IssuedLoop[Key], ...] = ()
    grid: GridPlan = GridPlan()
    loops: tuple[LoopPlan[Key], ...] = ()
    cache_hint_warps: int = 0  # cache hints run in launches of at most so many warps for each SM
    minimal_scratch: bool = False  # less scratch memory, at the price of barriers
    rereads_operands: bool = False  # whether dots read from shared memory, in every trip, what no trip changes
    registers: Registers = Registers()
    blocks_per_sm: int = 1  # that its memory and registers were shared out for; a persistent grid has so many

    @property
    def warps(self) -> int:
        return sum(role.reserved for role in self.roles)

    def role(self, name: str) -> Role:
        return next(role for role in self.roles if role.name == name)

    def renamed(self, name: Callable[[Key], OtherKey]) -> Plan[OtherKey]:
        """With other keys for its ops. Its loops lose their places, which count the ops of one compilation."""
        return Plan(
            roles=self.roles,
            rings=self.rings,
            ring_loads=tuple(RingLoad(name(load.op), load.ring, load.by_tma) for load in self.ring_loads),
            staged_loads=tuple(map(name, self.staged_loads)),
            direct_loads=tuple(map(name, self.direct_loads)),
            direct_slots=self.direct_slots,
            hoisted_loads=tuple(map(name, self.hoisted_loads)),
            tma_stores=tuple(TmaStore(name(store.op), store.buffers) for store in self.tma_stores),
            issued_loops=tuple(IssuedLoop(name(each.loop), each.role, each.slots) for each in self.issued_loops),
            grid=self.grid,
            loops=tuple(loop.renamed(name) for loop in self.loops),
            cache_hint_warps=self.cache_hint_warps,
            minimal_scratch=self.minimal_scratch,
            rereads_operands=self.rereads_operands,
            registers=self.registers,
            blocks_per_sm=self.blocks_per_sm,
        )
