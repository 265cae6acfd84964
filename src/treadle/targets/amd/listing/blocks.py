"""Reads AMDGCN assembly as basic blocks, with the edges between them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_ENDS = ("s_branch", "s_endpgm", "s_setpc_b64")  # control never falls through these
_REGISTERS = re.compile(r"\b([sva])(?:(\d+)\b|\[(\d+):(\d+)\])")
_FAR_TARGET = re.compile(r"\((\.LBB\w+)-\.Lpost_getpc")  # a branch too far for an offset adds this to the counter


@dataclass(eq=False)
class BasicBlock:
    label: str  # empty if it is only fallen into
    line: int  # of its start, counted from 1
    instructions: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # of those
    target: BasicBlock | None = None  # of the branch that ends it
    following: BasicBlock | None = None  # unless control never falls through

    @property
    def last_opcode(self) -> str:
        return self.instructions[-1].partition(" ")[0] if self.instructions else ""

    @property
    def successors(self) -> list[BasicBlock]:
        return [block for block in (self.target, self.following) if block is not None]


def parts_of(instruction: str) -> tuple[str, list[str]]:
    """The opcode and the operands, without the modifiers that follow those."""
    opcode, _, operands = instruction.partition(" ")
    return opcode, [operand.split()[0] for operand in operands.split(",") if operand.strip()]


def registers_in(text: str) -> list[str]:
    """The numbered registers that `text` names: "v[2:3], s0" has v2, v3 and s0."""
    names = []
    for file, single, first, last in _REGISTERS.findall(text):
        names += [f"{file}{number}" for number in range(int(single or first), int(single or last) + 1)]
    return names


def basic_blocks(assembly: str) -> list[BasicBlock]:
    """In the order of the text. Labels that no branch uses, such as those of debug information, start none."""
    blocks = [BasicBlock("", 0)]
    for number, line in enumerate(assembly.partition(".amdgpu_metadata")[0].split("\n"), 1):
        code = " ".join(line.partition(";")[0].split())
        if code.endswith(":"):
            if not code.startswith((".Ltmp", ".Lfunc", ".Lpost_getpc")):
                blocks.append(BasicBlock(code[:-1], number))
        elif re.match("[a-z]", code):
            blocks[-1].instructions.append(code)
            blocks[-1].lines.append(number)
            if code.startswith(("s_cbranch", *_ENDS)):
                blocks.append(BasicBlock("", number + 1))
    by_label = {block.label: block for block in blocks if block.label}
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        block.target = by_label.get(_target_label(block))
        block.following = None if block.last_opcode in _ENDS else following
    return blocks


def _target_label(block: BasicBlock) -> str:
    if "branch" in block.last_opcode:
        return block.instructions[-1].partition(" ")[2]
    far = _FAR_TARGET.search(" ".join(block.instructions)) if block.last_opcode == "s_setpc_b64" else None
    return far[1] if far else ""


def predecessors_of(blocks: list[BasicBlock]) -> dict[BasicBlock, list[BasicBlock]]:
    found: dict[BasicBlock, list[BasicBlock]] = {block: [] for block in blocks}
    for block in blocks:
        for successor in block.successors:
            found[successor].append(block)
    return found
