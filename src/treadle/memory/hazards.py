"""What each op does to memory, and which two such accesses a barrier must separate.

A tile op acts as if all of its elements were done before the next op starts. Threads keep that promise with no
barrier only where they are proved to keep to their own addresses.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from treadle.abi.contract import Guard, Guards
from treadle.analysis.aliasing import guards_against_meeting
from treadle.analysis.footprints import Footprint, are_apart, footprint_of, meet_only_at_equal_indices
from treadle.analysis.queries import ACCESSES, acquires, releases
from treadle.analysis.scalars import Scalars
from treadle.ir import Function, Op, Space, Value
from treadle.memory.buffers import Buffer, Buffers

_ONE_THREAD = "the first thread"
_OF_TENSOR_MEMORY = ("to_tensor", "from_tensor", "dot_start", "dot_wait")  # a kernel with that has no other such dots
_COMMUTING = ("add", "and", "or", "xor", "min", "max")


class SharedAccess(NamedTuple):
    buffer: Buffer
    writes: bool
    owner: object = None  # accesses with one owner order themselves: a ring, or warps that keep to their own bytes
    asynchronous: bool = False  # made by the tensor cores or by TMA, which see writes only after a proxy fence
    step: str = ""  # "start" or "end", of a copy into a buffer with several slots


class GlobalAccess(NamedTuple):
    roots: tuple[int, ...] | None  # the parameters that it may point into; None for any memory
    writes: bool
    footprint: Footprint | None = None
    threads: object = None  # equal where the same one thread takes each element; None where several may
    update: str = ""  # the kind of an atomic whose order among its like nothing can see
    acquires: bool = False
    releases: bool = False
    asynchronous: bool = False

    def forgetting(self, changed: Container[Value]) -> GlobalAccess:
        return self._replace(footprint=self.footprint and self.footprint.forgetting(changed))


Access = SharedAccess | GlobalAccess
WRITES_OF_OTHERS = GlobalAccess(None, writes=True)  # what another program, or inline assembly, may have written


def conflict(earlier: Access, later: Access) -> bool:
    """Whether threads could see the two in the wrong order, if all pointers may overlap."""
    if isinstance(earlier, SharedAccess) and isinstance(later, SharedAccess):
        same_owner = earlier.owner is not None and earlier.owner == later.owner
        # Safe because the checker keeps the reads of a slot out of the time from its copy's start to its end. So
        # readers before the start need a barrier, and so do those after the end, and any in between are of another.
        if later.step == "end" or (earlier.step == "start" and earlier.buffer is later.buffer):
            return False
        return (earlier.writes or later.writes) and not same_owner and earlier.buffer.overlaps(later.buffer)
    if isinstance(earlier, GlobalAccess) and isinstance(later, GlobalAccess):
        return _global_conflict(earlier, later)
    return False


def _global_conflict(earlier: GlobalAccess, later: GlobalAccess) -> bool:
    """Safe because one thread's accesses keep their order, and footprints are proofs (test_integer_facts.py)."""
    if earlier.threads == later.threads == _ONE_THREAD:
        return False
    if earlier.acquires or later.releases:  # one thread's atomic speaks for the whole program
        return True
    if not (earlier.writes or later.writes) or (earlier.update and earlier.update == later.update):
        return False
    if earlier.footprint is None or later.footprint is None:
        return True
    same_threads = earlier.threads is not None and earlier.threads == later.threads
    if same_threads and meet_only_at_equal_indices(earlier.footprint, later.footprint):
        return False
    return not are_apart(earlier.footprint, later.footprint)


def guards_against(earlier: Access, later: Access, waived: Guards) -> set[Guard] | None:
    """Those under which a conflict goes away, or None if none can help."""
    if not isinstance(earlier, GlobalAccess) or not isinstance(later, GlobalAccess):
        return None
    if earlier.acquires or later.releases:
        return None
    return guards_against_meeting(earlier.roots, later.roots, waived)


