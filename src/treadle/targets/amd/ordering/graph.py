"""The dependence graph of one block of thread IR, with the class of the instruction that each op becomes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from treadle.ir import Block, Op, Value
from treadle.targets.amd.ordering.groups import (
    DS,
    DS_READ,
    DS_WRITE,
    MFMA,
    SALU,
    TRANS,
    VALU,
    VMEM_READ,
    VMEM_WRITE,
    covered,
)
from treadle.targets.amd.ordering.node_sets import NodeSet, ancestors_of, contains, lowest, set_of, without

_CLASSES = {
    "load_global": VMEM_READ,
    "copy_global": VMEM_READ,
    "store_global": VMEM_WRITE,
    "atomic_global": VMEM_WRITE,
    "load_shared": DS_READ,
    "store_shared": DS_WRITE,
    "add_shared": DS_WRITE,
    "exp2": TRANS,
    **dict.fromkeys(("const", "bitcast", "copy", "unpack", "directive", "sync", "warp_sync", "if", "for", "while"), 0),
}
_TRANSCENDENTAL = ("log", "log2", "sqrt", "rsqrt")
_FENCES = ("sync", "warp_sync", "native_effect", "atomic_global")


def class_of(op: Op, is_uniform: Callable[[Value], bool]) -> int:
    """0 for what is no instruction, or none that a group can hold."""
    if op.opcode in _CLASSES:
        return _CLASSES[op.opcode]
    if "mfma" in op.attrs:
        return MFMA
    if op.attrs.get("crossbar"):
        return DS
    if op.attrs.get("free") or (op.opcode == "pack" and op.operands[0].dtype.bits >= 32):
        return 0
    if op.opcode in _TRANSCENDENTAL and op.result.dtype.bits == 32:
        return TRANS
    return SALU if op.results and all(map(is_uniform, op.results)) else VALU


def _spaces_of(op: Op) -> dict[str, bool]:
    """The memory spaces that `op` and the ops inside it access, and whether they write there."""
    spaces: dict[str, bool] = {}
    for inner in op.walk():
        if inner.opcode in _FENCES or inner.attrs.get("volatile"):
            return {"global": True, "shared": True}
        action, _, space = inner.opcode.partition("_")
        if space in ("global", "shared"):
            spaces[space] = spaces.get(space, False) or action not in ("load", "copy")
    return spaces


class Graph:
    """Nodes are positions in `ops`, and every edge points forward."""

    def __init__(self, block: Block, is_uniform: Callable[[Value], bool]) -> None:
        self.ops = block.ops[:-1]
        self.classes = [class_of(op, is_uniform) for op in self.ops]
        self.users: dict[Value, list[int]] = defaultdict(list)
        self.carried = dict(zip(block.yielded, block.args[1:], strict=False))  # what a value is in the next trip
        self.sources: list[list[int]] = []  # the predecessors whose results a node takes
        makers: dict[Value, int] = {}
        for node, op in enumerate(self.ops):
            inputs = op.inputs()
            self.sources.append(list({makers[value] for value in inputs if value in makers}))
            for value in inputs:
                self.users[value].append(node)
            makers.update(dict.fromkeys(op.results, node))
        self.predecessors = [sources.copy() for sources in self.sources]
        self._order_accesses()
        self._order_around_barriers()
        self._order_loads_after_old_uses()

    def _order_accesses(self) -> None:
        # Safe because nothing is assumed of addresses: only two loads ever change places within global memory or the
        # LDS, and nothing in either passes a barrier, a fence, an atomic, a volatile load, a trap or impure assembly.
        # A barrier stands between a copy into the LDS and any access there that could meet it.
        # All else is pure (test_no_order_moves_a_load_past_the_store_that_feeds_it).
        last_write: dict[str, int] = {}
        reads_since: dict[str, list[int]] = defaultdict(list)
        for node, op in enumerate(self.ops):
            for space, writes in _spaces_of(op).items():
                if space in last_write:
                    self.predecessors[node].append(last_write[space])
                if writes:
                    self.predecessors[node] += reads_since.pop(space, ())
                    last_write[space] = node
                else:
                    reads_since[space].append(node)

    def _order_around_barriers(self) -> None:
        for barrier, op in enumerate(self.ops):
            if op.attrs.get("kind") != "sched_barrier":
                continue
            crossing = covered(op.attrs["mask"])
            for node, kind in enumerate(self.classes):
                may_cross = kind & crossing if kind else crossing  # an op of no class crosses if any other may
                if node != barrier and not may_cross:
                    earlier, later = sorted((node, barrier))
                    self.predecessors[later].append(earlier)

    def _order_loads_after_old_uses(self) -> None:
        """A load that began before its old value's last use would need a copy at the loop's end, and so a wait."""
        for load in self.of_class(VMEM_READ):
            for user in self.uses_in_next_trip(load):
                if user < load and self.classes[user] == VALU:
                    self.predecessors[load].append(user)

    @cached_property
    def ancestors(self) -> list[NodeSet]:
        return ancestors_of(self.predecessors)

    def of_class(self, mask: int) -> list[int]:
        return [node for node, kind in enumerate(self.classes) if kind & mask]

    def uses(self, values: Iterable[Value], through: int = 0) -> set[int]:
        """The instructions that take `values`, directly or through those of the classes `through`."""
        found = set()
        seen = set()
        work = list(values)
        while work:
            for node in self.users.get(work.pop(), ()):
                if node in seen:
                    continue
                seen.add(node)
                if self.classes[node] & ~through:
                    found.add(node)
                else:
                    work += self.ops[node].results
        return found

    def uses_in_next_trip(self, node: int, through: int = 0) -> set[int]:
        arguments = [self.carried[value] for value in self.ops[node].results if value in self.carried]
        return self.uses(arguments, through)


def linearised(ancestors: Sequence[NodeSet], anchors: Iterable[int]) -> list[int]:
    """All nodes in a legal order: `anchors` in theirs as far as can be, and each other node as late as they let it.

    With the edges 0 -> 3 and 1 -> 2, the anchors [2, 3] give [1, 2, 0, 3].
    """
    nodes = range(len(ancestors))
    waiting = set_of(nodes)
    order = []
    for anchor in (*anchors, *nodes):
        if not contains(waiting, anchor):
            continue
        stack = [anchor]
        while stack:
            missing = ancestors[stack[-1]] & waiting
            if missing:
                stack.append(lowest(missing))
            else:
                node = stack.pop()
                waiting = without(waiting, node)
                order.append(node)
    return order
