"""The recipe for loops in which one dot feeds another, as in attention.

The MFMAs are a backbone, dot by dot, and slot s is the gap before MFMA s. Reads from the LDS stand a fixed time
before their use, and barriers as late as those allow. Writes and loads follow their barrier. The exponentials, and
apart from them the other vector instructions, are spread evenly over the first dot that they do not depend on.

In attention, the product Q K of the next trip runs beside this trip's softmax. With MFMAs of 32 cycles, a read stands
four slots before its use, and four exponentials and eight other vector instructions are dealt out so:

    slot        0       1       2       3       4       5       6       7
    LDS         read            read                                          fragments of V, for MFMAs 4 and 6
    TRANS       exp     exp     exp     exp                                   this trip's P
    VALU        2       2       2       2       max     max     max     max   the maxima need the new Q K
    MFMA        Q K     Q K     Q K     Q K     P V     P V     P V     P V

Each instruction gets a time, which counts slots and may have a fraction. Sorting by time gives the order.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby

from treadle.targets.amd.ordering.graph import Graph
from treadle.targets.amd.ordering.groups import DS, DS_READ, DS_WRITE, MFMA, TRANS, VALU, VMEM_READ, VMEM_WRITE
from treadle.targets.amd.ordering.node_sets import contains, set_of, without

# In cycles of the matrix core.
_READ_AHEAD = 128  # from a read to its use
_BEFORE_BARRIER = 64  # from an access to the LDS to the barrier that waits for it
_BETWEEN_READS = 16
_BETWEEN_REFILLS = 32
_CROSSBAR = 64  # from a shuffle through the LDS's crossbar to its use

# Where instructions stand within a slot.
_VECTOR_FRACTION = 0.5
_MFMA_FRACTION = 0.999

_REFILLS = DS_WRITE | VMEM_READ | VMEM_WRITE
_ACCESSES = DS_READ | _REFILLS


def interleaved(graph: Graph, mfma_cycles: int) -> list[int]:
    """The instructions that the recipe places, in its order."""
    dots = _mfmas_by_dot(graph)
    backbone = [node for dot in dots for node in dot]
    deadlines = _deadlines(graph, backbone, mfma_cycles)
    times = {node: slot + _MFMA_FRACTION for slot, node in enumerate(backbone)}
    times |= _among_mfmas(graph, _access_times(graph, times, deadlines, mfma_cycles), backbone, mfma_cycles)
    unplaced = _vector_instructions(graph)
    start = 0
    for dot in dots:
        slots = range(start, start + len(dot))
        unfinished = set_of(backbone[start:])
        independent = [node for node in unplaced if not graph.ancestors[node] & unfinished]
        free = [node for node in independent if deadlines[node] >= slots[-1]]
        for node, slot in _Spreader(graph, free, mfma_cycles).spread(slots):
            times[node] = slot + _VECTOR_FRACTION
        unplaced = [node for node in unplaced if node not in times]
        start = slots.stop
    return sorted(times, key=times.__getitem__)


def _mfmas_by_dot(graph: Graph) -> list[list[int]]:
    def dot_of(node: int) -> tuple[int, int]:
        return graph.ops[node].attrs["of_dot"]

    mfmas = sorted(graph.of_class(MFMA), key=dot_of)
    return [list(members) for _, members in groupby(mfmas, dot_of)]


def _lead(graph: Graph, source: int, node: int) -> int:
    """By how many cycles `source` should come before `node`, for an access to the LDS to be over by then."""
    if not graph.classes[source] & (DS_READ | DS_WRITE):
        return 0
    if graph.ops[node].opcode == "sync":
        return _BEFORE_BARRIER
    return _READ_AHEAD if source in graph.sources[node] else 0


def _deadlines(graph: Graph, backbone: list[int], mfma_cycles: int) -> list[float]:
    """The last time at which each instruction holds up no MFMA."""
    slot_of = {node: slot for slot, node in enumerate(backbone)}
    end = float(len(backbone))
    deadlines = [end] * len(graph.ops)
    for _ in range(2):  # keeping the reads apart makes some earlier, which the second round passes on
        for node in reversed(range(len(graph.ops))):
            if node in slot_of:
                deadlines[node] = slot_of[node]
            for source in graph.predecessors[node]:
                needed = deadlines[node] - _lead(graph, source, node) / mfma_cycles
                deadlines[source] = min(deadlines[source], needed)
        next_read = end
        for node in sorted(graph.of_class(DS_READ), key=lambda node: (deadlines[node], node), reverse=True):
            deadlines[node] = min(deadlines[node], next_read - _BETWEEN_READS / mfma_cycles)
            next_read = deadlines[node]
    return deadlines


def _access_times(
    graph: Graph, mfma_times: dict[int, float], deadlines: list[float], mfma_cycles: int
) -> dict[int, float]:
    """Reads and barriers come at their deadlines. Refills come as early as they can, with a gap after the last."""
    times = dict(mfma_times)
    last_refill = -1.0
    for node, kind in enumerate(graph.classes):
        if kind == MFMA:
            continue
        before_the_trip = -len(times)
        earliest = max((times[source] for source in graph.predecessors[node]), default=before_the_trip)
        if kind == DS_READ or graph.ops[node].opcode == "sync":
            times[node] = max(earliest, deadlines[node])
        elif kind & _REFILLS:
            spaced = max(earliest, last_refill) + _BETWEEN_REFILLS / mfma_cycles
            times[node] = last_refill = max(earliest, min(spaced, deadlines[node]))
        else:
            times[node] = earliest
    return {node: times[node] for node in graph.of_class(_ACCESSES)}


def _among_mfmas(graph: Graph, times: dict[int, float], backbone: list[int], mfma_cycles: int) -> dict[int, float]:
    """Accesses that outlast the MFMAs would queue up before the first. But one whose reads are over need not wait."""
    reads = graph.of_class(DS_READ)
    starts = [min(times.values(), default=0) - 1]
    for slot, node in enumerate(backbone):
        arrivals = (times[read] + _READ_AHEAD / mfma_cycles for read in reads if contains(graph.ancestors[node], read))
        starts.append(min(max([starts[-1] + 1, *arrivals]), slot + _MFMA_FRACTION))
    moved, latest = {}, -math.inf
    for node in sorted(times, key=times.__getitem__):
        slot = bisect_left(starts, times[node], lo=1) - 1
        moved[node] = latest = max(times[node], slot, math.nextafter(latest, math.inf))
    return moved


def _vector_instructions(graph: Graph) -> list[int]:
    """All but those that only prepare an access, and so belong just before it."""
    preparing = set(graph.of_class(_ACCESSES))
    for node in reversed(range(len(graph.ops))):
        if node in preparing and graph.classes[node] != MFMA:
            preparing.update(graph.sources[node])
    return [node for node in graph.of_class(VALU | TRANS | DS) if node not in preparing]


class _Spreader:
    """Gives each slot of one dot an equal share of the exponentials, and of the other instructions that are ready."""

    def __init__(self, graph: Graph, nodes: list[int], mfma_cycles: int) -> None:
        self.graph, self.nodes, self.mfma_cycles = graph, nodes, mfma_cycles
        self.pending = set_of(nodes)
        self.others = [node for node in nodes if graph.classes[node] != TRANS]
        self.exponentials = [node for node in nodes if graph.classes[node] == TRANS]
        # Those with the most users go first: a row's factor frees most work.
        self.exponentials.sort(key=lambda node: -len(graph.uses(graph.ops[node].results)))
        self.arrivals: dict[int, float] = {}  # of the results that the next instruction would have to wait for

    def spread(self, slots: range) -> Iterator[tuple[int, int]]:
        """Instructions, each with its slot."""
        exponentials, others = len(self.exponentials), len(self.others)
        for slot in slots:
            slots_after = slots[-1] - slot
            chosen = self._take_exponentials(slot, keep=exponentials * slots_after // len(slots))
            chosen += self._take_others(slot, keep=others * slots_after // len(slots))
            for node in chosen:
                yield node, slot

    def _take_exponentials(self, slot: int, keep: int) -> list[int]:
        """Each comes after whatever it still waits for."""
        taken = []
        while len(self.exponentials) > keep:
            due = self.exponentials[0]
            missing = self.graph.ancestors[due] & self.pending
            needed = [node for node in self.nodes if contains(missing, node)]
            for node in (*needed, due):
                self._take(node, slot)
                taken.append(node)
        return taken

    def _take_others(self, slot: int, keep: int) -> list[int]:
        """Only those whose operands have arrived."""
        taken = []
        in_flight = set_of(node for node, arrival in self.arrivals.items() if arrival > slot)
        for node in self.others.copy():
            if len(self.others) <= keep:
                break
            if self.graph.ancestors[node] & (self.pending | in_flight):
                continue
            self._take(node, slot)
            taken.append(node)
            if node in self.arrivals:
                in_flight |= set_of([node])
        return taken

    def _take(self, node: int, slot: int) -> None:
        self.pending = without(self.pending, node)
        kind = self.graph.classes[node]
        if kind == TRANS:
            self.exponentials.remove(node)
            self.arrivals[node] = slot + 1
            return
        self.others.remove(node)
        if kind == DS:
            self.arrivals[node] = slot + _CROSSBAR / self.mfma_cycles
