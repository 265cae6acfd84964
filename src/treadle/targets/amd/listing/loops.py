"""Finds the innermost loops in AMDGCN assembly, and the instructions of one trip through each."""

from __future__ import annotations

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from treadle.targets.amd.listing.blocks import BasicBlock, basic_blocks, predecessors_of

_Edges = dict[BasicBlock, list[BasicBlock]]


class Loop(NamedTuple):
    label: str
    line: int  # of the label, counted from 1
    instructions: tuple[str, ...]  # from the label on; where the body branches, the longest way round
    lines: tuple[int, ...]  # of those


def innermost_loops(assembly: str) -> list[Loop]:
    blocks = basic_blocks(assembly)
    predecessors, latches = predecessors_of(blocks), _back_edges(blocks)
    loops = []
    for header in blocks:
        if header in latches and (trip := _longest_trip(header, latches[header], predecessors)):
            instructions = tuple(text for block in trip for text in block.instructions)
            lines = tuple(line for block in trip for line in block.lines)
            loops.append(Loop(header.label, header.line, instructions, lines))
    return loops


def _back_edges(blocks: list[BasicBlock]) -> _Edges:
    """For each block that a depth-first search comes back to, the blocks that it comes back from."""
    latches: _Edges = defaultdict(list)
    seen: set[BasicBlock] = set()
    for root in blocks:
        if root in seen:
            continue
        path = {root: iter(root.successors)}  # each block with the successors that are still to be searched
        while path:
            block = next(reversed(path))
            seen.add(block)
            following = next(path[block], None)
            if following is None:
                path.popitem()
            elif following in path:
                latches[following].append(block)
            elif following not in seen:
                path[following] = iter(following.successors)
    return latches


def _longest_trip(header: BasicBlock, latches: list[BasicBlock], predecessors: _Edges) -> list[BasicBlock]:
    """Empty if the loop holds another."""
    body: _Edges = {header: []}
    waiting = latches.copy()
    while waiting:
        block = waiting.pop()
        if block not in body:
            body[block] = predecessors[block]
            waiting += predecessors[block]
    try:
        order = list(TopologicalSorter(body).static_order())
    except CycleError:
        return []
    trips = {header: [header]}
    for block in order:
        if ways := [trips[other] for other in body[block] if other in trips]:
            trips[block] = [*max(ways, key=_length), block]
    return max((trips[latch] for latch in latches if latch in trips), key=_length)


def _length(path: list[BasicBlock]) -> int:
    return sum(len(block.instructions) for block in path)
