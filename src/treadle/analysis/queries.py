"""Small questions about a function that many passes ask."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from treadle.ir import OPCODES, Block, Op, Space, Value
from treadle.ir.layouts import Columns, axis_bits, deletion, log2, permutation, union
from treadle.ir.opcodes import LOOPS

ACCESSES = ("load", "store", "atomic")
VIEWS = ("broadcast", "reshape", "permute", "sample")
_REARRANGING = frozenset(("const", "arange", "slice", *VIEWS))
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


def source_bits(view: Op) -> Columns:
    """From an index of the result of a broadcast, a permute, a reshape or a sample, to that of its source element."""
    shape, size, source = view.result.shape, view.result.type.size, view.operands[0]
    if view.opcode == "permute":
        return permutation(shape, [view.attrs["order"].index(axis) for axis in range(len(shape))])
    if view.opcode == "sample":
        skipped = axis_bits(source.shape)[view.attrs["axis"]][: log2(view.attrs["step"])]
        return tuple(1 << bit for bit in range(log2(source.type.size)) if 1 << bit not in skipped)
    old = source.shape or (1,) * len(shape)
    stretched = zip(axis_bits(shape), old, strict=True) if view.opcode == "broadcast" else ()
    return deletion(size, union(bit for bits, extent in stretched if extent == 1 for bit in bits))


def acquires(op: Op) -> bool:
    return op.attrs.get("sem") in ("acquire", "acq_rel")


def releases(op: Op) -> bool:
    return op.attrs.get("sem") in ("release", "acq_rel")


def fills_with_zeros(load: Op) -> bool:
    """Whether all bits are zero in what its mask drops."""
    _, mask, other = load.operands
    return bool(mask.constant) or (other.constant == 0 and math.copysign(1, other.constant) > 0)


def scales_of(dot: Op) -> list[Value]:
    """Those of a and of b, or none."""
    return dot.operands[3:]


def uses_tensor_memory(op: Op) -> bool:
    return any(value.type.space is Space.TENSOR for value in (*op.operands, *op.results))


def holds_dot(op: Op) -> bool:
    return any(inner.opcode in ("dot", "dot_start") for inner in op.walk())


def reduces_floats(block: Block) -> bool:
    """If so, the order of some sum follows the layouts, and other layouts may give other bits."""
    return any(op.opcode in ("reduce", "scan") and any(v.dtype.is_float for v in op.operands) for op in block.walk())


def sole_opcode(block: Block) -> str | None:
    """Of a combiner that only applies one op to its two arguments."""
    op = block.yielded[0].op
    return op.opcode if op and len(block.ops) == len(block.args) == 2 and set(op.operands) == set(block.args) else None


def is_coarsened(block: Block) -> bool:
    return any("merged" in op.attrs for op in block.walk())


def is_innermost_loop(op: Op) -> bool:
    return op.opcode in LOOPS and not any(inner.opcode in LOOPS for block in op.blocks for inner in block.walk())


def deciders_of(op: Op) -> list[Value]:
    """The values that say whether, and how often, the blocks of a control-flow op run."""
    return op.blocks[0].yielded if op.opcode == "while" else op.operands[:3]


def carried_values(op: Op, index: int) -> tuple[list[Value], list[Value]]:
    """For one result of a control-flow op: the values that stand for it, and the values that flow into those."""
    result = op.results[index]
    if op.opcode == "if":
        return [result], [block.yielded[index] for block in op.blocks]
    back = index - len(op.results)
    return [result, *(block.args[back] for block in op.blocks)], [op.operands[back], op.blocks[-1].yielded[index]]


def accumulated_position(dot: Op, loop: Op | None, users: Mapping[Value, list[Op]]) -> int | None:
    """The position of the carried value that only `dot` uses and gives."""
    if loop is None or loop.opcode != "for" or users[dot.operands[2]] != [dot]:
        return None
    (block,) = loop.blocks
    if users[dot.result] != block.ops[-1:]:
        return None
    index = block.yielded.index(dot.result)
    return index if block.args[1 + index] is dot.operands[2] else None


def is_arithmetic(op: Op) -> bool:
    """Whether each element of `op`'s one result follows from the matching element of each operand, and no more."""
    return op.opcode in _REARRANGING or (OPCODES[op.opcode].elementwise and op.opcode not in ("inline_asm", "map"))


def is_same_in_every_trip(value: Value, loop: Op) -> bool:
    """Whether it is made before the loop, or by nothing but arithmetic on what is."""
    varying = {argument for op in loop.walk() for block in op.blocks for argument in block.args}
    for op in loop.walk():
        if not (is_arithmetic(op) or op.opcode == "convert") or not varying.isdisjoint(op.operands):
            varying.update(op.results)
    return value not in varying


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


def last_readers(ops: Sequence[Op], view: Value) -> list[Op]:
    """Those of `ops` that read `view`, a tile in memory, or wait for a dot that does."""
    views, dots, readers = {view}, set(), []
    for op in ops:
        for inner in op.walk():
            reads = inner.opcode != "ring_release" and not views.isdisjoint(inner.operands)
            if reads and inner.opcode == "dot_start":
                dots.add(inner.attrs["id"])
                views.update(inner.results if inner.operands[2] in views else ())  # sums that it updates in place
            elif reads:
                views.update(value for value in inner.results if value.type.in_memory)
            waits = inner.opcode == "dot_wait" and inner.attrs["id"] in dots
            if (reads or waits) and op not in readers:
                readers.append(op)
    return readers


def feeding_dots(ops: Sequence[Op]) -> dict[Value, frozenset[Op]]:
    """For the results of `ops`, the dots among them that each depends on."""
    found: dict[Value, frozenset[Op]] = {}
    for op in ops:
        dots = frozenset[Op]().union(*(found.get(value, ()) for value in op.inputs()))
        found.update(dict.fromkeys(op.results, dots | {op} if op.opcode == "dot" else dots))
    return found
