"""What the decoders of all instruction families share: modifiers, operands, and lane-by-lane execution.

A decoder takes from a `Decoding` the modifiers that it understands. One that is left over makes the instruction
unknown, so nothing is ever ignored by accident.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from treadle.simulator.code import Array, Lanewise, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.ptx.symbols import SPECIAL_REGISTERS, Symbols, storage
from treadle.simulator.ptx.syntax import Function, Group, Name, Operand, Statement, is_type, literal_bits, width
from treadle.simulator.uniformity import agreed_value
from treadle.simulator.warp import Run, Warp


class Decoding:
    def __init__(self, statement: Statement, function: Function, symbols: Symbols) -> None:
        self.statement, self.function, self.symbols = statement, function, symbols
        self.operands = statement.operands
        self.opcode, *self.modifiers = statement.opcode.split(".")
        self.reads: set[int] = set()
        self.writes: set[int] = set()
        self.stores_globally = False

    def take(self, *names: str) -> str | None:
        """Remove the first modifier that is among `names`, and give it."""
        for at, modifier in enumerate(self.modifiers):
            if modifier in names:
                return self.modifiers.pop(at)
        return None

    def flag(self, name: str) -> bool:
        return self.take(name) is not None

    def need(self, *names: str) -> str:
        if (found := self.take(*names)) is None:
            raise Unknown(f"it needs one of .{', .'.join(names)}")
        return found

    def ignore(self, *prefixes: str) -> None:
        """Remove the modifiers that start so: hints that change no result."""
        self.modifiers = [modifier for modifier in self.modifiers if not modifier.startswith(prefixes)]

    def type(self) -> str:
        if (found := self.take(*filter(is_type, self.modifiers))) is None:
            raise Unknown("a type is missing")
        return found

    def require_architecture(self, least: int) -> None:
        if self.symbols.module.architecture < least:
            raise Unknown(f"it needs sm_{least}, and the module is for sm_{self.symbols.module.architecture}")

    def expect(self, *counts: int) -> tuple[Operand, ...]:
        if len(self.operands) not in counts:
            raise Unknown(f"it has {len(self.operands)} operands, not {' or '.join(map(str, counts))}")
        return self.operands

    def source(self, operand: Operand, type: str) -> int:
        """The register that holds `operand`, which may be wider than `type`. Constants have registers too."""
        name = plain(operand)
        if (slot := self.symbols.operands.get((self.statement.scope, name.name, type))) is not None and not name.offset:
            self.reads.add(slot)
            return slot
        if name.name in SPECIAL_REGISTERS:
            return self.symbols.special(name.name)
        if not name.name:
            return self.symbols.constant(literal_bits(name, type), type)
        if (place := self.place(name)) is not None:
            return self.symbols.constant((place[1] + int(name.offset)) % 256 ** width(type), type)
        if name.offset:
            raise Unknown(f"{name.name} is a register, and takes no offset here")
        slot = self._register(name.name, type)
        self.reads.add(slot)
        return slot

    def target(self, operand: Operand, type: str) -> int:
        name = plain(operand).name
        if name == "_":
            return self.symbols.register(("sink", storage(type)), type)
        slot = self._register(name, type)
        self.writes.add(slot)
        return slot

    def held_as(self, slot: int) -> np.dtype[Any]:
        return self.symbols.registers[slot].dtype

    def value(self, operand: Operand, type: str) -> Callable[[Warp], Array]:
        """Reads `operand` as the bits of a `type`."""
        slot, wanted = self.source(operand, type), storage(type)
        if plain(operand).negated:
            return lambda warp: ~warp.registers[slot]
        if self.held_as(slot) != wanted:
            return lambda warp: warp.registers[slot].astype(wanted)
        return lambda warp: warp.registers[slot]

    def uniform(self, operand: Operand, type: str) -> Callable[[Warp, Mask], int]:
        """Reads an operand on which all active lanes must agree."""
        read, what = self.value(operand, type), f"the operand {plain(operand).name}"
        return lambda warp, mask: agreed_value(warp, warp.active(mask), what, read(warp))

    def result(self, operand: Operand, type: str) -> Callable[[Warp, Array, Mask], None]:
        """Writes the bits of a `type`, extended if the register is wider."""
        slot = self.target(operand, type)
        held = self.held_as(slot)
        if held == storage(type):
            return lambda warp, bits, mask: warp.write(slot, bits, mask)
        return lambda warp, bits, mask: warp.write(slot, bits.view(integers(type)).astype(held), mask)

    def immediate(self, operand: Operand) -> int:
        if plain(operand).name:
            raise Unknown(f"{plain(operand).name} must be a number")
        return int(plain(operand).offset)

    def place(self, name: Name) -> tuple[str, int] | None:
        """The state space and address, if this names a variable in memory."""
        variable = self.statement.scope.find(name.name)
        return self.symbols.places.get(variable) if variable else None

    def lanewise(self, function: Lanewise, result: str, *types: str) -> Run:
        """The instruction that puts `function` of the other operands, which have `types`, into the first."""
        first, *rest = self.expect(len(types) + 1)
        d, slots = self.target(first, result), [self.source(*pair) for pair in zip(rest, types, strict=True)]
        exact = all(self.held_as(slot) == storage(t) for slot, t in zip([d, *slots], [result, *types], strict=True))
        if exact and len(slots) <= 3 and not any(plain(operand).negated for operand in rest):
            return _direct(function, d, slots)
        write, readers = self.result(first, result), [self.value(*pair) for pair in zip(rest, types, strict=True)]
        return lambda warp, mask: write(warp, function(*[read(warp) for read in readers]), mask)

    def _register(self, name: str, type: str) -> int:
        variable = self.statement.scope.find(name)
        if variable is None or variable.space != "reg":
            raise Unknown(f"{name or 'a number'} is not a declared register")
        if width(variable.type) < width(type) or (variable.type == "pred") != (type == "pred"):
            raise Unknown(f"{name} is a .{variable.type}, and cannot hold a .{type}")
        slot = self.symbols.register((variable, name), variable.type)
        self.symbols.operands[self.statement.scope, name, type] = slot
        return slot


def _direct(function: Lanewise, d: int, slots: Sequence[int]) -> Run:
    """Most instructions run through here, so each count of operands has a closure with no loop and no further call."""
    a, b, c = (*slots, 0, 0)[:3]

    def unary(warp: Warp, mask: Mask) -> None:
        r = warp.registers
        r[d] = function(r[a]) if mask is None else np.where(mask, function(r[a]), r[d])

    def binary(warp: Warp, mask: Mask) -> None:
        r = warp.registers
        r[d] = function(r[a], r[b]) if mask is None else np.where(mask, function(r[a], r[b]), r[d])

    def ternary(warp: Warp, mask: Mask) -> None:
        r = warp.registers
        r[d] = function(r[a], r[b], r[c]) if mask is None else np.where(mask, function(r[a], r[b], r[c]), r[d])

    return (unary, binary, ternary)[len(slots) - 1]


def plain(operand: Operand) -> Name:
    """Inline assembly often puts braces round a single operand."""
    if isinstance(operand, Name):
        return operand
    if operand.bracket in "{(" and len(operand.items) == 1:
        return plain(operand.items[0])
    raise Unknown("a list stands where one operand belongs")


def listed(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Group) else (operand,)


@cache
def integers(type: str) -> np.dtype[Any]:
    """The NumPy type that reads these bits with the right sign."""
    return np.dtype(f"i{width(type)}") if type[0] == "s" else storage(type)


def is_float(type: str) -> bool:
    return "f" in type or type[0] == "e"


Decoder = Callable[[Decoding], Run]
DECODERS: dict[tuple[str, bool | None], Decoder] = {}


def decodes(opcodes: str, floats: bool | None = None) -> Callable[[Decoder], Decoder]:
    """Register a decoder. Where integers and floats share an opcode, `floats` says which of them it is for."""

    def register(decoder: Decoder) -> Decoder:
        DECODERS.update({(opcode, floats): decoder for opcode in opcodes.split()})
        return decoder

    return register
