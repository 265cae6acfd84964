"""One statement on its way to a closure: its operands as readers and writers, and the table of decoders."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from treadle.simulator.amdgcn import registers as reg
from treadle.simulator.amdgcn.registers import VGPRS, WORD, Registers, spread
from treadle.simulator.amdgcn.syntax import PARTIAL, UNIFORM, Module, Statement
from treadle.simulator.code import Array, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.warp import Run

Reader = Callable[[Registers], Array]
ScalarReader = Callable[[Registers], int]
Decoder = Callable[["Decoding"], Run]

DECODERS: dict[str, Decoder] = {}  # by opcode, without the suffix that names the encoding
FAMILIES: list[tuple[re.Pattern[str], Callable[..., Run]]] = []

_FILES = {"s": 0, "v": VGPRS, "a": reg.AGPRS}
_NAMED = {"m0": range(reg.M0, reg.M0 + 1), "src_scc": range(reg.SCC, reg.SCC + 1)} | {
    name + suffix: range(first + start, first + stop)
    for name, first in (("vcc", reg.VCC), ("exec", reg.EXEC), ("flat_scratch", reg.FLAT_SCRATCH))
    for suffix, start, stop in (("", 0, 2), ("_lo", 0, 1), ("_hi", 1, 2))
}
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])")
_FLOAT = re.compile(r"-?\d+\.\d+")
_RELATIVE = re.compile(r'"?(.+?)"?@rel32@(lo|hi)\+(\d+)')
_FAR = re.compile(r"\(([\w.]+)-\.Lpost_getpc\d+\)(&4294967295|>>32)")


def decodes(opcodes: str) -> Callable[[Decoder], Decoder]:
    def register(decoder: Decoder) -> Decoder:
        DECODERS.update(dict.fromkeys(opcodes.split(), decoder))
        return decoder

    return register


def family(pattern: str) -> Callable[[Callable[..., Run]], Callable[..., Run]]:
    """Registers a decoder for the opcodes that match. It gets the pattern's groups after the `Decoding`."""

    def register(decoder: Callable[..., Run]) -> Callable[..., Run]:
        FAMILIES.append((re.compile(pattern), decoder))
        return decoder

    return register


@lru_cache(maxsize=4096)
def span_of(text: str) -> range | None:
    """The registers that an operand names, if it names any."""
    if found := _REGISTER.fullmatch(text):
        file, single, first, last = found.groups()
        return range(_FILES[file] + int(single or first), _FILES[file] + int(single or last) + 1)
    return _NAMED.get(text)


