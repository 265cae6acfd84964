"""The recipe for loops in which one dot feeds another.

The MFMAs are a backbone, dot by dot, and slot s is the gap before MFMA s. Reads from the LDS stand a fixed time
before their use, and barriers as late as those allow. Writes and loads follow their barrier. The exponentials, and
apart from them the other vector instructions, are spread evenly over the first dot that they do not depend on.
"""

from __future__ import annotations

from itertools import groupby

from treadle.targets.amd.ordering.graph import Graph
from treadle.targets.amd.ordering.groups import DS, DS_READ, DS_WRITE, MFMA, TRANS, VALU, VMEM_READ, VMEM_WRITE

# In cycles of the matrix core.
_READ_AHEAD, _BEFORE_BARRIER, _BETWEEN_READS, _BETWEEN_REFILLS, _CROSSBAR = 128, 64, 16, 32, 64
_REFILLS = DS_WRITE | VMEM_READ | VMEM_WRITE


def interleaved(graph: Graph, mfma_cycles: int) -> list[int]:
    """The instructions that the recipe places, in its order."""
    return _Interleaver(graph, mfma_cycles).run()


class _Interleaver:
    def __init__(self, graph: Graph, mfma_cycles: int) -> None:
        self.graph, self.cycles = graph, mfma_cycles
        self.backbone = sorted(graph.of_class(MFMA), key=lambda node: graph.ops[node].attrs["of_dot"])
        # An instruction's slot has a fraction, which orders it within that gap. The MFMA itself comes last.
        self.slots: dict[int, float] = {node: slot + 0.999 for slot, node in enumerate(self.backbone)}
        self.latest = self._deadlines()

    def run(self) -> list[int]:
        self._place_accesses()
        vector = self._vector_instructions()
        start = 0
        for _, members in groupby(self.backbone, lambda node: self.graph.ops[node].attrs["of_dot"]):
            end = start + len(list(members))
            unfinished = sum(1 << node for node in self.backbone[start:])
            free = [n for n in vector if not self.graph.ancestors[n] & unfinished and self.latest[n] >= end - 1]
            self._spread([node for node in free if node not in self.slots], start, end)
            start = end
        return sorted(self.slots, key=self.slots.__getitem__)

    def _lead(self, source: int, node: int) -> float:
        """By how many slots `source` should come before `node`, for an access to the LDS to be over by then."""
        graph = self.graph
        if not graph.classes[source] & (DS_READ | DS_WRITE):
            return 0
        if graph.ops[node].opcode == "sync":
            return _BEFORE_BARRIER / self.cycles
        return _READ_AHEAD / self.cycles if source in graph.sources[node] else 0

    def _deadlines(self) -> list[float]:
        """The last slot in which each instruction holds up no MFMA."""
        graph, next_read = self.graph, float(len(self.backbone))
        latest = [next_read] * len(graph.ops)
        for _ in range(2):  # the second time, with the reads kept apart
            for node in reversed(range(len(latest))):
                latest[node] = int(self.slots[node]) if node in self.slots else latest[node]
                for source in graph.predecessors[node]:
                    latest[source] = min(latest[source], latest[node] - self._lead(source, node))
            next_read = len(self.backbone)
            for node in sorted(graph.of_class(DS_READ), key=lambda node: (latest[node], node), reverse=True):
                next_read = latest[node] = min(latest[node], next_read - _BETWEEN_READS / self.cycles)
        return latest

    def _place_accesses(self) -> None:
        graph, times, refilled = self.graph, dict(self.slots), -1.0
        for node, kind in enumerate(graph.classes):
            if kind == MFMA:
                continue
            time = max((times[source] for source in graph.predecessors[node]), default=-len(times))
            if kind == DS_READ or graph.ops[node].opcode == "sync":
                time = max(time, self.latest[node])
            elif kind & _REFILLS:
                spaced = max(time, refilled) + _BETWEEN_REFILLS / self.cycles
                time = refilled = max(time, min(spaced, self.latest[node]))
            times[node] = time
            if kind & (DS_READ | _REFILLS):
                self.slots[node] = time

    def _vector_instructions(self) -> list[int]:
        """All but those that only prepare an access, and so belong just before it."""
        graph = self.graph
        preparing = set(graph.of_class(DS_READ | _REFILLS))
        for node in reversed(range(len(graph.ops))):
            if node in preparing and graph.classes[node] != MFMA:
                preparing.update(graph.sources[node])
        return [node for node in graph.of_class(VALU | TRANS | DS) if node not in preparing]

    def _spread(self, nodes: list[int], start: int, end: int) -> None:
        """Give each of these slots an equal share of the exponentials, and of the other `nodes` that are ready."""
        graph = self.graph
        exponentials = [node for node in nodes if graph.classes[node] == TRANS]
        exponentials.sort(key=lambda node: -len(graph.uses(graph.ops[node].results)))  # a row's factor frees most work
        others = [node for node in nodes if graph.classes[node] != TRANS]
        counts, pending = (len(exponentials), len(others)), sum(1 << node for node in nodes)
        arrivals: dict[int, float] = {}  # of the results that the next instruction would have to wait for

        def place(node: int, slot: int) -> None:
            nonlocal pending
            (exponentials if graph.classes[node] == TRANS else others).remove(node)
            self.slots[node], pending = slot + 0.5, pending ^ 1 << node
            if graph.classes[node] != VALU:
                arrivals[node] = slot + (_CROSSBAR / self.cycles if graph.classes[node] == DS else 1)

        for slot in range(start, end):
            left = [count * (end - slot - 1) // (end - start) for count in counts]
            while len(exponentials) > left[0]:
                due = exponentials[0]
                for node in [*(node for node in nodes if (graph.ancestors[due] & pending) >> node & 1), due]:
                    place(node, slot)
            under_way = sum(1 << node for node, arrival in arrivals.items() if arrival > slot)
            for node in others.copy():
                if len(others) > left[1] and not graph.ancestors[node] & (pending | under_way):
                    place(node, slot)
                    under_way |= (node in arrivals) << node
