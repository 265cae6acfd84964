"""What the compiler hands to whatever runs a kernel: the code, and how to launch it. It is plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

from treadle.abi.summary import Outline
from treadle.ir import Decision

Formula = tuple[tuple[int, tuple[int, ...]], ...]
"""A sum of terms over a launch's arguments: each is a coefficient times the parameters at those positions."""


@dataclass(frozen=True)
class TensorMapRecipe:
    """How the launcher builds one tensor map. Axes run from the innermost; no stride is given for that one.

    A launch may use the binary only if the base is a multiple of 16, every stride a multiple of 16 in
    (0, 2**40), and every extent in (0, 2**31). Rows may overlap: an unbounded axis has a huge extent.
    """

    base: int  # the position of the pointer parameter
    element_bytes: int
    extents: tuple[Formula, ...]  # in elements
    strides: tuple[Formula, ...]  # in bytes
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128


@dataclass
class Binary:
    """One variant of a kernel, for one target.

    The entry takes, in order and each at its natural alignment: the function's parameters (an i1 as one byte);
    the tensor maps, by value (128 bytes, aligned to 64); and, if it is persistent, the grid as three i32.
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
    tensor_maps: tuple[TensorMapRecipe, ...] = ()
    # Pairs of pointer parameters whose bytes must not overlap, because a load was moved past a store.
    disjoint: tuple[tuple[int, int], ...] = ()
    # Pointer parameters that are addressed by short offsets, each with the most bytes that its storage may have.
    reach: tuple[tuple[int, int], ...] = ()
    # If not 0, the kernel is persistent: launch min(programs, multiprocessors * this) blocks along x.
    resident_blocks: int = 0
    decisions: list[Decision] = field(default_factory=list)
    listings: dict[str, str] = field(default_factory=dict)  # other texts for `.asm`, by name
    outline: Outline | None = None  # None in a binary that this compiler did not make
