"""Finds the rows of a loaded tile that cannot reach memory, because every store that they flow to masks them out.

A matmul that wraps its rows with `% M` loads such rows. Any values will do for them, TMA's zeros too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle.analysis.queries import carried_values, is_arithmetic, users_in
from treadle.ir import OPCODES, Block, Op, Shape, Value

_KEEPS_AXES = ("convert", "to_shared", "from_shared", "to_tensor", "from_tensor", "broadcast", "dot_wait")


class Sinks(NamedTuple):
    stores: list[tuple[Op, int]]  # each with the axis that the tile's has become
    loops: list[Op]  # that the values go round on the way


class AxisFlow:
    def __init__(self, body: Block) -> None:
        self.users = users_in(body)
        self.owners = {block.ops[-1]: op for op in body.walk() for block in op.blocks}

    def sinks(self, value: Value, axis: int) -> Sinks | None:
        """Where the slices of `value` along `axis` end up, or None if anything mixes them or looks at them."""
        found, work = Sinks([], []), [(value, axis)]
        for value, axis in work:
            for user in self.users[value]:
                for position in (at for at, operand in enumerate(user.operands) if operand is value):
                    following = self._step(user, position, axis, found)
                    if following is None:
                        return None
                    work += [pair for pair in following if pair not in work]
        return found

    def _step(self, op: Op, position: int, axis: int, found: Sinks) -> list[tuple[Value, int]] | None:
        opcode, shape = op.opcode, op.operands[position].shape
        if opcode == "store" or (opcode == "atomic" and not self.users[op.result]):
            found.stores.append((op, axis))
            return [] if position >= 2 else None
        if opcode in ("for", "yield"):
            return self._through_control_flow(op, position, axis, found)
        if opcode in ("dot", "dot_start"):
            contracted = position < 2 and axis == len(shape) - 1 - position
            return None if contracted or position > 2 else [(op.result, axis)]
        if opcode == "permute":
            return [(op.result, op.attrs["order"].index(axis))]
        if opcode == "reshape":
            old, new = _extents_and_spans(shape), _extents_and_spans(op.result.shape)
            return [(op.result, new.index(old[axis]))] if old[axis] in new else None
        if opcode in _KEEPS_AXES or (OPCODES[opcode].elementwise and is_arithmetic(op)):
            return [(op.result, axis)]
        return None

    def _through_control_flow(self, op: Op, position: int, axis: int, found: Sinks) -> list[tuple[Value, int]] | None:
        owner = self.owners.get(op, op)
        if owner.opcode not in ("for", "if"):
            return None
        if owner.opcode == "for":
            found.loops.append(owner)
        carriers, _ = carried_values(owner, position - 3 if op.opcode == "for" else position)
        return [(value, axis) for value in carriers]


def _extents_and_spans(shape: Shape) -> list[tuple[int, int]]:
    """A reshape keeps an axis if it keeps both its extent and the elements that it and the later axes have."""
    return [(extent, math.prod(shape[axis:])) for axis, extent in enumerate(shape)]
