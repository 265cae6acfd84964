"""Matrix instructions, and how one dot is made of them.

An instruction is described by which bit of m, n or k each bit of the register and lane number stands for. NVIDIA's
m16n8k16 holds its result as `n0 m3 / n1 n2 m0 m1 m2`: a lane has two neighbours in a row, and two more eight rows
below. A `DotPlan` gives the remaining bits of a larger tile to warps, or covers them by repeating the instruction.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from treadle.ir.layouts import Columns, Layout, apply, axis_bits, log2
from treadle.ir.types import DType, Shape, e4m3, u8

Bit = tuple[str, int]
"""One bit of an index of a matrix product: ("m", 3) is the 8 in a row number. The axes are b(atch), m, n and k."""

OPERANDS = ("a", "b", "c", "a_scales", "b_scales")  # of a dot, in order
_AXES = dict(zip(OPERANDS, ("bmk", "bkn", "bmn", "bmk", "bnk"), strict=True))


def scale_group(operand: DType, scale: DType = u8) -> int:
    """The elements along k that share a scale: 32 numbers an exponent, and 16 an e4m3. An integer holds two."""
    numbers = 16 if scale is e4m3 else 32
    return numbers // 2 if operand.is_integer else numbers


def narrow_operand(a: DType, b: DType) -> str:
    """Of a dot with scales: the one that is e2m1 beside fp8, if any."""
    return "" if a.is_float == b.is_float else "b" if a.is_float else "a"


class ScaledDots(NamedTuple):
    """Which dots a chip's instructions take with their scales."""

    scale_types: tuple[DType, ...] = (u8,)
    shapes: tuple[Shape, ...] = ()  # of the result, unless any will do
    mixes_widths: bool = False  # whether they multiply e2m1 by fp8


def transposed_bits(bits: tuple[Bit, ...]) -> tuple[Bit, ...]:
    other = {"m": "n", "n": "m"}
    return tuple((other.get(axis, axis), bit) for axis, bit in bits)


class Fragment(NamedTuple):
    """Which bit of an operand's index each bit of the register number and of the lane number stands for."""

    registers: tuple[Bit, ...]
    lanes: tuple[Bit, ...]

    @staticmethod
    def parse(text: str) -> Fragment:
        """From "k0 m3 k3 / k1 k2 m0 m1 m2": the registers, then the lanes, lowest bits first. "-" is for copies."""
        registers, lanes = (tuple((word[0], int(word[1:] or 0)) for word in part.split()) for part in text.split("/"))
        return Fragment(registers, lanes)

    def in_lanes(self, axis: str) -> list[int]:
        """The bits of `axis` that tell the lanes apart."""
        return [position for name, position in self.lanes if name == axis]

    def transposed(self) -> Fragment:
        return Fragment(transposed_bits(self.registers), transposed_bits(self.lanes))


@dataclass(frozen=True)
class MatrixInstruction:
    """`c += a @ b`, for one warp. With `group`, that many warps run it together, stacked along m."""

    name: str
    inputs: tuple[DType, ...]  # a and b may each be any of these
    result: DType
    m: int
    n: int
    k: int
    a: Fragment
    b: Fragment
    c: Fragment
    group: int = 1
    # It reads b (and a, if that is there) from shared memory, over any multiple of n, and needs a wait.
    asynchronous: bool = False
    in_tensor_memory: bool = False  # its sums and scales are there, and a if that is not in shared memory
    rounds_inputs: bool = False  # tf32
    swapped: bool = False  # it is run as `c.T += b.T @ a.T`, and its fragments are already named for that
    # If it takes scales. A fragment's bits of k pick the group that each is for.
    a_scales: Fragment | None = None
    b_scales: Fragment | None = None
    scale_type: DType = u8
    narrow: str = ""  # the operand, a or b, that is e2m1 beside the other's fp8

    @property
    def scale_group(self) -> int:
        return scale_group(self.inputs[0], self.scale_type)

    def transposed(self) -> MatrixInstruction:
        a, b, c = self.b.transposed(), self.a.transposed(), self.c.transposed()
        return replace(self, m=self.n, n=self.m, a=a, b=b, c=c, swapped=not self.swapped)

    @property
    def left(self) -> int:
        """The position of the operand that the chip takes first. If asynchronous, only that may be in registers."""
        return int(self.swapped)


