"""Classes of instructions, with the masks that LLVM's directives give them, and groups of those."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

ALU, VALU, SALU, MFMA, VMEM, VMEM_READ, VMEM_WRITE, DS, DS_READ, DS_WRITE, TRANS = (1 << bit for bit in range(11))
NAMES = {
    VALU: "VALU", SALU: "SALU", MFMA: "MFMA", VMEM_READ: "load", VMEM_WRITE: "store", DS: "LDS", DS_READ: "read",
    DS_WRITE: "write", TRANS: "exp",
}  # fmt: skip
_COVERED = {ALU: VALU | SALU | MFMA | TRANS, VMEM: VMEM_READ | VMEM_WRITE, DS: DS_READ | DS_WRITE}
_MAX_PERIOD = 8  # of a repetition that `describe` finds, in groups


def covered(mask: int) -> int:
    """The classes that `mask` names, with those that they cover."""
    return mask | sum(members for whole, members in _COVERED.items() if mask & whole)


class Group(NamedTuple):
    """Up to `size` instructions of the classes in `mask`; with `above`, only from those before that position."""

    mask: int
    size: int
    above: int | None = None


def runs(classes: Iterable[int]) -> list[Group]:
    return [Group(kind, len(list(run))) for kind, run in groupby(classes)]


def describe(classes: Iterable[int]) -> str:
    """Such as "8 x [write 1, MFMA 1, load 1, MFMA 12], 24 x [read 1, MFMA 1]"."""
    words = [f"{NAMES[group.mask]} {group.size}" for group in runs(classes)]
    parts = []
    while words:
        period, count = _best_repetition(words)
        text = ", ".join(words[:period])
        parts.append(f"{count} x [{text}]" if count > 1 else text)
        words = words[period * count :]
    return ", ".join(parts)


def _best_repetition(words: list[str]) -> tuple[int, int]:
    """The period and the count of the repetition at the start that saves most words."""
    best, max_saved = (1, 1), 0
    for period in range(1, _MAX_PERIOD + 1):
        count = 1
        while words[count * period : (count + 1) * period] == words[:period]:
            count += 1
        saved = (count - 1) * period
        if saved > max_saved:
            best, max_saved = (period, count), saved
    return best
