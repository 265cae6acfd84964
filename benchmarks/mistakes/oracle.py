"""What a launch really does, by brute force, and with none of the checks' code.

Memory is simulated, with each storage 2**44 bytes from the next, so an address shows which tensor it has left. For each
access of the source and each element, the first and the last program to touch it are kept. Nothing orders programs.
"""

from collections import defaultdict
from typing import NamedTuple
from unittest import mock

import numpy as np

from treadle.interpreter import interpret
from treadle.interpreter.machine import HANDLERS
from treadle.runtime.launch.arguments import values_of
from treadle.support.numerics import bits_of, numpy_type

SPACING = 1 << 44


class Stray(Exception):
    def __init__(self, op, storage):
        self.op, self.storage = op, storage


class Truth(NamedTuple):
    stray_line: int = 0  # of the first access that leaves its tensor
    stray_storage: int = 0  # the address of the storage that it leaves
    races: bool = False  # whether some value depends on the order of the programs
    meetings: frozenset = frozenset()  # the pairs of lines at which two programs touch an element that one writes


class Programs:
    """By element, the first and the last to touch it, counted from 1."""

    def __init__(self, size):
        self.first, self.last = np.zeros((2, size), np.int32)

    def add(self, elements, program):
        self.first[elements[self.first[elements] == 0]] = program
        self.last[elements] = program

    def meet(self, other):
        """By element, whether one program here and another there have touched it."""
        both = (self.first > 0) & (other.first > 0)
        return both & ((self.first != other.last) | (self.last != other.first))


class Storage:
    def __init__(self, data):
        self.bytes = np.frombuffer(data, np.uint8).copy()
        self.touched, self.changed, self.depended = (defaultdict(lambda: Programs(len(data))) for _ in range(3))
        self.storer = np.zeros(len(data), np.int32)  # the last program to store there
        self.has_two_values = np.zeros(len(data), bool)

    def elements(self, type):
        return self.bytes[: len(self.bytes) // type.itemsize * type.itemsize].view(type)

    def access(self, op, program, offsets, values):
        """Gives the old values."""
        type = numpy_type(op.operands[2].dtype)
        elements, indices = self.elements(type), offsets // type.itemsize
        old = elements[indices]
        self.touched[op].add(offsets, program)
        if op.opcode == "load":
            self.depended[op].add(offsets[self.storer[offsets] != program], program)
            return old
        if op.opcode == "store":
            elements[indices] = values
        else:
            np.add.at(elements, indices, values)
        changes = offsets[bits_of(elements[indices]) != bits_of(old)]
        self.changed[op].add(changes, program)
        if op.opcode == "store":
            self.has_two_values[changes[self.storer[changes] > 0]] = True
            self.storer[offsets] = program
        return old

    def pairs(self):
        """Each pair of accesses that meet, and whether their order matters."""
        for write in self.changed:
            for other, programs in self.touched.items():
                opcodes = {write.opcode, other.opcode}
                if opcodes != {"atomic"} and self.touched[write].meet(programs).any():
                    matters = self.changed[write].meet(self.depended[other] if other.opcode == "load" else programs)
                    yield write, other, (matters & self.has_two_values if opcodes == {"store"} else matters).any()


def is_judged(function):
    """The oracle knows no pointers that are made from data, and no atomics but sums whose results are dropped."""
    ops = list(function.walk())
    used = {operand for op in ops for operand in op.operands}
    orders = any(op.opcode == "atomic" and (op.attrs["kind"] != "add" or op.result in used) for op in ops)
    return not orders and not any(op.opcode in ("load", "bitcast") and _is_forged(op) for op in ops)


def _is_forged(op):
    return op.result.dtype.pointee and (op.opcode == "load" or not op.operands[0].dtype.pointee)


def truth_of(function, launch):
    addresses, storages = list(launch.storages), [Storage(data) for data in launch.storages.values()]

    def handler(op):
        def step(frame):
            pointers, mask, values = (np.asarray(frame[x]) for x in op.operands)
            (x, y, z), (width, height, _) = frame.program, frame.launch.grid
            owners, old = (pointers + SPACING // 2) // SPACING, values.copy()
            for owner in np.unique(owners[mask]).tolist():
                lanes, storage = mask & (owners == owner), storages[owner - 1]
                offsets = pointers[lanes] - owner * SPACING
                if offsets.min() < 0 or offsets.max() + values.itemsize > len(storage.bytes):
                    raise Stray(op, addresses[owner - 1])
                old[lanes] = storage.access(op, 1 + x + width * (y + height * z), offsets, values[lanes])
            frame.update(dict.fromkeys(op.results, old[()]))

        return step

    leaves = launch.moved({address: SPACING * number - address for number, address in enumerate(addresses, 1)})
    try:
        with mock.patch.dict(HANDLERS, dict.fromkeys(("load", "store", "atomic"), handler)):
            interpret(function, launch.grid, values_of(leaves), [])
    except Stray as stray:
        return Truth(stray.op.span.line, stray.storage)
    pairs = [pair for storage in storages for pair in storage.pairs()]
    meetings = frozenset(frozenset((write.span.line, other.span.line)) for write, other, _ in pairs)
    return Truth(races=any(matters for _, _, matters in pairs), meetings=meetings)
