"""Counts the barriers that a wave passes on its way to a loop.

Barriers meet by their count, and not by their place. So where some waves pass one more, as in

        v_cmp_lt_u32 vcc, 255, v0       ; waves 4 to 7
        s_and_saveexec_b64 s[2:3], vcc
        s_cbranch_execz .LBB0_1
        s_barrier
    .LBB0_1:

they run the loop one barrier behind the others. That is ping-pong: half the waves multiply while the others read.

The wave's first lane is followed from the entry, with the values that depend on the thread's number alone. A branch on
any other value takes the shortest way to the loop.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

from treadle.hardware.amd import LANES
from treadle.targets.amd.listing.blocks import BasicBlock, basic_blocks, parts_of, predecessors_of, registers_in

_OPERATIONS: dict[str, Callable[..., int]] = {
    "mov": int,
    "movk": int,
    "readfirstlane": int,
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "and_or": lambda a, b, c: a & b | c,
    "lshl": lambda a, b: a << (b % 32),
    "lshlrev": lambda b, a: a << (b % 32),
    "lshr": lambda a, b: a >> (b % 32),
    "lshrrev": lambda b, a: a >> (b % 32),
    "bitcmp0": lambda a, b: (~a >> (b % 32)) & 1,
    "bitcmp1": lambda a, b: (a >> (b % 32)) & 1,
    "cmp_eq": operator.eq,
    "cmp_ne": operator.ne,
    "cmp_lg": operator.ne,
    "cmp_lt": operator.lt,
    "cmp_le": operator.le,
    "cmp_gt": operator.gt,
    "cmp_ge": operator.ge,
}
_OPCODE = re.compile(r"[sv]_(\w+?)_[biu](?:32|64)(?:_e32|_e64)?")
_BRANCHES = {
    "s_cbranch_execz": ("exec", False),
    "s_cbranch_execnz": ("exec", True),
    "s_cbranch_vccz": ("vcc", False),
    "s_cbranch_vccnz": ("vcc", True),
    "s_cbranch_scc0": ("scc", False),
    "s_cbranch_scc1": ("scc", True),
}


def barriers_before(assembly: str, line: int, wave: int) -> int:
    """How many barriers this wave of the block passes before it enters the loop that starts at `line`."""
    blocks = basic_blocks(assembly)
    header = next(block for block in reversed(blocks) if block.line == line)
    distances = _distances_to(header, blocks)
    block = next(block for block in blocks if block in distances)
    lane = _Lane(wave)
    visited = set()
    count = 0
    while block is not header:
        visited.add(block)
        count += block.instructions.count("s_barrier")
        for instruction in block.instructions:
            lane.run(instruction)
        chosen = lane.successor(block)
        if chosen not in distances or chosen in visited:
            chosen = min((other for other in block.successors if other in distances), key=distances.__getitem__)
        block = chosen
    return count


def _distances_to(header: BasicBlock, blocks: list[BasicBlock]) -> dict[BasicBlock, int]:
    predecessors = predecessors_of(blocks)
    distances = {header: 0}
    waiting = [header]
    for block in waiting:
        for other in predecessors[block]:
            if other not in distances:
                distances[other] = distances[block] + 1
                waiting.append(other)
    return distances


def _registers(operand: str) -> list[str]:
    return registers_in(operand) or [operand]


class _Lane:
    """The registers of a wave's first lane, as far as they are known."""

    def __init__(self, wave: int) -> None:
        self.known = {"v0": wave * LANES, "exec": 1}

    def read(self, operand: str) -> int | None:
        if re.fullmatch(r"-?\d+|0x\w+", operand):
            return int(operand, 0)
        return self.known.get(_registers(operand)[0])

    def write(self, operand: str, value: int | None) -> None:
        for register in _registers(operand):
            self.known.pop(register, None)
        if value is not None:
            self.known[_registers(operand)[0]] = value

    def successor(self, block: BasicBlock) -> BasicBlock | None:
        """Where the branch at the end of `block` leads, if that is known."""
        register, taken_if = _BRANCHES.get(block.last_opcode, ("", False))
        if register not in self.known:
            return None
        return block.target if bool(self.known[register]) == taken_if else block.following

    def run(self, instruction: str) -> None:
        opcode, operands = parts_of(instruction)
        if not operands or re.match(r"s_(c?branch|waitcnt|nop|setprio)|ds_write|\w+_store", opcode):
            return
        if opcode.startswith(("s_cmp", "s_bitcmp")):
            self.write("scc", self._result(opcode.replace("cmpk", "cmp"), operands))
        elif opcode == "s_and_saveexec_b64":  # under an unknown mask, all waves are taken to go on
            active, mask = self.read("exec"), self.read(operands[1])
            self.write(operands[0], active)
            self.write("exec", 0 if mask == 0 else active)
        else:
            result = self._result(opcode, operands[1:])
            self.write(operands[0], result)
            self._set_flags(opcode, operands, result)

    def _set_flags(self, opcode: str, operands: list[str], result: int | None) -> None:
        if "_co_" in opcode:  # the carry
            self.write(operands[1], None)
        elif re.match("s_(and|or|xor|lsh)", opcode):
            self.write("scc", result)
        elif opcode.startswith("s_") and not opcode.startswith(("s_mov", "s_cselect", "s_mul", "s_load")):
            self.write("scc", None)

    def _result(self, opcode: str, sources: list[str]) -> int | None:
        values = [self.read(source) for source in sources]
        if opcode.startswith("s_cselect") and "scc" in self.known:
            return values[0] if self.known["scc"] else values[1]
        found = _OPCODE.fullmatch(opcode)
        if found is None or found[1] not in _OPERATIONS or None in values:
            return None
        result = int(_OPERATIONS[found[1]](*values))
        return result & 1 if opcode.endswith("_b64") else result  # a mask of lanes is held as the first lane's bit
