"""What the shared passes may know of a chip. Each target fills this in; nothing here names a vendor."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from treadle.ir import DType

Bit = tuple[str, int]
"""One bit of an index of a matrix product: ("m", 3) is the 8 in a row number. The axes are b(atch), m, n and k."""


class Fragment(NamedTuple):
    """Which bit of an operand's index each bit of the register number and of the lane number stands for."""

    registers: tuple[Bit, ...]
    lanes: tuple[Bit, ...]

    @staticmethod
    def parse(text: str) -> Fragment:
        """From "k0 m3 k3 / k1 k2 m0 m1 m2": the registers, then the lanes, lowest bits first."""
        return Fragment(*(tuple((word[0], int(word[1:])) for word in part.split()) for part in text.split("/")))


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
    rounds_inputs: bool = False  # tf32
    swapped: bool = False  # it is run as `c.T += b.T @ a.T`, and its fragments are already named for that

    def transposed(self) -> MatrixInstruction:
        other = {"m": "n", "n": "m"}
        a, b, c = (
            Fragment(*(tuple((other.get(axis, axis), bit) for axis, bit in part) for part in fragment))
            for fragment in (self.b, self.a, self.c)
        )
        return replace(self, m=self.n, n=self.m, a=a, b=b, c=c, swapped=not self.swapped)


@dataclass(frozen=True)
class Machine:
    name: str
    lanes: int
    shared_per_block: int  # bytes
    shared_per_sm: int
    registers_per_sm: int  # of 32 bits, over all threads
    max_registers: int  # of one thread
    matrix_instructions: tuple[MatrixInstruction, ...]  # the best first
    # (input, result) -> the elements of k that one scalar instruction takes. Other pairs are widened, and take 1.
    packed_dots: tuple[tuple[DType, DType, int], ...] = ()
    max_threads: int = 1024
    threads_per_sm: int = 2048  # that are resident at once
    blocks_per_sm: int = 32
    vector_atomics: bool = False  # whether one instruction can add 16 bytes of floats to global memory
    swaps_operands: bool = False  # whether its lowering takes a transposed instruction
    matrix_loads: bool = False  # whether a warp can move 8x8 matrices from shared memory
    matrix_stores: bool = False
    cache_hints: bool = False  # whether a thread can ask for memory to be cached, without waiting
    rings: bool = False  # asynchronous copies into shared memory, and barriers to wait for them on
    has_tma: bool = False  # copies of whole boxes
    roles: bool = False  # whether warps can hand registers to each other, which makes a producer worth having
    warpgroup: int = 1  # the warps that such a hand-over applies to together
