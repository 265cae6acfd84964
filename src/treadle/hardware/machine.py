"""What the shared passes may know of a chip. Each vendor's module fills this in; nothing here names one."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.ir import DType, Space
from treadle.ir.matrix import MatrixInstruction, ScaledDots

_SCALED_IN_TENSOR_MEMORY = ((128, 128), (128, 256), (256, 128))  # whole blocks of scales, and room beside the sums


@dataclass(frozen=True)
class Machine:
    """An SM is what AMD calls a compute unit, and a warp what it calls a wave."""

    name: str
    lanes: int
    shared_per_block: int  # bytes
    shared_per_sm: int
    registers_per_sm: int  # of 32 bits, over all threads
    max_registers: int  # of one thread
    matrix_instructions: tuple[MatrixInstruction, ...]  # the best first
    # Larger ones, which leave more of the issue slots to the arithmetic between dots that feed each other.
    instructions_for_chains: tuple[MatrixInstruction, ...] = ()
    # (input, result) -> the elements of k that one scalar instruction takes. Other pairs are widened, and take 1.
    packed_dots: tuple[tuple[DType, DType, int], ...] = ()
    tensor_memory: int = 0  # bytes, of an SM
    max_threads: int = 1024
    threads_per_sm: int = 2048  # that are resident at once
    blocks_per_sm: int = 32
    schedulers: int = 4  # of an SM, each with its own warps
    banks: int = 32  # of shared memory, four bytes each
    warpgroup: int = 1  # the warps that run an asynchronous dot, or reallocate registers, together
    vector_atomics: bool = False  # whether one instruction can add 16 bytes of floats to global memory
    adds_fp8_coarsely: bool = True  # whether its matrix units may keep fewer bits of such sums than f32 has
    swaps_operands: bool = False  # whether its lowering takes a transposed instruction
    matrix_loads: bool = False  # whether a warp can move 8x8 matrices from shared memory
    matrix_stores: bool = False
    has_transposing_reads: bool = False  # whether 16 lanes can each read 8 bytes of shared memory, and get a column
    has_direct_loads: bool = False  # whether a warp can load a vector for each lane into a stretch of shared memory
    has_cache_hints: bool = False  # whether a thread can ask for memory to be cached, without waiting
    has_async_copies: bool = False  # into shared memory, with barriers to wait for them on
    has_tma: bool = False  # copies of whole boxes
    has_dependent_launch: bool = False  # whether a kernel can start early, and wait for the one before it
    max_roles: int = 1  # each takes a named barrier; more than one only where warps can reallocate registers
    takes_register_limit: bool = False  # whether its assembler can be held to a number of registers
    # Whether a dot's operands reach shared memory through registers, and the order of instructions is ours to choose.
    stages_operands: bool = False
    vector_registers: int = 0  # where operands are staged: the most of a thread's that any instruction can use
    has_accumulator_file: bool = False  # whether a thread may have more than those, which only dots can use

    @property
    def has_roles(self) -> bool:
        return self.max_roles > 1

    @property
    def has_asynchronous_dots(self) -> bool:
        return any(instruction.asynchronous for instruction in self.matrix_instructions)

    @property
    def max_warps(self) -> int:
        """Of a block."""
        return self.max_threads // self.lanes

    @property
    def shared_overhead(self) -> int:
        """The bytes that the system takes of an SM's for each block."""
        return self.shared_per_sm - self.shared_per_block

    def capacity(self, space: Space) -> int:
        """The bytes that one block can have of a memory on the chip."""
        return {Space.SHARED: self.shared_per_block, Space.TENSOR: self.tensor_memory}[space]

    def scaled_dots(self, warps: int) -> ScaledDots | None:
        """Those for which it surely has an instruction, in a kernel of so many warps."""
        scaled = [each for each in self.matrix_instructions if each.a_scales and warps >= each.group]
        types = tuple(dict.fromkeys(each.scale_type for each in scaled))
        return ScaledDots(types, _SCALED_IN_TENSOR_MEMORY if self.tensor_memory else ()) if scaled else None
