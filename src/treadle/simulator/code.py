"""What a decoder hands to the core: instructions as closures over a warp's registers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treadle.abi.contract import TensorMap
from treadle.ir import Span
from treadle.simulator.faults import Site
from treadle.support.regions import Region

Array = NDArray[Any]
Mask = Array | None
"""The lanes that take part, as booleans. None, the fast case, stands for all of them."""

Lanewise = Callable[..., Any]
"""From arrays with one element for each lane to the same."""


@dataclass(slots=True, eq=False)
class Instruction:
    run: Callable[[Any, Mask], bool | None]  # a `warp.Run`
    text: str
    assembly_line: int
    span: Span | None = None
    reads: frozenset[int] = frozenset()  # registers, for the check against operations in flight
    writes: frozenset[int] = frozenset()
    guard: int | None = None  # a register of booleans: only the lanes where it differs from `negated` execute
    negated: bool = False
    store: Hashable = None  # of a store to global memory: equal for the instructions of one store of the source
    may_have_users_line: bool = False  # a load into which the assembler has merged what widens its result
    index: int = 0  # set by `Kernel`

    def site(self, role: str) -> Site:
        return Site(role, self.span, self.text, self.assembly_line)


class Machine(NamedTuple):
    lanes: int
    banks: int = 32  # of shared memory, four bytes wide
    sector_bytes: int = 32
    lockstep: bool = False  # each instruction of a warp is done, for all lanes, before its next


@dataclass
class Kernel:
    """A decoded entry. It holds nothing of a launch, so it is decoded once."""

    name: str
    machine: Machine
    instructions: list[Instruction]
    entry: int
    # Every warp starts from a copy of this list. A register is an array with one element per lane, and is
    # replaced, never changed in place, so that constants and moves can share arrays.
    registers: list[Any]
    start: Callable[[Any], None]  # fills in what differs between warps, such as thread and block indices
    pack: Callable[[Sequence[int | TensorMap]], bytes]  # lays out a launch's arguments
    shared_start: int = 0  # the lowest valid address
    dynamic_shared_start: int = 0  # the launch's shared memory follows the kernel's own
    local_bytes: int = 0  # private memory of each thread
    variables: list[tuple[Region, Array]] = field(default_factory=list)  # the module's own global memory
    # What the driver does after a launch. It is told whether that ended without a fault.
    finish: Callable[[Any, bool], None] = lambda launch, has_ended: None

    def __post_init__(self) -> None:
        for index, instruction in enumerate(self.instructions):
            instruction.index = index
