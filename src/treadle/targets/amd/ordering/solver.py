"""Assigns instructions to groups, by adding edges to their dependence graph.

An instruction joins at most one group of each pipeline. It gets an edge from each member of the groups before that
one, and then an edge to each member of the groups after it. An edge that would close a cycle is left out, and costs 1.
An instruction that joins no group costs n/2 + 1, for n candidates.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.targets.amd.ordering.groups import Group, covered

Flags = NDArray[np.bool_]
LEFT_OUT = -1
EXACT_CUTOFF, MAX_BRANCHES = 32, 2000  # candidates, and choices tried


class Problem(NamedTuple):
    predecessors: Sequence[Sequence[int]]  # of each instruction, all of them earlier
    classes: Sequence[int]  # one bit for each, or 0 if it is to join nothing
    pipelines: Sequence[Sequence[Group]]
    order: Sequence[int] = ()  # in which instructions choose their groups, if not that of the program


class Solution(NamedTuple):
    cost: int
    groups: list[list[int]]  # for each pipeline and each instruction, its group or LEFT_OUT
    ancestors: list[int]  # of each instruction, as bits, with the added edges
    proven: bool  # that no other costs less


def ancestors_of(predecessors: Sequence[Sequence[int]]) -> list[int]:
    found: list[int] = []
    for sources in predecessors:
        bits = 0
        for source in sources:
            bits |= found[source] | 1 << source
        found.append(bits)
    return found


class _Choice(NamedTuple):
    """What follows if an instruction joins a group."""

    missed: int  # edges
    group: int
    row: NDArray[np.uint64]  # its new ancestors
    successors: Flags


@dataclass
class _State:
    reach: NDArray[np.uint64]  # row i has the bits of instruction i and of its ancestors
    groups: NDArray[np.intp]  # by pipeline and instruction
    room: list[NDArray[np.intp]]  # by pipeline and group
    cost: int = 0

    def copy(self) -> _State:
        return _State(self.reach.copy(), self.groups.copy(), [room.copy() for room in self.room], self.cost)

    def flags(self, row: NDArray[np.uint64]) -> Flags:
        return np.unpackbits(row.view(np.uint8), count=len(self.reach), bitorder="little").view(np.bool_)

    def descendants(self, node: int) -> Flags:
        return (self.reach[:, node >> 6] >> np.uint64(node & 63) & np.uint64(1)).astype(np.bool_)

    def choice(self, pipeline: int, node: int, group: int) -> _Choice:
        member = self.groups[pipeline]
        earlier, later = (member >= 0) & (member < group), member > group
        blocked = earlier & self.descendants(node)
        row, wanted = self.reach[node].copy(), earlier & ~blocked
        # The last group's members mostly have the others among their ancestors, so two rounds read few rows.
        for newest in (True, False):
            wanted &= ~self.flags(row)
            if wanted.any():
                chosen = wanted & (member == member[wanted].max()) if newest else wanted
                row |= np.bitwise_or.reduce(self.reach[chosen])
        above = self.flags(row)
        missed = int(np.count_nonzero(blocked) + np.count_nonzero(later & above))
        return _Choice(missed, group, row, later & ~above)

    def join(self, pipeline: int, node: int, choice: _Choice) -> None:
        missed, group, row, successors = choice
        below = self.descendants(node)
        if (successors := successors & ~below).any():
            bits = np.packbits(successors, bitorder="little")
            bits = np.pad(bits, (0, 8 * len(row) - len(bits))).view(np.uint64)
            below |= (self.reach & bits).any(axis=1)
        self.reach[below] |= row
        self.groups[pipeline, node] = group
        self.room[pipeline][group] -= 1
        self.cost += missed

    def least_costs(self, pipeline: int, node: int) -> NDArray[np.intp]:
        """For each group, the edges that are sure to be missed. While none has been, that is all of them."""
        member, count = self.groups[pipeline], len(self.room[pipeline])
        below, above = (
            np.bincount(member[flags & (member >= 0)], minlength=count)
            for flags in (self.descendants(node), self.flags(self.reach[node]))
        )
        costs: NDArray[np.intp] = below.cumsum() - below + above.sum() - above.cumsum()
        return costs


class _Solver:
    def __init__(self, problem: Problem) -> None:
        count = len(problem.classes)
        size = 8 * -(-count // 64)
        rows = (
            (bits | 1 << node).to_bytes(size, "little") for node, bits in enumerate(ancestors_of(problem.predecessors))
        )
        self.start = _State(
            np.frombuffer(b"".join(rows), np.uint64).reshape(count, size // 8),
            np.full((len(problem.pipelines), count), LEFT_OUT),
            [np.array([group.size for group in groups], np.intp) for groups in problem.pipelines],
        )
        self.candidates: list[tuple[int, int, Flags]] = []
        for pipeline, groups in enumerate(problem.pipelines):
            masks = np.array([covered(group.mask) for group in groups], np.intp)
            limits = np.array([count if group.above is None else group.above for group in groups], np.intp)
            for node in problem.order or range(count):
                if (fits := (masks & problem.classes[node] != 0) & (limits > node)).any():
                    self.candidates.append((pipeline, node, fits))
        self.penalty = len(self.candidates) // 2 + 1

    def greedy(self) -> _State:
        """Each instruction in turn takes the cheapest group that has room, and the earliest of equals."""
        state = self.start.copy()
        for pipeline, node, fits in self.candidates:
            open_groups = np.flatnonzero(fits & (state.room[pipeline] > 0))
            if not len(open_groups):
                state.cost += self.penalty
                continue
            bounds = state.least_costs(pipeline, node)
            likely = map(int, open_groups[bounds[open_groups].argsort(kind="stable")])
            best = state.choice(pipeline, node, next(likely))
            for group in likely:
                if (bounds[group], group) > best[:2]:
                    break
                best = min(best, state.choice(pipeline, node, group), key=lambda choice: choice[:2])
            state.join(pipeline, node, best)
        return state

    def _choices(self, state: _State, depth: int, cheapest_first: bool) -> Iterator[tuple[int, _Choice | None]]:
        """Each with its cost. None leaves the instruction out."""
        pipeline, node, fits = self.candidates[depth]
        groups = map(int, np.flatnonzero(fits & (state.room[pipeline] > 0)))
        joining = (state.choice(pipeline, node, group) for group in groups)
        choices = [*((choice.missed, choice) for choice in joining), (self.penalty, None)]
        return iter(sorted(choices, key=lambda choice: choice[0]) if cheapest_first else choices)

    def exact(self, best: _State, most_branches: int | None, cheapest_first: bool) -> tuple[_State, bool]:
        """Branch and bound, from the cost of `best`. Also says whether the search came to its end."""
        path, branches = [(self.start, self._choices(self.start, 0, cheapest_first))], 0
        while path and best.cost:
            parent, choices = path[-1]
            choice = next((choice for choice in choices if parent.cost + choice[0] < best.cost), None)
            if choice is None:
                path.pop()
                continue
            if branches == most_branches:
                return best, False
            state, branches = parent.copy(), branches + 1
            if choice[1] is None:
                state.cost += self.penalty
            else:
                state.join(*self.candidates[len(path) - 1][:2], choice[1])
            if len(path) == len(self.candidates):
                best = state
            else:
                path.append((state, self._choices(state, len(path), cheapest_first)))
        return best, True


def solve(
    problem: Problem, cutoff: int = EXACT_CUTOFF, most_branches: int | None = MAX_BRANCHES, cheapest_first: bool = True
) -> Solution:
    """Greedily; and then exactly, if that has a cost and there are at most `cutoff` candidates."""
    solver = _Solver(problem)
    best = solver.greedy()
    proven = not best.cost
    if not proven and len(solver.candidates) <= cutoff:
        best, proven = solver.exact(best, most_branches, cheapest_first)
    ancestors = [int.from_bytes(row.tobytes(), "little") ^ 1 << node for node, row in enumerate(best.reach)]
    return Solution(best.cost, best.groups.tolist(), ancestors, proven)