@dataclass(frozen=True)
class DotPlan:
    instruction: MatrixInstruction
    extents: tuple[int, ...]  # of b, m, n and k
    warps: tuple[Bit, ...]
    k_order: tuple[int, ...]  # the tile's k bit for each of the instruction's: any order gives the same products
    scalar: bool = False  # no matrix instruction: each thread multiplies its own rows and columns
    by_slabs: bool = False  # the instructions go through k a `slab` at a time
    # As `k_order`, for an operand in registers. Empty if the rows or columns are in their own order.
    m_order: tuple[int, ...] = ()
    n_order: tuple[int, ...] = ()
    transposes_left: bool = False  # that operand goes through registers, since its elements are not adjacent along k

    def extent(self, axis: str) -> int:
        return self.extents["bmnk".index(axis)]

    def column(self, operand: str, bit: Bit) -> int:
        """The index bit of one of the OPERANDS for `bit`; 0 if it has no such axis, or the tile is too small."""
        axis, position = bit
        axes = _AXES[operand]
        if axis not in axes or 1 << position >= self.extent(axis):
            return 0
        bits = axis_bits(tuple(map(self.extent, axes)))[axes.index(axis)]
        order = {"m": self.m_order, "n": self.n_order, "k": self.k_order}.get(axis)
        column = bits[order[position] if order else position]
        return column // self.instruction.scale_group if operand.endswith("scales") else column

    def columns(self, operand: str, bits: tuple[Bit, ...]) -> Columns:
        return tuple(self.column(operand, bit) for bit in bits)

    def is_padding(self, bits: tuple[Bit, ...], step: int, live: Mapping[str, int]) -> bool:
        """Whether the instruction that `step` picks by these bits lies wholly beyond what is `live` along some axis."""
        for axis, length in live.items():
            own = [self.column("b", bit) if bit[0] == axis else 0 for bit in bits]
            if apply(own, step) >= length * (self.extent("n") if axis == "k" else 1):  # k counts the rows of b
                return True
        return False

    def layout(self, operand: str) -> Layout:
        fragment: Fragment = getattr(self.instruction, operand)
        if self.instruction.in_tensor_memory and operand.endswith("scales"):
            return self._whole_in_each_warp(operand, fragment)
        repeats = tuple(bit for axis in "knmb" for bit in self.repeats[axis])
        registers = tuple(filter(None, self.columns(operand, fragment.registers + repeats)))
        return Layout(registers, self.columns(operand, fragment.lanes), self.columns(operand, self.warps))

    def _whole_in_each_warp(self, operand: str, fragment: Fragment) -> Layout:
        everything = tuple((axis, bit) for axis in "knm" for bit in range(log2(self.extent(axis))))
        lanes = self.columns(operand, fragment.lanes)
        registers = tuple(column for column in self.columns(operand, everything) if column and column not in lanes)
        return Layout(registers, lanes, (0,) * len(self.warps))

    @cached_property
    def repeats(self) -> dict[str, tuple[Bit, ...]]:
        """Along each axis, the bits that a warp covers by repeating the instruction."""
        taken = set(self.warps)
        for fragment in self.instruction.a, self.instruction.b, self.instruction.c:
            taken.update(fragment.registers, fragment.lanes)
        everything = {axis: [(axis, bit) for bit in range(log2(self.extent(axis)))] for axis in "bmnk"}
        return {axis: tuple(bit for bit in bits if bit not in taken) for axis, bits in everything.items()}

    @property
    def slab(self) -> int:
        """The stretch of k that one read of each operand from shared memory covers, over all lanes."""
        return 2 << max(self.k_order[position] for position in self.instruction.a.in_lanes("k"))

    @property
    def steps(self) -> tuple[Bit, ...]:
        """All repeats, fastest first. Neighbours have different accumulators, so they do not wait for each other."""
        if not self.by_slabs:
            return tuple(bit for axis in "nmbk" for bit in self.repeats[axis])
        # Within a slab, go fragment by fragment of the larger operand, whose registers so come free early.
        smaller, larger = sorted((self.repeats["m"], self.repeats["n"]), key=len)
        across, inner = (*smaller, *larger), max(len(smaller), 1)
        within = [bit for bit in self.repeats["k"] if 1 << self.k_order[bit[1]] < self.slab]
        beyond = [bit for bit in self.repeats["k"] if bit not in within]
        return (*across[:inner], *within, *across[inner:], *self.repeats["b"], *beyond)

    @property
    def last_step(self) -> tuple[Bit, ...]:
        """The slowest repeat, if the two halves that it makes need different reads from shared memory."""
        bits = self.steps[-1:] if self.by_slabs else ()
        return tuple(bit for bit in bits if bit[0] != "k" or 1 << self.k_order[bit[1]] >= self.slab)
