"""Sets of a graph's nodes, as the bits of an integer: {0, 3} is 0b1001. Union is `|`, and intersection `&`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

NodeSet = int


def set_of(nodes: Iterable[int]) -> NodeSet:
    bits = 0
    for node in nodes:
        bits |= 1 << node
    return bits


def contains(nodes: NodeSet, node: int) -> bool:
    return bool(nodes >> node & 1)


def without(nodes: NodeSet, node: int) -> NodeSet:
    return nodes & ~(1 << node)


def lowest(nodes: NodeSet) -> int:
    return (nodes & -nodes).bit_length() - 1


def ancestors_of(predecessors: Sequence[Sequence[int]]) -> list[NodeSet]:
    """Of each node, in a graph whose edges all lead to higher numbers."""
    ancestors: list[NodeSet] = []
    for sources in predecessors:
        found = 0
        for source in sources:
            found |= ancestors[source] | 1 << source
        ancestors.append(found)
    return ancestors
