"""Finds races between programs: two touch one element, one of them changes it, and nothing orders the two.

Each storage that the kernel writes has a shadow for each kind of access, which holds a mark for each element. A mark is
`_NEWEST - time`, and 0 stands for none. So the largest mark is the oldest, and one `max` shows that all the marks under
a tile are the running program's own, which is the usual case.

A write that leaves an element as it was counts as a read: it conflicts only with a write of another value.
"""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from treadle.analysis.homes import Home
from treadle.errors import Finding, RaceWarning, render
from treadle.interpreter.ordering import Program, Releases
from treadle.ir import Function, Op, Value
from treadle.support.numerics import Array, bits_of
from treadle.support.regions import Piece, Region, RegionMap

_NEWEST = 2**31 - 1
_MAX_EAGER_CELLS = 1 << 22  # a larger shadow gets its pages from the system only as they are touched
_SYNCHRONISES = re.compile(r"\b(fence|membar|atom|red)\.|\.(acquire|release|volatile)\b")


class Kind(IntEnum):
    LOAD = 0
    STORE = 1
    ATOMIC_READ = 2
    ATOMIC_WRITE = 3
    RELEASE = 4  # no access, but a shadow all the same: the times of the releases that elements carry


_CONFLICTS = {
    Kind.LOAD: (Kind.STORE, Kind.ATOMIC_WRITE),
    Kind.STORE: (Kind.STORE, Kind.LOAD, Kind.ATOMIC_WRITE, Kind.ATOMIC_READ),
    Kind.ATOMIC_READ: (Kind.STORE,),
    Kind.ATOMIC_WRITE: (Kind.STORE, Kind.LOAD),
}


class Access(NamedTuple):
    """What the check needs to know of an op."""

    home: Home
    width: int
    is_atomic: bool
    acquires: bool
    releases: bool


Accesses = dict[Op, Access]


def accesses_to_check(function: Function, homes: Mapping[Value, Home]) -> Accesses:
    """None, if inline assembly may order the programs in a way that is not seen here.

    A volatile load and a store that writes through the cache count as an acquire and a release, as which kernels use
    them. If the kernel ignores the result of every atomic, no program can tell what another has done, so none orders.
    """
    ops = list(function.walk())
    if any(op.opcode == "inline_asm" and _SYNCHRONISES.search(op.attrs["text"]) for op in ops):
        return {}
    used = {operand for op in ops for operand in op.operands}
    orders = any(_is_atomic(op) and not used.isdisjoint(op.results) for op in ops)
    accesses = {}
    for op in ops:
        if op.opcode in ("load", "store", "atomic"):
            is_atomic, sem = _is_atomic(op), op.attrs.get("sem", "acquire" if op.results else "release")
            acquires = orders and is_atomic and sem in ("acquire", "acq_rel")
            releases = orders and is_atomic and sem in ("release", "acq_rel")
            accesses[op] = Access(homes[op.operands[0]], op.operands[2].dtype.bytes, is_atomic, acquires, releases)
    return accesses


def _is_atomic(op: Op) -> bool:
    return op.opcode == "atomic" or bool(op.attrs.get("volatile")) or op.attrs.get("cache") == ".wt"


