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
from treadle.targets.amd.ordering.solver import ancestors_of

_CLASSES = {
    "load_global": VMEM_READ, "store_global": VMEM_WRITE, "atomic_global": VMEM_WRITE, "load_shared": DS_READ,
    "store_shared": DS_WRITE, "add_shared": DS_WRITE, "exp2": TRANS,
    **dict.fromkeys(("const", "bitcast", "copy", "unpack", "directive", "sync", "warp_sync", "if", "for", "while"), 0),
}  # fmt: skip
_TRANSCENDENTAL = ("log", "log2", "sqrt", "rsqrt")
_FENCES = ("sync", "warp_sync", "native_effect", "atomic_global")


def class_of(op: Op, is_uniform: Callable[[Value], bool]) -> int:
    """0 for what is no instruction, or none that a group can hold."""
    if op.opcode in _CLASSES:
        return _CLASSES[op.opcode]
    if "mfma" in op.attrs or op.attrs.get("crossbar"):
        return MFMA if "mfma" in op.attrs else DS
    if op.attrs.get("free") or (op.opcode == "pack" and op.operands[0].dtype.bits >= 32):
        return 0
    if op.opcode in _TRANSCENDENTAL and op.result.dtype.bits == 32:
        return TRANS
    return SALU if op.results and all(map(is_uniform, op.results)) else VALU


def _touches(op: Op) -> dict[object, bool]:
    """The places that `op` and the ops inside it access, and whether they write there."""
    places: dict[object, bool] = {}
    for inner in op.walk():
        if inner.opcode in _FENCES or inner.attrs.get("volatile"):
            return {"global": True, "shared": True}
        action, _, space = inner.opcode.partition("_")
        if space in ("global", "shared"):
            places[space] = places.get(space, False) or action != "load"
    return places


class Graph:
    """Nodes are positions in `ops`, and every edge points forward."""

    def __init__(self, block: Block, is_uniform: Callable[[Value], bool]) -> None:
        self.block, self.ops = block, block.ops[:-1]
        self.classes = [class_of(op, is_uniform) for op in self.ops]
        self.users: dict[Value, list[int]] = defaultdict(list)
        self.carried = dict(zip(block.yielded, block.args[1:], strict=False))
        self.sources: list[list[int]] = []  # by values alone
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
        for node in self.of_class(VMEM_READ):
            # A load that began before its old value's last use would need a copy at the loop's end, and so a wait.
            self.predecessors[node] += (u for u in self.uses_in_next_trip(node) if u < node and self.classes[u] == VALU)

    def _order_accesses(self) -> None:
        # Safe because nothing is assumed of addresses: only two loads ever change places within global memory or the
        # LDS, and nothing in either passes a barrier, a fence, an atomic, a volatile load, a trap or impure assembly.
        # All else is pure (test_no_order_moves_a_load_past_the_store_that_feeds_it).
        writer: dict[object, int] = {}
        readers: dict[object, list[int]] = defaultdict(list)
        for node, op in enumerate(self.ops):
            for place, writes in _touches(op).items():
                self.predecessors[node] += [writer[place]] if place in writer else []
                if writes:
                    self.predecessors[node] += readers.pop(place, ())
                    writer[place] = node
                else:
                    readers[place].append(node)

    def _order_around_barriers(self) -> None:
        for barrier, op in enumerate(self.ops):
            if op.attrs.get("kind") == "sched_barrier":
                free = covered(op.attrs["mask"])
                for node, kind in enumerate(self.classes):
                    if node != barrier and not kind & free and (kind or not free):
                        self.predecessors[max(node, barrier)].append(min(node, barrier))

    @cached_property
    def ancestors(self) -> list[int]:
        return ancestors_of(self.predecessors)

    def of_class(self, mask: int) -> list[int]:
        return [node for node, kind in enumerate(self.classes) if kind & mask]

    def uses(self, values: Iterable[Value], through: int = 0) -> set[int]:
        """The instructions that take `values`, directly or through those of the classes `through`."""
        found, work = set(), [user for value in values for user in self.users.get(value, ())]
        while work:
            if (node := work.pop()) not in found:
                found.add(node)
                if not self.classes[node] & ~through:
                    work += (user for value in self.ops[node].results for user in self.users.get(value, ()))
        return {node for node in found if self.classes[node] & ~through}

    def uses_in_next_trip(self, node: int, through: int = 0) -> set[int]:
        return self.uses((self.carried[value] for value in self.ops[node].results if value in self.carried), through)


def linearised(ancestors: Sequence[int], anchors: Iterable[int]) -> list[int]:
    """All nodes in a legal order: `anchors` in theirs as far as can be, and each other node as late as they let it."""
    order, waiting = [], (1 << len(ancestors)) - 1
    for anchor in (*anchors, *range(len(ancestors))):
        stack = [anchor] * (waiting >> anchor & 1)
        while stack:
            if missing := ancestors[stack[-1]] & waiting:
                stack.append((missing & -missing).bit_length() - 1)
            else:
                waiting ^= 1 << stack[-1]
                order.append(stack.pop())
    return order