class Decoding:
    """Notes which registers are read and written. A decoder takes the modifiers that it knows, and none may be left."""

    def __init__(self, statement: Statement, module: Module, addresses: Mapping[str, int], guesses: bool) -> None:
        self.opcode = re.sub(r"_(e32|e64|dpp|sdwa)$", "", statement.opcode)
        self.encoding = statement.opcode[len(self.opcode) + 1 :]
        self.operands, self.modifiers = statement.operands, dict(statement.modifiers)
        self.text, self.chip, self.addresses = statement.text, module.chip, addresses
        self.partial = statement.discriminator == PARTIAL
        self.uniform = statement.discriminator == UNIFORM.start
        self.guesses = guesses  # a load that only gives a loop of compare-and-swap its first value to try
        self.stores_globally = False
        self.reads: set[int] = set()
        self.writes: set[int] = set()

    def decode(self) -> Run:
        if decoder := DECODERS.get(self.opcode):
            return decoder(self)
        for pattern, member in FAMILIES:
            if found := pattern.fullmatch(self.opcode):
                return member(self, *found.groups())
        raise Unknown("the simulator has no such opcode")

    def expect(self, *counts: int) -> tuple[str, ...]:
        if len(self.operands) not in counts:
            raise Unknown(f"it has {len(self.operands)} operands")
        return self.operands

    def flag(self, *names: str) -> bool:
        """Takes all of these, and says whether there was any."""
        taken = [self.modifiers.pop(name, None) for name in names]
        return any(value is not None for value in taken)

    def number(self, name: str, default: int = 0) -> int:
        return int(self.modifiers.pop(name, str(default)), 0)

    def numbers(self, name: str, default: int = 0) -> list[int]:
        """A list such as `op_sel:[0,1]`, filled up to four."""
        return [*map(int, re.findall(r"\d+", self.modifiers.pop(name, ""))), *[default] * 4][:4]

    def span(self, text: str, dwords: int | None = None, vector: bool | None = None) -> range:
        span = span_of(text)
        if span is None or dwords not in (None, len(span)) or vector not in (None, span.start >= VGPRS):
            raise Unknown(f"`{text}` is not the kind of register that it takes")
        return span

    def source(self, text: str, dwords: int | None = None, vector: bool | None = None) -> range:
        span = self.span(text, dwords, vector)
        self.reads.update(span)
        return span

    def target(self, text: str, dwords: int | None = None, vector: bool | None = None) -> range:
        span = self.span(text, dwords, vector)
        self.writes.update(span)
        return span

    def address(self, symbol: str) -> int:
        if symbol not in self.addresses:
            raise Unknown(f"nothing defines `{symbol}`")
        return self.addresses[symbol]

    def constant(self, text: str, dtype: np.dtype[Any]) -> int:
        """The bits of a constant, as an operand of this type sees them."""
        text = text[4:-1] if text.startswith("lit(") else text
        if _FLOAT.fullmatch(text):
            size = dtype.itemsize if dtype.kind == "f" else max(dtype.itemsize, 4)
            return int(np.array(float(text), f"f{size}").view(f"u{size}"))
        # `s_getpc_b64` gives 0 here, so an address relative to it is the address itself.
        if found := _RELATIVE.fullmatch(text):
            address = self.address(found[1]) + int(found[3]) - (4 if found[2] == "lo" else 12)
            return address & WORD if found[2] == "lo" else address >> 32
        if found := _FAR.fullmatch(text):
            return 0 if found[2] == ">>32" else self.address(found[1])
        try:
            value = int(text, 0)
        except ValueError:
            raise Unknown(f"the simulator does not know the operand `{text}`") from None
        is_high_half = dtype == np.float64 and text.startswith("0x") and value <= WORD
        if is_high_half:
            return value << 32
        return value % 2**64 if dtype.itemsize == 8 else value % 2**32

    def scalar(self, text: str, dwords: int = 1) -> ScalarReader:
        if span_of(text) is None:
            value = self.constant(text, np.dtype(f"u{4 * dwords}"))
            return lambda registers: value
        first = self.source(text, dwords, vector=False).start
        return (lambda registers: registers[first]) if dwords == 1 else lambda registers: reg.pair(registers, first)

    def scalar_target(self, text: str, dwords: int = 1) -> Callable[[Registers, int], None]:
        first = self.target(text, dwords, vector=False).start

        def write(registers: Registers, value: int) -> None:
            registers[first] = value & WORD
            if dwords == 2:
                registers[first + 1] = value >> 32 & WORD

        return write

    def vector(self, text: str, dtype: Any = np.uint32) -> Reader:
        """Any operand's bits in every lane: uint64 for a type of that width, else uint32."""
        dtype, span = np.dtype(dtype), span_of(text)
        dwords = 2 if dtype.itemsize == 8 else 1
        if span is None:
            bits = spread(self.constant(text, dtype), dwords)
            return lambda registers: bits
        if span.start < VGPRS:
            read = self.scalar(text, dwords)
            return lambda registers: spread(read(registers), dwords)
        first = self.source(text, dwords).start
        if dwords == 1:
            return lambda registers: registers[first]
        return lambda registers: registers[first + 1].astype(np.uint64) << 32 | registers[first]

    def vector_target(self, text: str, dwords: int = 1) -> Callable[[Registers, Array, Mask], None]:
        first = self.target(text, dwords, vector=True).start

        def write(registers: Registers, bits: Array, mask: Mask, at: int = first) -> None:
            registers[at] = bits if mask is None else np.where(mask, bits, registers[at])

        def write_pair(registers: Registers, bits: Array, mask: Mask) -> None:
            write(registers, bits.astype(np.uint32), mask)
            write(registers, (bits >> 32).astype(np.uint32), mask, first + 1)

        return write if dwords == 1 else write_pair
