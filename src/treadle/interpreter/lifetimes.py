"""When a running block can let go of each of its tiles.

A tile lives until its last use. An access also counts as a use of the tiles from which its addresses were computed,
since `find_overflow` works them out again. For `p + (rows * 8 + 1)`, with `rows` loaded, that is only `rows`.
"""

from __future__ import annotations

import math
from collections import defaultdict

from treadle.ir import Block, Op, Value

_SMALL = 256  # elements: to keep such a tile costs about as much as its op does, and to free it would cost time
_MAX_ROOTS = 8  # of one address. An unrolled `p += tl.load(...)` would otherwise keep every step's tile.
_ACCESSES = ("load", "store", "atomic", "ring_push", "copy_out")
_LINEAR = ("add", "sub", "mul", "shl", "broadcast", "reshape", "permute", "hint", "addptr", "cast")


def linear_op(value: Value) -> Op | None:
    """The op that gives `value`, if it is linear arithmetic on integers or pointers."""
    op = value.made_by(*_LINEAR)
    return op if op and all(each.dtype.kind in ("int", "ptr") for each in (value, *op.operands)) else None


def last_uses(block: Block, on_arrays: bool) -> dict[Op, list[Value]]:
    """By op, the values that are not needed after it. `on_arrays` says that the block's scalars will hold arrays."""

    def worth_freeing(values: list[Value]) -> list[Value]:
        return values if on_arrays else [value for value in values if _is_large(value)]

    last = dict.fromkeys(worth_freeing(block.args), block.ops[0])
    roots: dict[Value, set[Value]] = {}
    for op in block.ops:
        with_nested = op.walk() if op.blocks else (op,)
        for inner in with_nested:
            for value in _needed_by(inner, roots):
                if value in last:
                    last[value] = op
            _note_roots(inner, roots)
            if on_arrays and inner is not op:  # the block that holds it takes it for a scalar
                last.update(dict.fromkeys(inner.results, op))
        last.update(dict.fromkeys(worth_freeing(op.results), op))
    dead = defaultdict(list)
    for value, op in last.items():
        dead[op].append(value)
    return dead


def _is_large(value: Value) -> bool:
    return math.prod(value.type.shape) > _SMALL


def _needed_by(op: Op, roots: dict[Value, set[Value]]) -> list[Value]:
    if op.opcode in _ACCESSES:
        return [*op.operands, *roots.get(op.operands[0], ())]
    return op.operands


def _note_roots(op: Op, roots: dict[Value, set[Value]]) -> None:
    """The tiles from which linear arithmetic gives the op's result."""
    if op.opcode in _LINEAR and _is_large(op.results[0]) and linear_op(op.results[0]):
        found = {root for value in op.operands if _is_large(value) for root in roots.get(value, (value,))}
        roots[op.results[0]] = found if len(found) <= _MAX_ROOTS else set(op.operands)
