"""The one wait between instructions that LLVM 22 leaves out: that between different MFMAs which share an accumulator.

The matrix core hands an accumulator straight on only to an MFMA of the same kind. In

    v_mfma_f32_16x16x32_f16 v[0:3], v[4:7], v[8:11], v[0:3]
    v_mfma_f32_16x16x16_f16 v[0:3], v[12:13], v[14:15], v[0:3]

the second would read old sums: it has to come as late as if its registers only overlapped the first one's
(llvm/llvm-project, pull request 218363). Which registers are shared, and how far apart the two end up, is known only
in the final assembly. So that is searched, and a kernel that has such a pair is compiled again with waits.
"""

from __future__ import annotations

from treadle.ir import Function, Op, Value
from treadle.passes.queries import blocks_in
from treadle.targets.amd.blocks import BasicBlock, basic_blocks, parts_of
from treadle.targets.amd.timing import Timing

_CYCLES_PER_WAIT_STATE = 4
_BEYOND_PASSES = 2  # wait states; the most that any of the chips needs after an MFMA's passes


def _wait_states(mfma: str, timing: Timing) -> int:
    return timing.mfma_cycles(mfma) // _CYCLES_PER_WAIT_STATE + _BEYOND_PASSES


def reads_sums_too_soon(assembly: str, timing: Timing) -> bool:
    """Whether, on any path, an MFMA takes the accumulator of another kind of MFMA before that is written."""
    blocks = basic_blocks(assembly)
    mfmas = [
        (block, position, text.partition(" ")[0])
        for block in blocks
        for position, text in enumerate(block.instructions)
        if text.startswith("v_mfma")
    ]
    if len({opcode for _, _, opcode in mfmas}) < 2:
        return False
    return any(_is_read_within(block, position, _wait_states(opcode, timing)) for block, position, opcode in mfmas)


def _is_read_within(start: BasicBlock, position: int, wait_states: int) -> bool:
    writer, (sums, *_) = parts_of(start.instructions[position])
    paths = [(start, position + 1, wait_states)]
    while paths:
        block, first, left = paths.pop()
        for text in block.instructions[first : first + left]:
            opcode, operands = parts_of(text)
            if left > 0 and opcode.startswith("v_mfma") and opcode != writer and operands[3] == sums:
                return True
            left -= int(operands[0], 0) + 1 if opcode == "s_nop" else 1
        if left > 0:
            paths += [(successor, 0, left) for successor in block.successors]
    return False


def wait_before_chains(threads: Function, timing: Timing) -> None:
    """Delay each MFMA whose accumulator may come from another kind, for as long as the slowest kind needs."""
    wait_states = max(_wait_states(op.attrs["mfma"], timing) for op in threads.walk() if "mfma" in op.attrs)
    for block in list(blocks_in(threads.body)):
        ops = []
        for op in block.ops:
            sums = op.operands[len(op.operands) - len(op.results) :]
            if "mfma" in op.attrs and not all(_is_ready_for(op, value) for value in sums):
                wait = Op("native_effect", sums, [value.type for value in sums], {"wait": wait_states}, span=op.span)
                op.operands[-len(sums) :] = wait.results
                ops.append(wait)
            ops.append(op)
        block.ops = ops


def _is_ready_for(mfma: Op, value: Value) -> bool:
    return value.constant is not None or (value.op is not None and value.op.attrs.get("mfma") == mfma.attrs["mfma"])
