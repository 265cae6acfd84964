"""Writes the lines of an LLVM function, and keeps track of which vector each scalar of the thread IR is a part of."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Sequence
from functools import cache

from treadle.ir import Span, Value
from treadle.ir.types import bf16, f16, f32, f64
from treadle.lower.builder import bit_pattern
from treadle.targets.amd.codegen.instructions import CONSTANT_POINTER, type_of

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
_HOLE = re.compile(r"\{(=?)([^{}]+)\}")


@cache
def bits_of(type: str) -> int:
    if type == CONSTANT_POINTER:
        return 64
    if vector := re.fullmatch(r"<(\d+) x (\w+)>", type):
        return int(vector[1]) * bits_of(vector[2])
    return _FLOAT_BITS.get(type) or int(type[1:])


def vector_of(values: Sequence[Value]) -> str:
    element = type_of(values[0].dtype)
    return f"<{len(values)} x {element}>" if len(values) > 1 else element


def literal(value: Value) -> str:
    if value.dtype in (f32, f64):
        (as_double,) = struct.unpack("<Q", struct.pack("<d", value.constant))
        return f"0x{as_double:016X}"
    pattern = bit_pattern(value.constant, value.dtype)
    if value.dtype is f16:
        return f"0xH{pattern:04X}"
    if value.dtype is bf16:
        return f"0xR{pattern:04X}"
    return str(pattern)


def quoted(text: str) -> str:
    def spelled(byte: int) -> str:
        is_plain = 32 <= byte < 127 and byte not in b'"\\'
        return chr(byte) if is_plain else f"\\{byte:02X}"

    return '"' + "".join(map(spelled, os.fsencode(text))) + '"'


def _printable(path: str) -> str:
    """LLVM copies a path into its comments as it is. A line break or a byte that is no UTF-8 goes as an escape."""

    def spelled(character: str) -> str:
        if character.isprintable() and character != "\\":
            return character
        return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))

    return "".join(map(spelled, path))


def with_true_paths(assembly: str) -> str:
    """In a `.file` line, LLVM doubles the backslash of such an escape. With one, it stands for the path's own byte."""
    return re.sub(r"(?m)^\t\.file\t.*", lambda line: line[0].replace("\\\\", "\\"), assembly)


class Emitter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.wholes: dict[tuple[Value, ...], tuple[str, str]] = {}  # the type and the name of what they were parts of
        self.metadata: dict[str, str] = {}
        self.count = 0  # of fresh names
        self.label = "entry"  # of the current block
        self.location = ""  # what follows each instruction, to give its source position

    def node(self, text: str) -> str:
        return self.metadata.setdefault(text, f"!{len(self.metadata)}")

    def file(self, span: Span) -> str:
        return self.node(f'!DIFile(filename: {quoted(_printable(span.file))}, directory: "")')

    def fresh(self, stem: str = "%v") -> str:
        self.count += 1
        return f"{stem}{self.count}"

    def do(self, text: str) -> None:
        self.lines.append(f"  {text}{self.location}")

    def let(self, text: str) -> str:
        name = self.fresh()
        self.do(f"{name} = {text}")
        return name

    def start(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def name(self, value: Value) -> str:
        return self.names.get(value) or literal(value)

    def typed(self, value: Value) -> str:
        return f"{type_of(value.dtype)} {self.name(value)}"

    def converted(self, name: str, given: str, wanted: str) -> str:
        if given == wanted:
            return name
        cast = "ptrtoint" if given == CONSTANT_POINTER else "inttoptr" if wanted == CONSTANT_POINTER else "bitcast"
        return self.let(f"{cast} {given} {name} to {wanted}")

    def gather(self, values: Sequence[Value], type: str) -> str:
        """`values` side by side, as one of `type`."""
        if whole := self.wholes.get(tuple(values)):
            whole_type, name = whole
            return self.converted(name, whole_type, type)
        vector = vector_of(values)
        if len(values) == 1:
            return self.converted(self.name(values[0]), vector, type)
        name, element = "poison", type_of(values[0].dtype)
        for index, value in enumerate(values):
            name = self.let(f"insertelement {vector} {name}, {element} {self.name(value)}, i32 {index}")
        return self.converted(name, vector, type)

    def scatter(self, name: str, type: str, values: Sequence[Value]) -> None:
        """Define `values` as the parts of `name`."""
        vector = vector_of(values)
        parts = self.converted(name, type, vector)
        if len(values) == 1:
            self.names[values[0]] = parts
            return
        self.wholes[tuple(values)] = type, name
        for index, value in enumerate(values):
            self.names[value] = self.let(f"extractelement {vector} {parts}, i32 {index}")

    def filled(self, text: str, operands: Sequence[Value]) -> str:
        """`text` with its holes filled. Each takes as many operands as make up its type."""
        rest = list(operands)

        def fill(hole: re.Match[str]) -> str:
            bare, type = hole.groups()
            count = bits_of(type) // rest[0].dtype.bits
            name = self.gather(rest[:count], type)
            del rest[:count]
            return name if bare else f"{type} {name}"

        return _HOLE.sub(fill, text)
