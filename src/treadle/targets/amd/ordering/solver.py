"""Assigns instructions to groups, by adding edges to their dependence graph.

A pipeline is a list of groups that should run in order, and an instruction joins at most one group of each pipeline. It
gets an edge from each member of the groups before that one, and then an edge to each member of the groups after it. An
edge that would close a cycle is missed, and costs 1. Joining no group costs n/2 + 1, for n candidates.

    a = read        groups: [read 1, MFMA 1, read 1, MFMA 1]
    b = read
    x = mfma a      a joins group 0, and b group 2. x joins group 1, which adds the edge x -> b, and y joins group 3.
    y = mfma b      The only order left is a, x, b, y, at no cost.

If x and y both used b, then x would take group 3, where it misses nothing, and leave group 1 to y. The edge y -> b
would close a cycle, so that solution costs 1.

The graph is kept as its transitive closure, a matrix of bits, so that a test for a cycle reads one bit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.abi.options import Options
from treadle.targets.amd.ordering.groups import Group, covered
from treadle.targets.amd.ordering.node_sets import NodeSet, ancestors_of, without

Flags = NDArray[np.bool_]  # one for each instruction, or for each group
Row = NDArray[np.uint64]  # a bit for each instruction
LEFT_OUT = -1


class Problem(NamedTuple):
    predecessors: Sequence[Sequence[int]]  # of each instruction, all of them earlier
    classes: Sequence[int]  # one bit for each, or 0 if it is to join nothing
    pipelines: Sequence[Sequence[Group]]
    order: Sequence[int] = ()  # in which instructions choose their groups, if not that of the program


class Solution(NamedTuple):
    cost: int
    groups: list[list[int]]  # for each pipeline and each instruction, its group or LEFT_OUT
    ancestors: list[NodeSet]  # of each instruction, with the added edges
    proven: bool  # that no other costs less
    greedy_cost: int
    candidates: int
    branches: int | None  # that the exact search tried, if there was one


class _Candidate(NamedTuple):
    """An instruction that some group of a pipeline could take."""

    pipeline: int
    node: int
    fits: Flags  # by group


class _Choice(NamedTuple):
    """What follows if a candidate joins a group."""

    missed: int  # edges
    group: int
    ancestors: Row  # the candidate's, with itself
    successors: Flags  # the members of later groups that get an edge from it

    @property
    def rank(self) -> tuple[int, int]:
        """The cheaper choice is better, and of equals the earlier group."""
        return self.missed, self.group


@dataclass
class _State:
    """The choices so far."""

    reach: NDArray[np.uint64]  # row i has the bits of instruction i and of its ancestors
    groups: NDArray[np.intp]  # by pipeline and instruction
    room: list[NDArray[np.intp]]  # by pipeline and group
    cost: int = 0

    def copy(self) -> _State:
        return _State(self.reach.copy(), self.groups.copy(), [room.copy() for room in self.room], self.cost)

    def as_flags(self, row: Row) -> Flags:
        return np.unpackbits(row.view(np.uint8), count=len(self.reach), bitorder="little").view(np.bool_)

    def as_row(self, flags: Flags) -> Row:
        row: Row = np.zeros_like(self.reach[0])
        packed = np.packbits(flags, bitorder="little")
        row.view(np.uint8)[: len(packed)] = packed
        return row

    def descendants(self, node: int) -> Flags:
        """With `node` itself. They are a column of the matrix."""
        word, bit = divmod(node, 64)
        return (self.reach[:, word] & np.uint64(1 << bit)).astype(np.bool_)

    def open_groups(self, candidate: _Candidate) -> NDArray[np.intp]:
        return np.flatnonzero(candidate.fits & (self.room[candidate.pipeline] > 0))

    def choice(self, candidate: _Candidate, group: int) -> _Choice:
        group_of = self.groups[candidate.pipeline]
        earlier = (group_of != LEFT_OUT) & (group_of < group)
        later = group_of > group
        cannot_precede = earlier & self.descendants(candidate.node)
        ancestors = self._with_predecessors(candidate.node, earlier & ~cannot_precede, group_of)
        is_ancestor = self.as_flags(ancestors)
        cannot_follow = later & is_ancestor
        missed = np.count_nonzero(cannot_precede) + np.count_nonzero(cannot_follow)
        return _Choice(int(missed), group, ancestors, later & ~is_ancestor)

    def _with_predecessors(self, node: int, predecessors: Flags, group_of: NDArray[np.intp]) -> Row:
        """The row that `node` would have with an edge from each of these."""
        row: Row = self.reach[node].copy()
        missing = predecessors & ~self.as_flags(row)
        if not missing.any():
            return row
        # The last group's members mostly have the others among their ancestors. Taking them first reads few rows.
        in_last_group = missing & (group_of == group_of[missing].max())
        row |= np.bitwise_or.reduce(self.reach[in_last_group])
        missing &= ~self.as_flags(row)
        if missing.any():
            row |= np.bitwise_or.reduce(self.reach[missing])
        return row

    def join(self, candidate: _Candidate, choice: _Choice) -> None:
        descendants = self.descendants(candidate.node)
        new_successors = choice.successors & ~descendants
        if new_successors.any():
            descendants |= (self.reach & self.as_row(new_successors)).any(axis=1)
        self.reach[descendants] |= choice.ancestors
        self.groups[candidate.pipeline, candidate.node] = choice.group
        self.room[candidate.pipeline][choice.group] -= 1
        self.cost += choice.missed

    def lower_bounds(self, candidate: _Candidate) -> NDArray[np.intp]:
        """For each group, the edges that are sure to be missed. While none has been, that is all of them."""
        group_of = self.groups[candidate.pipeline]
        is_member = group_of != LEFT_OUT

        def count_by_group(flags: Flags) -> NDArray[np.intp]:
            return np.bincount(group_of[flags & is_member], minlength=len(candidate.fits))

        descendants = count_by_group(self.descendants(candidate.node))
        ancestors = count_by_group(self.as_flags(self.reach[candidate.node]))
        descendants_in_earlier_groups = descendants.cumsum() - descendants
        ancestors_in_later_groups = ancestors.sum() - ancestors.cumsum()
        bounds: NDArray[np.intp] = descendants_in_earlier_groups + ancestors_in_later_groups
        return bounds


def _initial_state(problem: Problem) -> _State:
    count = len(problem.classes)
    words = (count + 63) // 64
    rows = []
    for node, ancestors in enumerate(ancestors_of(problem.predecessors)):
        rows.append((ancestors | 1 << node).to_bytes(8 * words, "little"))
    reach = np.frombuffer(b"".join(rows), np.uint64).reshape(count, words)
    room = []
    for groups in problem.pipelines:
        room.append(np.array([group.size for group in groups], np.intp))
    return _State(reach, np.full((len(problem.pipelines), count), LEFT_OUT), room)


def _candidates(problem: Problem) -> Iterator[_Candidate]:
    count = len(problem.classes)
    for pipeline, groups in enumerate(problem.pipelines):
        masks = np.array([covered(group.mask) for group in groups], np.intp)
        limits = np.array([count if group.above is None else group.above for group in groups], np.intp)
        for node in problem.order or range(count):
            takes_class = (masks & problem.classes[node]) != 0
            fits = takes_class & (node < limits)
            if fits.any():
                yield _Candidate(pipeline, node, fits)


def _best_choice(state: _State, candidate: _Candidate) -> _Choice | None:
    """Groups are tried in the order of their lower bounds, until none of the rest can be better."""
    groups = state.open_groups(candidate)
    if not len(groups):
        return None
    bounds = state.lower_bounds(candidate)
    by_bound = map(int, groups[bounds[groups].argsort(kind="stable")])
    best = state.choice(candidate, next(by_bound))
    for group in by_bound:
        if (bounds[group], group) > best.rank:
            break
        choice = state.choice(candidate, group)
        if choice.rank < best.rank:
            best = choice
    return best


class _Solver:
    """Throughout, a choice of None leaves the candidate out."""

    def __init__(self, problem: Problem) -> None:
        self.start = _initial_state(problem)
        self.candidates = list(_candidates(problem))
        self.penalty = len(self.candidates) // 2 + 1

    def _cost(self, choice: _Choice | None) -> int:
        return self.penalty if choice is None else choice.missed

    def _apply(self, state: _State, candidate: _Candidate, choice: _Choice | None) -> None:
        if choice is None:
            state.cost += self.penalty
        else:
            state.join(candidate, choice)

    def greedy(self) -> _State:
        """Each candidate in turn takes the best group that has room."""
        state = self.start.copy()
        for candidate in self.candidates:
            self._apply(state, candidate, _best_choice(state, candidate))
        return state

    def _choices(self, state: _State, candidate: _Candidate, cheapest_first: bool) -> Iterator[_Choice | None]:
        joining = [state.choice(candidate, int(group)) for group in state.open_groups(candidate)]
        choices = [*joining, None]
        if cheapest_first:
            choices.sort(key=self._cost)
        return iter(choices)

    def exact(self, best: _State, max_branches: int, cheapest_first: bool) -> tuple[_State, bool, int]:
        """Branch and bound, from the cost of `best`. Also says whether it came to its end, and after how many."""
        # Entry i is the state before candidate i, and the choices for it that are still to be tried.
        path = [(self.start, self._choices(self.start, self.candidates[0], cheapest_first))]
        branches = 0
        while path and best.cost:
            depth = len(path) - 1
            parent, choices = path[depth]
            for choice in choices:
                if parent.cost + self._cost(choice) < best.cost:
                    break
            else:
                path.pop()
                continue
            if max_branches and branches == max_branches:
                return best, False, branches
            branches += 1
            state = parent.copy()
            self._apply(state, self.candidates[depth], choice)
            if depth + 1 == len(self.candidates):
                best = state
            else:
                path.append((state, self._choices(state, self.candidates[depth + 1], cheapest_first)))
        return best, True, branches


def solve(problem: Problem, options: Options) -> Solution:
    """Greedily; and then exactly, if that has a cost and the candidates are few enough."""
    solver = _Solver(problem)
    best = greedy = solver.greedy()
    proven, branches = greedy.cost == 0, None
    if not proven and len(solver.candidates) <= options.solver_cutoff:
        best, proven, branches = solver.exact(greedy, options.solver_max_branches, options.solver_cheapest_first)
    rows = [int.from_bytes(row.tobytes(), "little") for row in best.reach]
    ancestors = [without(row, node) for node, row in enumerate(rows)]
    return Solution(best.cost, best.groups.tolist(), ancestors, proven, greedy.cost, len(solver.candidates), branches)