class _Shadows(dict[Kind, Array]):
    """Those of one region, each made at its first use. A cell is as wide as the narrowest access."""

    def __init__(self, region: Region, accesses: Accesses) -> None:
        self.width = min(access.width for access in accesses.values())
        self.base, self.count = region.address + -region.address % self.width, region.size // self.width
        self.has_stores = any(op.opcode == "store" and not access.is_atomic for op, access in accesses.items())
        self.carries_releases = any(access.releases for access in accesses.values())

    def __missing__(self, kind: Kind) -> Array:
        if self.count <= _MAX_EAGER_CELLS:
            return self.setdefault(kind, np.zeros(self.count, np.int32))
        pages = mmap.mmap(-1, 4 * self.count, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
        return self.setdefault(kind, np.frombuffer(pages, np.int32))

    def cells(self, piece: Piece) -> Array:
        """A row for each element of the piece, or just a number if elements are as wide as cells."""
        indices, parts = piece.indices.ravel(), piece.view.itemsize // self.width
        if parts == 1:
            return indices
        return indices[:, None] * parts + np.arange(parts) + (piece.base - self.base) // self.width


class Races:
    """Of one launch. It is told of each access before that is made."""

    def __init__(self, accesses: Accesses, memory: RegionMap) -> None:
        self.findings: dict[frozenset[str], Finding] = {}  # one for each pair of lines
        self._accesses, self._memory = accesses, memory
        self._shadows: dict[Region, _Shadows | None] = {}
        self._orders = any(access.releases for access in accesses.values())
        self._releases: Releases = {}
        self._program: Program | None = None
        self._ops: list[Op | None] = [None]  # by time
        self._programs: list[Program | None] = [None]
        self._own = _NEWEST  # the marks up to this one were made since the running program last waited

    def start(self, position: tuple[int, ...]) -> None:
        if self._program:
            self._program.end()
        self._switch_to(Program(position, self._releases))

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """While other programs run, in the middle of this one."""
        program, self._program = self._program, None
        yield
        self._switch_to(program)

    def _switch_to(self, program: Program | None) -> None:
        self._program, self._own = program, _NEWEST - len(self._ops)

    def read(self, op: Op, piece: Piece) -> None:
        if (shadows := self._shadows_of(piece.region)) is not None:
            access, cells = self._accesses[op], shadows.cells(piece)
            self._tick(op)
            if access.acquires and shadows.carries_releases:
                self._running.acquire(_releases_at(shadows, cells))
            self._visit(shadows, Kind.ATOMIC_READ if access.is_atomic else Kind.LOAD, cells)

    def write(self, op: Op, piece: Piece, values: Array) -> None:
        if (shadows := self._shadows_of(piece.region)) is None:
            return
        access, cells, time = self._accesses[op], shadows.cells(piece), self._tick(op)
        changes = (bits_of(piece.view[piece.indices]) != bits_of(values)).ravel()
        changed, kept = (cells, cells[:0]) if changes.all() else (cells[changes], cells[~changes])
        if access.acquires and shadows.carries_releases:
            self._running.acquire(_releases_at(shadows, cells))
        if len(changed):
            self._visit(shadows, Kind.ATOMIC_WRITE if access.is_atomic else Kind.STORE, changed)
            if access.releases:  # one that changes nothing cannot be seen, and so tells nobody anything
                self._running.release(time, _releases_at(shadows, changed))
                shadows[Kind.RELEASE][changed] = time
        if len(kept) and op.opcode == "atomic":
            self._visit(shadows, Kind.ATOMIC_READ, kept)
        elif len(kept):
            self._store_again(shadows, Kind.ATOMIC_READ if access.is_atomic else Kind.LOAD, kept)

    @property
    def _running(self) -> Program:
        assert self._program is not None
        return self._program

    def _tick(self, op: Op) -> int:
        self._ops.append(op)
        self._programs.append(self._program)
        return len(self._ops) - 1

    def _shadows_of(self, region: Region) -> _Shadows | None:
        """None if no two accesses to the region can conflict."""
        if region not in self._shadows:
            here = {op: access for op, access in self._accesses.items() if self._may_touch(access, region)}
            is_written = any(op.opcode != "load" for op in here)
            matters = self._orders or not all(access.is_atomic for access in here.values())
            self._shadows[region] = _Shadows(region, here) if is_written and matters else None
        return self._shadows[region]

    def _may_touch(self, access: Access, region: Region) -> bool:
        home = self._memory.home(access.home)
        return home is None or any(region.address <= part.address < region.end for part in home.regions)

    def _visit(self, shadows: _Shadows, kind: Kind, cells: Array) -> None:
        for other in _CONFLICTS[kind]:
            if other in shadows and (marks := shadows[other].take(cells)).max() > self._own:
                self._judge(shadows, cells.ravel(), marks.ravel())
        if kind is not Kind.ATOMIC_READ or shadows.has_stores:
            self._mark(shadows, kind, cells)

    def _mark(self, shadows: _Shadows, kind: Kind, cells: Array) -> None:
        """Of several accesses that do not conflict, only one is remembered.

        If nothing orders programs, the oldest will do for all: it is another program's if any is.
        """
        mark, shadow = _NEWEST - (len(self._ops) - 1), shadows[kind]
        shadow[cells] = mark if kind is Kind.STORE or self._orders else np.maximum(shadow.take(cells), mark)

    def _store_again(self, shadows: _Shadows, kind: Kind, cells: Array) -> None:
        """The program stores what is there already, so it may read that back whoever else has stored it."""
        if Kind.STORE in shadows and (marks := shadows[Kind.STORE].take(cells)).max() > self._own:
            shadows[Kind.STORE][cells[marks > self._own]] = 0
        self._mark(shadows, kind, cells)

    def _judge(self, shadows: _Shadows, cells: Array, marks: Array) -> None:
        """Report the accesses with these marks that are not ordered before the one that is being made."""
        starts = np.flatnonzero(np.diff(marks, prepend=0))  # neighbours mostly have the same mark
        ours = self._ops[-1]
        for mark, at in dict(zip(marks[starts][::-1].tolist(), starts[::-1].tolist(), strict=True)).items():
            if mark <= self._own:
                continue
            time = _NEWEST - mark
            theirs, program = self._ops[time], self._programs[time]
            assert ours and theirs and program
            places = frozenset((str(ours.span), str(theirs.span)))
            if places not in self.findings and not self._running.comes_after(program, time):
                element = self._describe(self._accesses[ours], shadows.base + int(cells[at]) * shadows.width)
                self.findings[places] = _race(element, ours, self._running, theirs, program)

    def _describe(self, access: Access, address: int) -> str:
        home = self._memory.home(access.home)
        if home is None:
            return f"the address {address:#x}"
        region = home.nearest(address)
        return f"element {(address - region.address) // access.width} of `{region.name}`"


def _releases_at(shadows: _Shadows, cells: Array) -> set[int]:
    return set(shadows[Kind.RELEASE].take(cells).ravel().tolist()) - {0}


_VERBS = {"load": "loads", "store": "stores", "atomic": "makes an atomic access to"}


def _race(element: str, ours: Op, our_program: Program, theirs: Op, their_program: Program) -> Finding:
    opcodes = {ours.opcode, theirs.opcode}
    if opcodes == {"store"}:
        advice = "They store different values. Give each program elements of its own: check the program ids and masks."
    elif "atomic" in opcodes:
        advice = "An atomic is ordered only with other atomics. Do the rest in another launch, or under a lock."
    else:
        advice = "To sum across programs, use tl.atomic_add. To pass data on, use another launch, or a lock."
    lines = [
        f"programs {their_program.position} and {our_program.position} race on {element}: a GPU runs them in any order",
        render(f"Program {their_program.position} {_VERBS[theirs.opcode]} it", theirs.span),
        render(f"Program {our_program.position} {_VERBS[ours.opcode]} it", ours.span),
        advice,
    ]
    return Finding(RaceWarning("\n".join(lines)), ours.span)
