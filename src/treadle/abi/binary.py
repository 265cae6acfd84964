"""What the compiler hands to whatever runs a kernel: the code, and how to launch it. It is plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.abi.contract import Contract, TensorMapRecipe
from treadle.abi.scale import SCALES, Scale
from treadle.abi.summary import ScheduleSummary
from treadle.ir import Decision


class TripCost(NamedTuple):
    """By a model, of one trip through each innermost loop that has dots. Blocks that share an SM each have a share."""

    cycles: int
    busiest: int  # for how many of those the busiest unit works: the least that any order could take


@dataclass
class Code:
    """What a target makes of a scheduled kernel."""

    assembly: str
    image: bytes = b""
    registers: int = 0
    spills: int = 0  # bytes
    warning: str = ""  # of the assembler, about something that costs speed
    tensor_maps: tuple[TensorMapRecipe, ...] = ()
    reach: tuple[tuple[int, int], ...] = ()  # as in a `Contract`
    decisions: list[Decision] = field(default_factory=list)
    listings: dict[str, str] = field(default_factory=dict)
    model_trip: Callable[[], TripCost | None] = lambda: None


@dataclass
class Binary:
    """One variant of a kernel, for one target.

    The entry takes, in order and each at its natural alignment: the function's parameters (an i1 as one byte);
    the tensor maps, by value (128 bytes, aligned to 64); and, if the contract says so, the grid as three i32.
    """

    name: str  # of the entry
    target: str
    parameters: tuple[str, ...]  # the IR's type names, such as "*f16" and "i32"
    assembly: str  # PTX or AMDGCN, with `.file` and `.loc` lines
    image: bytes  # the cubin or code object; empty where no assembler is installed, which still simulates
    threads: int  # in a block, over all roles
    shared_bytes: int  # dynamic
    registers: int = 0
    spills: int = 0
    contract: Contract = field(default_factory=Contract)
    decisions: list[Decision] = field(default_factory=list)
    listings: dict[str, str] = field(default_factory=dict)  # other texts for `.asm`, by name
    scales: tuple[Scale, ...] = SCALES  # of the launches that its plan suits. It is right in any.
    summary: ScheduleSummary | None = None  # None in a binary that this compiler did not make
