"""Finds the innermost loops in AMDGCN assembly, and the instructions of one trip through each."""

from __future__ import annotations

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

_ENDS = ("s_branch", "s_endpgm", "s_setpc_b64")  # control never falls through these


class Loop(NamedTuple):
    label: str
    line: int  # of the label, counted from 1
    instructions: tuple[str, ...]  # from the label on; where the body branches, the longest way round


def innermost_loops(assembly: str) -> list[Loop]:
    blocks = _blocks(assembly)
    positions = {block.label: position for position, block in enumerate(blocks)}
    successors: list[list[int]] = []
    for position, block in enumerate(blocks):
        opcode, _, target = (block.instructions or ("",))[-1].partition(" ")
        jumps = [positions[target]] if "branch" in opcode and target in positions else []
        successors.append(jumps + [position + 1] * (opcode not in _ENDS and position + 1 < len(blocks)))
    loops = []
    for header, latches in sorted(_back_edges(successors).items()):
        if trip := _longest_trip(header, latches, successors, [len(block.instructions) for block in blocks]):
            loops.append(blocks[header]._replace(instructions=sum((blocks[at].instructions for at in trip), ())))
    return loops


def _blocks(assembly: str) -> list[Loop]:
    """Basic blocks. Labels that only debug information uses start none."""
    starts: list[tuple[str, int, list[str]]] = [("", 0, [])]
    for number, line in enumerate(assembly.partition(".amdgpu_metadata")[0].split("\n"), 1):
        code = " ".join(line.partition(";")[0].split())
        if code.endswith(":"):
            if not code.startswith((".Ltmp", ".Lfunc")):
                starts.append((code[:-1], number, []))
        elif re.match("[a-z]", code):
            starts[-1][2].append(code)
            if code.startswith(("s_cbranch", *_ENDS)):
                starts.append(("", number + 1, []))
    return [Loop(label, line, tuple(instructions)) for label, line, instructions in starts]


def _back_edges(successors: list[list[int]]) -> dict[int, list[int]]:
    """For each block that a depth-first search comes back to, the blocks that it comes back from."""
    latches: dict[int, list[int]] = defaultdict(list)
    seen: set[int] = set()
    for root in range(len(successors)):
        path = {} if root in seen else {root: iter(successors[root])}
        while path:
            seen.add(block := next(reversed(path)))
            following = next(path[block], None)
            if following is None:
                path.popitem()
            elif following in path:
                latches[following].append(block)
            elif following not in seen:
                path[following] = iter(successors[following])
    return latches


def _longest_trip(header: int, latches: list[int], successors: list[list[int]], sizes: list[int]) -> list[int]:
    """Empty if the loop holds another."""
    predecessors: dict[int, list[int]] = {header: []}
    waiting = latches.copy()
    while waiting:
        if (block := waiting.pop()) not in predecessors:
            predecessors[block] = [other for other, following in enumerate(successors) if block in following]
            waiting += predecessors[block]
    try:
        order = list(TopologicalSorter(predecessors).static_order())
    except CycleError:
        return []
    trips = {header: (sizes[header], [header])}
    for block in order:
        if ways := [trips[other] for other in predecessors[block] if other in trips]:
            length, trip = max(ways)
            trips[block] = length + sizes[block], [*trip, block]
    return max(trips[latch] for latch in latches)[1]
