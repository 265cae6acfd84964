"""Small questions about a function that many passes ask."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from treadle.ir import OPCODES, Block, Effect, Op, Value, effect_of
from treadle.ir.opcodes import CONTROL, LOOPS
from treadle.passes.dead_code import carried_values

ACCESSES = ("load", "store", "atomic")
_REARRANGING = frozenset(("const", "arange", "broadcast", "reshape", "permute", "sample"))
_DEEPEST_CHAIN = 40  # longer chains (a random-number generator, say) are worth keeping in registers


def blocks_in(block: Block) -> Iterator[Block]:
    """`block` and all blocks inside it, inner ones first, so that a pass may rewrite each as it comes."""
    for op in block.ops:
        for inner in op.blocks:
            yield from blocks_in(inner)
    yield block


def users_in(block: Block) -> dict[Value, list[Op]]:
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in block.walk():
        for value in op.operands:
            users[value].append(op)
    return users


def nesting_in(block: Block, around: tuple[Op, ...] = ()) -> dict[Op, tuple[Op, ...]]:
    """For every op, in source order, the ops that it is inside, outermost first."""
    nesting = {}
    for op in block.ops:
        nesting[op] = around
        for inner in op.blocks:
            nesting.update(nesting_in(inner, (*around, op)))
    return nesting


def behind(value: Value, *opcodes: str) -> Value:
    """What `value` is made from by a chain of these ops."""
    while op := value.made_by(*opcodes):
        value = op.operands[0]
    return value


def acquires(op: Op) -> bool:
    return op.attrs.get("sem") in ("acquire", "acq_rel")


def releases(op: Op) -> bool:
    return op.attrs.get("sem") in ("release", "acq_rel")


def holds_dot(op: Op) -> bool:
    return any(inner.opcode in ("dot", "dot_start") for inner in op.walk())


def is_innermost_loop(op: Op) -> bool:
    return op.opcode in LOOPS and not any(inner.opcode in LOOPS for block in op.blocks for inner in block.walk())


def deciders_of(op: Op) -> list[Value]:
    """The values that say whether, and how often, the blocks of a control-flow op run."""
    return op.blocks[0].yielded if op.opcode == "while" else op.operands[:3]


def is_arithmetic(op: Op) -> bool:
    """Whether each element of `op`'s one result follows from the matching element of each operand, and no more."""
    return op.opcode in _REARRANGING or (OPCODES[op.opcode].elementwise and op.opcode not in ("inline_asm", "map"))


def index_tiles(block: Block) -> set[Value]:
    """The tiles that are functions of their coordinates and of scalars.

    They get no layout and no registers: each user computes the elements that it needs, where it needs them.
    """
    depths: dict[Value, int] = {}
    for op in block.walk():
        if is_arithmetic(op) and op.result.shape:
            depth = 1 + max((depths.get(value, _DEEPEST_CHAIN) for value in op.operands if value.shape), default=0)
            if depth <= _DEEPEST_CHAIN or (op.opcode == "sample" and op.operands[0] in depths):
                depths[op.result] = depth
    return set(depths)


class Flow:
    """Follows values backward, through control flow too."""

    def __init__(self, body: Block) -> None:
        self.params = body.args
        self._sources: dict[Value, list[Value]] = {}
        self._deciders: dict[Value, list[Value]] = {}
        for op in body.walk():
            if op.opcode in CONTROL:
                deciders = deciders_of(op)
                if op.opcode == "for":
                    self._sources[op.blocks[0].args[0]] = deciders
                for index in range(len(op.results)):
                    same, sources = carried_values(op, index)
                    self._sources.update(dict.fromkeys(same, sources))
                    self._deciders[op.results[index]] = deciders

    def sources(self, value: Value) -> list[Value]:
        return self._sources.get(value) or (value.op.inputs() if value.op else [])

    def upstream(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that they depend on."""
        seen, work = set(), list(values)
        while work:
            value = work.pop()
            if value not in seen:
                seen.add(value)
                work += self.sources(value)
                work += self._deciders.get(value, ())
        return seen

    def roots(self, pointer: Value) -> frozenset[int] | None:
        """The positions of the parameters that `pointer` may point into, or None if it could be anywhere."""
        found, seen, work = set(), set(), [pointer]
        while work:
            value = work.pop()
            if value in seen:
                continue
            seen.add(value)
            sources = [source for source in self.sources(value) if source.dtype.kind == "ptr"]
            if value in self.params:
                found.add(self.params.index(value))
            elif not sources or (value.op and not value.op.blocks and effect_of(value.op) is not Effect.NONE):
                return None
            work += sources
        return frozenset(found)
