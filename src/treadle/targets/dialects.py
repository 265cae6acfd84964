"""What a reader of each vendor's assembly needs: the kinds of its instructions, and the vendor's own words."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from treadle.targets.amd.cycles import model_loops

KINDS = ("matrix", "global", "shared", "sync", "special", "float", "other")
_CLASSES = {
    "MFMA": "matrix",
    "read": "shared",
    "write": "shared",
    "load": "global",
    "store": "global",
    "exp": "special",
}


class Cycles(NamedTuple):
    """A model's estimate for one trip through a loop."""

    total: int
    matrix: int  # how many of those the matrix unit works
    stalls: dict[str, int]


class Dialect(NamedTuple):
    name: str
    comment: str
    branch: str  # matches the mnemonics that jump to a label
    patterns: tuple[tuple[str, str], ...]  # a kind, and the start of its mnemonics; the first match counts
    words: Mapping[str, str]  # for the ways in which tiles move
    cycles: Callable[[str, str, int], dict[str, Cycles]]  # of (assembly, chip, warps), by each loop's label

    def kind_of(self, mnemonic: str) -> str:
        return _first_match(self.patterns, mnemonic)


@cache
def _first_match(patterns: tuple[tuple[str, str], ...], mnemonic: str) -> str:
    return next((kind for kind, pattern in patterns if re.match(pattern, mnemonic)), "other")


def orders_in(listing: str) -> list[tuple[str, list[str], list[str]]]:
    """From a binary's listing "order": each loop's FILE:LINE, the kinds that were asked for, and those achieved."""

    loops = re.findall(r"^(.*?:\d+): .*\n  asked: (.*)\n  achieved: (.*)", listing, re.MULTILINE)
    return [(place, _kinds(asked), _kinds(achieved)) for place, asked, achieved in loops]


def _kinds(order: str) -> list[str]:
    """One for each instruction: "2 x [read 1, MFMA 1]" is shared, matrix, shared, matrix."""

    def repeated(repetition: re.Match[str]) -> str:
        count, groups = repetition.groups()
        return ", ".join([groups] * int(count))

    flat = re.sub(r"(\d+) x \[(.*?)\]", repeated, order)
    kinds = []
    for name, count in re.findall(r"(\w+) (\d+)", flat):
        kinds += [_CLASSES.get(name, "other")] * int(count)
    return kinds


def _modelled_cycles(assembly: str, chip: str, waves: int) -> dict[str, Cycles]:
    loops = model_loops(assembly, chip, waves)
    return {loop.label: Cycles(loop.cycles, loop.matrix_cycles, loop.stalls) for loop in loops}


_PTX = Dialect(
    name="PTX",
    comment="//",
    branch="bra",
    patterns=(
        ("matrix", r"(wgmma\.|tcgen05\.)?mma"),
        ("sync", r"bar|mbarrier|fence|membar|wgmma|tcgen05\.(?!ld|st)|cp\.async.*(wait|commit|arrive)"),
        ("global", r"cp\.|prefetch|(ld|st|atom|red)\.(.*\.)?global"),
        ("shared", r"ldmatrix|stmatrix|shfl|redux|tcgen05|(ld|st|atom|red)\.(.*\.)?shared"),
        ("special", r"ex2|lg2|rcp|r?sqrt|sin|cos|tanh|div.*\.f"),
        ("float", r"(?!mov|ld).*\.(b?f16|f32|f64)"),
    ),
    words={"copy engine": "TMA", "asynchronous copies": "cp.async"},
    cycles=lambda *_: {},
)
_AMDGCN = Dialect(
    name="AMDGCN",
    comment=";",
    branch="s_c?branch",
    patterns=(
        ("matrix", "v_mfma"),
        ("sync", "s_barrier|s_waitcnt|s_nop|s_setprio"),
        ("global", "buffer_|global_|flat_|scratch_"),
        ("shared", "ds_"),
        ("special", "v_(exp|log|rcp|rsq|sqrt|sin|cos)_"),
        ("float", "v_.*_(b?f16|f32|f64)"),
    ),
    words={},
    cycles=_modelled_cycles,
)


def dialect_of(target: str) -> Dialect:
    return _AMDGCN if target.startswith("gfx") else _PTX
