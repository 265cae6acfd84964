"""Blackwell's tensor memory: 128 lanes by 512 columns of 32 bits, at the addresses `lane << 16 | column`.

Its accesses are asynchronous, and ordinary barriers do not order them. So each warp has a second clock, in its `Port`,
which says what its `tcgen05` instructions come after. The two fences copy between that clock and the warp's own.
"""

from __future__ import annotations

from typing import NamedTuple, NoReturn

import numpy as np

from treadle.simulator.block import Block
from treadle.simulator.clocks import ASYNC, Clock, Private
from treadle.simulator.code import Array, Instruction
from treadle.simulator.faults import SimulationError
from treadle.simulator.ptx.symbols import LANES, UNWRITTEN
from treadle.simulator.queues import Operation, Queue, WarpQueue
from treadle.simulator.races import Access, Shadow
from treadle.simulator.warp import Warp

TENSOR_LANES, COLUMNS = 128, 512
_FEWEST_COLUMNS = 32
_BAND = 16  # lanes: every access takes whole bands of a column, so the shadow has one cell for each
_CELL = 16  # the bytes that the shadow takes a cell to have


class Area(NamedTuple):
    """These lanes of these columns."""

    lanes: Array
    columns: Array

    @property
    def words(self) -> tuple[Array, Array]:
        return self.lanes[:, None], self.columns

    @property
    def cells(self) -> Array:
        return np.asarray((self.lanes[::_BAND, None] // _BAND * COLUMNS + self.columns).ravel())


def split_address(address: int) -> tuple[int, int]:
    """Its lane and its column."""
    return address >> 16, address & 0xFFFF


class _TensorShadow(Shadow):
    def place(self, address: int) -> str:
        band, column = divmod(address // _CELL, COLUMNS)
        return f"column {column} of tensor memory's lane {band * _BAND}"

    def report(self, access: Access, other: Access, stamp: int, address: int, clock: Clock, proxy: int) -> NoReturn:
        what, sites = f"{self.place(address)} is {access}", [self.timeline.site(stamp, other)]
        if stamp > self.timeline.author(stamp).finished:
            message = f"{what} while it is being {other} by an operation that nobody has waited for"
            raise SimulationError("in flight", message, sites)
        raise SimulationError("race", f"{what}, with no barrier between two tcgen05 fences since it was {other}", sites)


class Port:
    """One warp's way to tensor memory. To its queues it stands for the warp, but it has a clock of its own."""

    def __init__(self, warp: Warp) -> None:
        self.warp, self.index, self.agent, self.everyone = warp, warp.index, warp.agent, warp.everyone
        self.instruction: Instruction = warp.instruction
        self.clock, self.private = Clock(), Private(LANES, lockstep=True)
        self.being_read: dict[int, Operation] = {}  # both stay empty: registers keep their order without a wait
        self.being_written: dict[int, Operation] = {}
        self.chains: dict[object, int] = {}  # the stamp of the last product of each run that keeps its order
        self._moves: dict[str, WarpQueue] = {}
        self._products: dict[int, Queue] = {}

    @staticmethod
    def of(warp: Warp) -> Port:
        if "tcgen05" not in warp.state:
            warp.state["tcgen05"] = Port(warp)
        port: Port = warp.state["tcgen05"]
        port.instruction = warp.instruction
        if not warp.block.settings.tensor_fences:
            port.after_thread_sync()
        return port

    def moves(self, kind: str) -> WarpQueue:
        """The warp's `ld` or its `st`."""
        if kind not in self._moves:
            block, name = self.warp.block, f"warp {self.index}'s tcgen05.{kind}"
            agent = block.timeline.agent(name, ASYNC, asynchronous=True, ordered=False)
            self._moves[kind] = WarpQueue(self, agent, block.activity, block.timeline, block.checks)
        return self._moves[kind]

    def products(self, lane: int) -> Queue:
        """One thread's `mma`, and the commits that follow them."""
        if lane not in self._products:
            block, name = self.warp.block, f"thread {self.index * LANES + lane}'s tcgen05.mma"
            agent = block.timeline.agent(name, ASYNC, asynchronous=True, ordered=False)
            self._products[lane] = Queue(block.activity, agent)
        return self._products[lane]

    def before_thread_sync(self) -> None:
        self.warp.clock.join(self.clock)

    def after_thread_sync(self) -> None:
        self.clock.join(self.warp.clock)


class TensorMemory:
    """One block's. Columns are given out from the top, so that code which takes its address to be 0 goes wrong."""

    def __init__(self, block: Block) -> None:
        self.words = np.full((TENSOR_LANES, COLUMNS), UNWRITTEN % 2**32, np.uint32)
        self.shadow = _TensorShadow(TENSOR_LANES // _BAND * COLUMNS * _CELL, block.timeline) if block.checks else None
        self.taken = np.zeros(COLUMNS, bool)
        self.allocations: dict[tuple[int, int], Instruction] = {}  # by their first column and their count
        self.largest_allowed = COLUMNS  # 0 once the block has given up its permit
        block.at_exit["tensor memory"] = self._require_freed

    @staticmethod
    def of(block: Block) -> TensorMemory:
        if "tensor memory" not in block.state:
            block.state["tensor memory"] = TensorMemory(block)
        memory: TensorMemory = block.state["tensor memory"]
        return memory

    def room_for(self, count: int) -> int | None:
        """The first column that an allocation would get, or None if it must wait."""
        if count.bit_count() != 1 or not _FEWEST_COLUMNS <= count <= COLUMNS:
            raise SimulationError("undefined", f"an allocation has {count} columns, not a power of two from 32 to 512")
        if count > self.largest_allowed:
            since = "a smaller one" if self.largest_allowed else "the block has given up its permit"
            raise SimulationError("undefined", f"an allocation of {count} columns comes after {since}")
        starts = range(COLUMNS - count, -1, -count)
        return next((start for start in starts if not self.taken[start : start + count].any()), None)

    def allocate(self, start: int, count: int, instruction: Instruction) -> None:
        self.taken[start : start + count], self.largest_allowed = True, count
        self.allocations[start, count] = instruction

    def free(self, port: Port, address: int, count: int) -> None:
        """To the checks this writes every cell, which nothing may still be using."""
        if self.allocations.pop((address, count), None) is None:
            raise SimulationError("undefined", f"no allocation of tensor memory has {count} columns at {address:#x}")
        area = Area(np.arange(TENSOR_LANES), np.arange(address, address + count))
        self.touch(port, "written", area, port.moves("st").stamp())
        self.taken[area.columns] = False
        if self.shadow is not None:
            self.shadow.writes[area.cells] = 0

    def touch(self, port: Port, access: Access, area: Area, stamp: int, accumulates: bool = False) -> None:
        """An access as the checks see it."""
        last_lane, last_column = int(area.lanes.max()), int(area.columns.max())
        if last_lane >= TENSOR_LANES or last_column >= COLUMNS or not self.taken[area.columns].all():
            where = f"columns {area.columns.min()} to {last_column} of lanes {area.lanes.min()} to {last_lane}"
            raise SimulationError("out of bounds", f"{where} are not all in the block's tensor memory")
        if self.shadow is None:
            return
        cells = area.cells
        if accumulates and len(unwritten := cells[self.shadow.writes[cells] == 0]):
            place = self.shadow.place(int(unwritten[0]) * _CELL)
            raise SimulationError("uninitialised", f"{place} is added to before anything wrote it")
        self.shadow.access(port, access, cells * _CELL, _CELL, stamp, None, None)

    def _require_freed(self) -> None:
        for instruction in self.allocations.values():
            message = "the block ends without freeing its tensor memory"
            raise SimulationError("undefined", message, [instruction.site("allocated")])
