"""The waits between instructions that the hardware needs, and that LLVM 22 does not insert.

**Different MFMAs that share an accumulator.** The matrix core hands it straight on only to an MFMA of the same kind. In

    v_mfma_f32_16x16x32_f16 v[0:3], v[4:7], v[8:11], v[0:3]
    v_mfma_f32_16x16x16_f16 v[0:3], v[12:13], v[14:15], v[0:3]

the second would read old sums: it has to come as late as if its registers only overlapped the first one's
(llvm/llvm-project, pull request 218363). Which registers are shared, and how far apart the two end up, is known only
in the final assembly. So that is searched, and a kernel that has such a pair is compiled again with waits.

**Inline assembly.** LLVM does not see the author's instructions, nor the author those around them. Such a kernel is
assembled from its text, so the waits go straight into that. A DPP move needs 2 wait states after its operand is
written, and each instruction between the two counts as one:

    ;;#ASMSTART
    v_add_f32 v0, v1, v2
    ;;#ASMEND
    s_add_u32 s4, s4, 1                     one wait state
    s_nop 0                                 added: the other
    v_mov_b32_dpp v3, v0 row_shr:1

Both searches are `_too_soon`, which follows every path from the writer until the wait states have passed.

Safe because all other wait states are LLVM's, as they are in Triton. It looks back only 19 of them (pull request
222040), and no MFMA in `hardware/amd.py` needs more.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial

from treadle.analysis.queries import blocks_in
from treadle.ir import Function, Op, Value
from treadle.targets.amd.listing.blocks import BasicBlock, basic_blocks, parts_of, registers_in
from treadle.targets.amd.timing import Timing, parse_mfma

_CYCLES_PER_WAIT_STATE = 4
# In wait states.
_BEYOND_PASSES = 2  # the most that any of the chips needs between MFMAs, after the first one's passes
_AFTER_ANY_MFMA = 20  # until other instructions may touch its sums
_AFTER_VECTOR_ALU = 2  # until an instruction that works across lanes may read its result
_LONGEST_NOP = 8
_ACROSS_LANES = re.compile(r"v_mfma|v_read\w*lane|v_permlane|.*(_dpp|quad_perm|row_|wave_)")

_Conflict = Callable[[str, int], bool]  # of an instruction and its line


def nop_operands(wait_states: int) -> list[int]:
    """Of the `s_nop`s that take so long."""
    return [min(left, _LONGEST_NOP) - 1 for left in range(wait_states, 0, -_LONGEST_NOP)]


def _between_mfmas(first: str, timing: Timing) -> int:
    return timing.mfma_cycles(first) // _CYCLES_PER_WAIT_STATE + _BEYOND_PASSES


def _too_soon(
    start: BasicBlock, position: int, wait_states: int, conflicts: _Conflict, replaces: Callable[[str], bool]
) -> Iterator[tuple[int, int]]:
    """On each path from this instruction, the first that conflicts too soon: its line, and the wait states it lacks.

    A path ends at an instruction that `replaces` the result, since what follows reads that one's.
    """
    paths = [(start, position + 1, wait_states)]
    while paths:
        block, index, left = paths.pop()
        if index == len(block.instructions):
            paths += [(successor, 0, left) for successor in block.successors]
            continue
        text, line = block.instructions[index], block.lines[index]
        if conflicts(text, line):
            yield line, left
            continue
        left -= _wait_states_of(text)
        if left > 0 and not replaces(text):
            paths.append((block, index + 1, left))


def _wait_states_of(instruction: str) -> int:
    nop = re.fullmatch(r"s_nop (\d+)", instruction)
    return int(nop[1]) + 1 if nop else 1


def _instructions(assembly: str) -> Iterator[tuple[BasicBlock, int, str]]:
    for block in basic_blocks(assembly):
        for position, text in enumerate(block.instructions):
            yield block, position, text


def reads_sums_too_soon(assembly: str, timing: Timing) -> bool:
    """Whether, on any path, an MFMA takes the accumulator of another kind of MFMA before that is written."""
    assembly = re.sub(r"(?s);;#ASMSTART.*?;;#ASMEND", "", assembly)
    if len(set(map(_kind_of, re.findall(r"v_mfma.*", assembly)))) < 2:
        return False
    for block, position, text in _instructions(assembly):
        if text.startswith("v_mfma"):
            wait_states = _between_mfmas(text, timing)
            if any(_too_soon(block, position, wait_states, _takes_sums_of(text), partial(_has_same_sums, text))):
                return True
    return False


def _kind_of(mfma: str) -> object:
    """One mnemonic stands for MFMAs of two speeds, if its formats have two widths."""
    return parts_of(mfma)[0], parse_mfma(mfma)


def _takes_sums_of(mfma: str) -> _Conflict:
    _, (sums, *_) = parts_of(mfma)

    def conflicts(text: str, _: int) -> bool:
        opcode, operands = parts_of(text)
        return opcode.startswith("v_mfma") and _kind_of(text) != _kind_of(mfma) and operands[3] == sums

    return conflicts


def _has_same_sums(mfma: str, other: str) -> bool:
    return other.startswith("v_mfma") and parts_of(other)[1][0] == parts_of(mfma)[1][0]


def wait_before_chains(threads: Function, timing: Timing) -> None:
    """Delay each MFMA whose accumulator may come from another kind, for as long as the slowest kind needs."""
    wait_states = max(_between_mfmas(op.attrs["mfma"], timing) for op in threads.walk() if "mfma" in op.attrs)
    for block in list(blocks_in(threads.body)):
        ops = []
        for op in block.ops:
            sums = op.operands[_place_of_sums(op)] if "mfma" in op.attrs else []
            if not all(_is_ready_for(op, value) for value in sums):
                wait = Op("native_effect", sums, [value.type for value in sums], {"wait": wait_states}, span=op.span)
                op.operands[_place_of_sums(op)] = wait.results
                ops.append(wait)
            ops.append(op)
        block.ops = ops


def _place_of_sums(mfma: Op) -> slice:
    """They are its last operands, but for two scales."""
    end = len(mfma.operands) - (2 if ".scale." in mfma.attrs["mfma"] else 0)
    return slice(end - len(mfma.results), end)


def _is_ready_for(mfma: Op, value: Value) -> bool:
    return value.constant is not None or (value.op is not None and value.op.attrs.get("mfma") == mfma.attrs["mfma"])


def with_waits_around_statements(assembly: str) -> str:
    """`assembly` with the `s_nop`s that inline assembly and its neighbours need between them."""
    lines = assembly.split("\n")
    inline = _inline_lines(lines)
    waits: dict[int, int] = {}  # by the line that must wait
    for block, position, text in _instructions(assembly):
        if text.startswith("v_") and " " in text:
            wait_states = _AFTER_ANY_MFMA if text.startswith("v_mfma") else _AFTER_VECTOR_ALU
            conflicts = _needs_result_of(text, block.lines[position], inline)
            for number, missing in _too_soon(block, position, wait_states, conflicts, lambda _: False):
                waits[number] = max(waits.get(number, 0), missing)
    for number, missing in waits.items():
        nops = "".join(f"\ts_nop {operand}\n" for operand in nop_operands(missing))
        lines[number - 1] = nops + lines[number - 1]
    return "\n".join(lines)


def _inline_lines(lines: list[str]) -> set[int]:
    """The numbers, from 1, of those that are inline assembly."""
    numbers, inside = set(), False
    for number, line in enumerate(lines, 1):
        if line.strip() == ";;#ASMSTART":
            inside = True
        elif line.strip() == ";;#ASMEND":
            inside = False
        elif inside:
            numbers.add(number)
    return numbers


def _needs_result_of(writer: str, writer_line: int, inline: set[int]) -> _Conflict:
    """Among instructions of the other author. An MFMA is busy with the sums that it reads, too."""
    _, operands = parts_of(writer)
    is_mfma = writer.startswith("v_mfma")
    busy = set(registers_in(operands[0]))
    if is_mfma:
        busy.update(registers_in(operands[-1]))

    def conflicts(text: str, line: int) -> bool:
        same_author = (line in inline) == (writer_line in inline)
        if same_author or not (is_mfma or _ACROSS_LANES.match(text)):
            return False
        return not busy.isdisjoint(registers_in(text))

    return conflicts