class Accesses:
    """`of(op)` is what an op does to memory before any barrier of its own."""

    def __init__(self, function: Function, buffers: Buffers) -> None:
        self.buffers, self.scalars = buffers, Scalars(function.body)
        self.rings = {buffer: ring for ring, buffer in buffers.of.items() if not isinstance(ring, Op)}
        self._known: dict[Op, list[Access]] = {}

    def of(self, op: Op) -> list[Access]:
        if op not in self._known:
            on_chip = self._with_tensor_memory(op) if self._is_for_tensor_memory(op) else self._shared(op)
            self._known[op] = [*on_chip, *self._global(op)]
        return self._known[op]

    def has_own_barrier(self, op: Op) -> bool:
        """Whether it writes its scratch, waits for all warps, and reads."""
        only_writes = op.opcode in ("to_shared", "to_tensor", "copy_in")
        return op in self.buffers.of and not only_writes and not self._keeps_to_warps(op)

    def _keeps_to_warps(self, op: Op) -> bool:
        return op.opcode == "copy_out" or (op.opcode == "convert" and op.attrs["conversion"].within_warps)

    def _shared(self, op: Op) -> list[SharedAccess]:
        buffers, found = self.buffers, []
        if op.opcode in ("from_shared", "gather", "dot_start", "dot_wait"):
            for buffer in buffers.read_by(op):
                found.append(SharedAccess(buffer, False, self.rings.get(buffer), op.opcode == "dot_start"))
        if op.opcode == "ring_push":
            ring = op.attrs["ring"]
            found.append(SharedAccess(buffers.of[ring], True, ring, "box" in op.attrs))
        elif op.opcode == "copy_in":
            found.append(SharedAccess(buffers.of[op], True, step="start"))
        elif op.opcode == "copy_wait":
            found += [SharedAccess(buffer, True, step="end") for buffer in buffers.read_by(op)]
        elif op in buffers.of:
            found.append(SharedAccess(buffers.of[op], True, buffers.of[op] if self._keeps_to_warps(op) else None))
        return found

    def _is_for_tensor_memory(self, op: Op) -> bool:
        return self.buffers.tensor_address is not None and op.opcode in _OF_TENSOR_MEMORY

    def _with_tensor_memory(self, op: Op) -> list[SharedAccess]:
        """One warp starts a dot for all. It must not use an mbarrier again for which another has yet to wait."""
        buffers, is_start = self.buffers, op.opcode == "dot_start"
        if op.opcode in ("to_tensor", "from_tensor"):
            writes = op.opcode == "to_tensor"
            view, held = (op.result, op.attrs["layout"]) if writes else (op.operands[0], op.result.register_layout)
            owners = {buffer: self.rings.get(buffer) or (buffer, held.threads) for buffer in buffers.behind(view)}
            return [SharedAccess(buffer, writes, owner) for buffer, owner in owners.items()]
        found, sums = [], buffers.behind(op.result) if is_start else set()
        for buffer in buffers.read_by(op) if is_start else ():
            found.append(SharedAccess(buffer, buffer in sums, self.rings.get(buffer), buffer.space is Space.SHARED))
        if buffers.dot_barriers and buffers.role[op] == buffers.computing:
            found.append(SharedAccess(buffers.dot_barriers, writes=is_start))
        return found

    def left_by(self, op: Op) -> list[Access]:
        """Those of its accesses that later ones must be kept from."""
        if op.opcode == "dot_start" and self._is_for_tensor_memory(op):
            return []  # each warp waits for the whole dot, before it touches anything that the dot does
        if op.opcode in ("ring_push", "copy_out"):
            # A push is waited for before any access that it could meet, and nothing but itself meets a copy_out.
            return [access for access in self.of(op) if isinstance(access, SharedAccess)]
        return self.of(op)

    def _global(self, op: Op) -> list[GlobalAccess]:
        if op.opcode not in (*ACCESSES, "ring_push", "copy_in", "copy_out"):
            return []
        pointer = op.operands[0]
        is_blind = op.opcode == "atomic" and op.attrs["kind"] in _COMMUTING and not self.buffers.users[op.result]
        access = GlobalAccess(
            roots=op.attrs.get("roots"),
            writes=op.opcode not in ("load", "ring_push", "copy_in"),
            footprint=footprint_of(pointer, self.scalars),
            threads=self._threads(op),
            update=op.attrs["kind"] if is_blind else "",
            acquires=acquires(op),
            releases=releases(op),
            asynchronous="box" in op.attrs,
        )
        return [access]

    def _threads(self, op: Op) -> object:
        """Of the threads that hold copies of an element, all load it, but only the first writes it."""
        if op.opcode not in ACCESSES:
            return None
        layout = op.attrs.get("layout")
        columns = layout.threads if layout else (0,)
        if op.opcode == "load" and 0 in columns:
            return None
        return columns if any(columns) else _ONE_THREAD
