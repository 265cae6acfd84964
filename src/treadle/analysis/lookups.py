"""Finds the masked loads whose `other` can never matter, since they only give addresses that are masked alike.

    pages = load(table + tokens // 16, mask=tokens < n, other=0)
    values = load(cache + pages[:, None] * 2048 + tokens[:, None] % 16 + ..., mask=tokens[:, None] < n)

The mask cuts through a page, so `pages` does not repeat. But it does wherever `values` is wanted, and that is enough to
load `values` by vectors.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cache

from treadle.analysis.queries import ACCESSES, VIEWS, index_tiles, is_arithmetic, source_bits, users_in
from treadle.ir import OPCODES, Block, Effect, Op, Value, effect_of
from treadle.ir.layouts import Columns, apply, log2


def lookups_in(body: Block) -> frozenset[Op]:
    finder = _Finder(body)
    reads = (op for op in body.walk() if op.opcode == "load" and effect_of(op) is Effect.READ)
    masked = (op for op in reads if op.operands[1] in finder.indices and op.operands[1].constant is None)
    return frozenset(op for op in masked if op.result.dtype.is_integer and finder.is_lookup(op))


def _identity(value: Value) -> Columns:
    return tuple(1 << bit for bit in range(log2(value.type.size)))


def _then(first: Columns, second: Columns) -> Columns:
    return tuple(apply(second, column) for column in first)


def _conjuncts(mask: Value, at: Columns) -> Iterator[tuple[Value, Columns]]:
    """The conditions that must all hold. `at` leads from an index of the access to one of `mask`."""
    if op := mask.made_by("and"):
        for side in op.operands:
            yield from _conjuncts(side, at)
    elif op := mask.made_by(*VIEWS):
        yield from _conjuncts(op.operands[0], _then(at, source_bits(op)))
    else:
        yield mask, at


class _Finder:
    def __init__(self, body: Block) -> None:
        self.users, self.indices = users_in(body), index_tiles(body)
        self.numbers: dict[Hashable, int] = {}
        self.number = cache(self._number)

    def is_lookup(self, load: Op) -> bool:
        """Follows its elements forward. With each value goes the map from its index to that of `load`."""
        work = [(load.result, _identity(load.result))]
        for value, to_load in work:
            for user in self.users[value]:
                if user.opcode in ACCESSES:
                    if value in user.operands[1:] or not self._implies(user.operands[1], load.operands[1], to_load):
                        return False
                elif user.opcode in VIEWS or (is_arithmetic(user) and OPCODES[user.opcode].elementwise):
                    onward = user.result, _then(source_bits(user), to_load) if user.opcode in VIEWS else to_load
                    work += [] if onward in work else [onward]
                else:
                    return False
        return True

    def _implies(self, outer: Value, inner: Value, to_inner: Columns) -> bool:
        given = {self.number(*pair) for pair in _conjuncts(outer, _identity(outer))}
        return all(self.number(*pair) in given for pair in _conjuncts(inner, to_inner))

    def _number(self, value: Value, at: Columns) -> int:
        """The same for two values that give the same elements, whether a view comes before the arithmetic or after."""
        op = value.op
        key: Hashable
        if value.constant is not None:
            key = repr(value.constant), value.dtype
        elif not value.shape:
            key = value
        elif op and op.opcode in VIEWS:
            return self.number(op.operands[0], _then(at, source_bits(op)))
        elif op and value in self.indices and OPCODES[op.opcode].elementwise:
            key = op.opcode, value.dtype, repr(op.attrs), *(self.number(operand, at) for operand in op.operands)
        else:
            key = value, at
        return self.numbers.setdefault(key, len(self.numbers))
