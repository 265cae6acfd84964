"""Reads the assembly text that LLVM prints for AMDGPU: statements, labels, data, and what it says of each kernel."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.ir import Span
from treadle.simulator.amdgcn.registers import LANES
from treadle.simulator.decoding import STRING, unquoted
from treadle.simulator.faults import SimulationError, Site

_CODE = re.compile(rf'(?:[^;"/]|/(?!/)|{STRING})*')  # up to a comment
_LABEL = re.compile(rf"({STRING}|[\w.$]+):$")
_TOKEN = re.compile(r"(,\s*)?((?:[^\s,(\[]|\([^)]*\)|\[[^\]]*\])+)")
PARTIAL = 1  # the discriminator of an aligned access of which only a part is wanted
UNIFORM = range(
    1 << 19, 1 << 20
)  # those of uniform values: twice the bits of the threads that agree, and 1 for a float
_LAST_STEP = re.compile(r"v_(cndmask_b32|add_f32|fmac?_f32)\w* v\d+, .*v\d")  # the forms in which a reduction can end
_DATA_BYTES = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}


class Statement(NamedTuple):
    opcode: str
    operands: tuple[str, ...]
    modifiers: dict[str, str]  # `offset:8`; a flag such as `glc` has an empty value
    text: str
    line: int
    span: Span | None
    discriminator: int  # of its `.loc`: `PARTIAL`, one of `UNIFORM`, or what tells two stores of the source apart


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str  # those that the runtime fills in start with "hidden_"


@dataclass
class Module:
    chip: str = ""
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # positions among the statements
    data: bytearray = field(default_factory=bytearray)  # of all constant and variable sections
    variables: dict[str, int] = field(default_factory=dict)  # offsets in `data`
    descriptors: dict[str, dict[str, str]] = field(default_factory=dict)  # each kernel's `.amdhsa_` directives
    metadata: str = ""

    def facts(self, kernel: str) -> tuple[dict[str, str], list[Argument]]:
        """What the metadata note tells a loader about `kernel`, and about its arguments."""
        for entry in re.split(r"^  - ", self.metadata, flags=re.MULTILINE)[1:]:
            facts = dict(re.findall(r"^ {4}\.(\w+): +(.+)", f"    {entry}", re.MULTILINE))
            if facts.get("symbol", "").strip("'\"") == f"{kernel}.kd":
                items = re.findall(r"^ {6}- (\..*(?:\n {8}.*)*)", entry, re.MULTILINE)
                rows = [dict(re.findall(r"\.(\w+): +(.+)", item)) for item in items]
                return facts, [Argument(int(row["offset"]), int(row["size"]), row["value_kind"]) for row in rows]
        raise SimulationError("undefined", f"the assembly's metadata has no kernel `{kernel}`")


def parse(text: str) -> Module:
    text, _, metadata = text.removeprefix("\ufeff").replace("\r\n", "\n").partition("\t.amdgpu_metadata\n")
    metadata, _, rest = metadata.partition(".end_amdgpu_metadata")
    parser = _Parser(Module(metadata=metadata))
    for number, line in enumerate((text + "\n" * (metadata.count("\n") + 1) + rest).split("\n"), 1):
        code = _CODE.match(line)
        try:
            if code and (stripped := code[0].strip()):
                parser.take(stripped, number)
        except (ValueError, IndexError) as error:
            site = Site("this", None, line.strip(), number)
            raise SimulationError("unknown instruction", f"the assembly cannot be read: {error}", [site]) from None
    return parser.module


def _strings(text: str) -> list[bytes]:
    return [unquoted(found) for found in re.findall(STRING, text)]


class _Parser:
    def __init__(self, module: Module) -> None:
        self.module, self.section = module, ".text"
        self.files: dict[str, str] = {}
        self.span: Span | None = None
        self.discriminator = 0
        self.descriptor: dict[str, str] = {}
        self.after_barrier = False  # there is one since the last branch, or the last label that a branch may go to

    def take(self, code: str, line: int) -> None:
        module, (head, rest) = self.module, [*code.split(None, 1), ""][:2]
        if label := _LABEL.match(code):
            if not code.startswith(".Ltmp"):
                self.after_barrier = False
            if self.section.startswith(".text"):
                module.labels[label[1].strip('"')] = len(module.statements)
            else:
                module.variables[label[1].strip('"')] = len(module.data)
        elif head.startswith("."):
            self._directive(head, rest)
        else:
            tokens = _TOKEN.findall(rest)
            operands = tuple(token for position, (comma, token) in enumerate(tokens) if comma or not position)
            modifiers = dict(token.partition(":")[::2] for _, token in tokens[len(operands) :])
            text = f"{head} {rest}".strip()
            module.statements.append(Statement(head, operands, modifiers, text, line, self.span, self.discriminator))
            self.after_barrier = head == "s_barrier" or (self.after_barrier and "branch" not in head)
            if self.discriminator in UNIFORM and _LAST_STEP.match(text):
                self._claim_uniform(module.statements[-1])

    def _claim_uniform(self, last_step: Statement) -> None:
        """Add a statement that checks the result of a reduction.

        LLVM may have moved that into a branch that some waves skip. No wave skips what follows a barrier, so only
        there are waves compared with each other.
        """
        copies, is_float = divmod(self.discriminator - UNIFORM.start, 2)
        copies = copies if self.after_barrier else copies % LANES
        operands = "reduction", str(copies), "f32" if is_float else "i32", last_step.operands[0]
        self.module.statements.append(last_step._replace(opcode="remark", operands=operands, modifiers={}))

    def _directive(self, name: str, rest: str) -> None:
        if name in (".text", ".data", ".bss", ".section"):
            self.section = rest.strip('"') or name
        elif name == ".amdgcn_target":
            self.module.chip = rest.strip('"').partition(":")[0].rpartition("-")[2]
        elif name == ".amdhsa_kernel":
            self.descriptor = self.module.descriptors[rest.strip('"')] = {}
        elif name.startswith(".amdhsa_"):
            self.descriptor[name.removeprefix(".amdhsa_")] = rest
        elif name == ".file" and rest[0].isdigit():
            self.files[rest.split()[0]] = os.fsdecode(os.path.join(*_strings(rest)[:2]))
        elif name == ".loc":
            file, line, column = rest.split()[:3]
            # What LLVM moves out of a loop loses its line and its mark, which may have been `PARTIAL`.
            self.discriminator = int(rest.partition("discriminator ")[2] or 0) if int(line) else PARTIAL
            known = file in self.files and int(line)
            self.span = Span(self.files[file], int(line), int(column), int(column)) if known else None
        elif self.section.startswith((".rodata", ".data", ".bss")):
            self.module.data += self._data(name, rest)

    def _data(self, name: str, rest: str) -> bytes:
        if size := _DATA_BYTES.get(name):
            return (int(rest, 0) % (1 << 8 * size)).to_bytes(size, "little")
        if name == ".ascii":
            return _strings(rest)[0]
        if name == ".asciz":
            return _strings(rest)[0] + b"\0"
        if name == ".zero":
            count, _, fill = rest.partition(",")
            return bytes([int(fill or 0)]) * int(count)
        return bytes(-len(self.module.data) % (1 << int(rest.split(",")[0]))) if name == ".p2align" else b""
