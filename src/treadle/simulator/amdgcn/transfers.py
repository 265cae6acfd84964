"""What every kind of memory instruction shares: unaligned accesses, the data's place in registers, and atomics."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from treadle.simulator.amdgcn.control import issue
from treadle.simulator.amdgcn.decoding import Decoding
from treadle.simulator.amdgcn.floats import maximum, minimum
from treadle.simulator.amdgcn.registers import LANES, Registers, rows
from treadle.simulator.atomics import UPDATES, compare_and_swap, exchange
from treadle.simulator.code import Array, Lanewise
from treadle.simulator.decoding import Unknown
from treadle.simulator.rounding import BF16
from treadle.simulator.warp import Warp

_SIZES = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_UPDATES: dict[str, Lanewise] = UPDATES | {
    "sub": np.subtract,
    "rsub": lambda old, value: value - old,
    "swap": exchange,
    "wrxchg": exchange,
    "cmpst": compare_and_swap,
    "cmpswap": lambda old, new, expected: compare_and_swap(old, expected, new),
}
_ON_FLOATS = _UPDATES | {"min": minimum, "max": maximum}


class Form(NamedTuple):
    """How a load or store's bytes lie in registers."""

    size: int
    signed: bool = False
    half: int | None = None  # the "d16" forms use one half of a register

    @classmethod
    def named(cls, name: str) -> Form:
        found = re.fullmatch(r"(?:([us]?)(byte|short|dword\w*?)|([bui])(\d+))(_d16)?(_hi)?", name)
        if found is None or (found[2] and found[2] not in _SIZES):
            raise Unknown("the simulator has no such opcode")
        size = _SIZES[found[2]] if found[2] else int(found[4]) // 8
        return cls(size, found[1] == "s" or found[3] == "i", int(bool(found[6])) if found[5] else None)

    @property
    def dwords(self) -> int:
        return -(-self.size // 4)


def in_pieces(addresses: Array, size: int) -> tuple[Array, int]:
    """An access as pieces that are aligned to their size, which is all that the core takes. These chips take any."""
    bits = int(np.bitwise_or.reduce(addresses)) | size
    piece = bits & -bits
    return addresses if piece == size else (addresses[:, None] + np.arange(0, size, piece)).ravel(), piece


def stored(d: Decoding, text: str, form: Form) -> Callable[[Registers, Array], Array]:
    """Reads the bytes that some lanes store."""
    span, start = d.source(text, form.dwords, vector=True), 2 * (form.half or 0)
    return lambda registers, lanes: rows(registers, span)[lanes, start : start + form.size]


def loaded(d: Decoding, text: str, form: Form, queue: str) -> Callable[[Warp, Array, Array, int], None]:
    """Sends bytes on their way to the registers of some lanes. It takes those lanes, the bytes and a stamp."""
    span = d.span(text, form.dwords, vector=True)
    results = frozenset(span)
    # With ECC on, as these chips ship, a load into one half of a register clears the other half.
    shift, narrow = 16 * (form.half or 0), np.dtype(f"{'i' if form.signed else 'u'}{min(form.size, 4)}")

    def send(warp: Warp, lanes: Array, data: Array, stamp: int) -> None:
        registers = warp.registers

        def deliver() -> None:
            words: Array = np.ascontiguousarray(data).view(narrow).T.astype(np.uint32, order="C")
            if form.half is not None:
                words = (words & 0xFFFF) << shift
            if len(lanes) < LANES:
                words, some = np.array(registers[span.start : span.stop]), words
                words[:, lanes] = some
            registers[span.start : span.stop] = words

        issue(warp, queue, stamp, results, deliver)

    return send


def atomic_update(name: str, type: str) -> Lanewise:
    """From the old bytes and the operands' to the new. `type` is one element's, such as "u32" or "bf16"."""
    if name not in _UPDATES:
        raise Unknown("the simulator has no such opcode")
    function = (_ON_FLOATS if "f" in type else _UPDATES)[name]
    dtype = BF16.dtype if type == "bf16" else f"{type[0]}{int(type[1:]) // 8}"
    return lambda *data: function(*[np.ascontiguousarray(x).view(dtype) for x in data]).view(np.uint8)
