"""Makes one program of several neighbours, which then run side by side in one block.

What differs between them gets a leading axis. For 8 programs of `store(y + 128 * pid + i, sum(x[pid, i]))`:

    pid          becomes  8 * block + arange(0, 8)
    a scalar     becomes  a tile of 8, and a tile of 128 one of 8 x 128
    each access  is masked by `pid < the grid's extent`, which is a new parameter

Where programs part ways, all go both ways under masks, and a loop runs until the last of them has left it.

Safe because programs are unordered, so any interleaving of their ops is one that a chip could have made. A program that
does not exist or does not reach an op has its accesses masked, and nothing else that it computes has an effect.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.analysis.lockstep import Divergence
from treadle.analysis.queries import ACCESSES, index_tiles
from treadle.ir import Block, Builder, Function, Op, Value, tile
from treadle.ir.records import Access
from treadle.ir.types import i32
from treadle.passes.positions import add_grid_parameters, drop_early_releases

_OF_A_SCALAR = Access(axis=0, contiguity=1, aligned=1, whole=1)
_MAX_POSITION = 2**31 - 1


def pack_programs(function: Function, axis: int, count: int) -> None:
    drop_early_releases(function)
    packer = _Packer(function, axis, count)
    packer.copy(function.body.ops[:-1], _Running(packer.exists, is_predicated=False))
    packer.builder.op("yield")
    function.body = packer.builder.block


def drop_lost_realignments(function: Function) -> None:
    """A realigned access asks its mask about elements that the thread does not hold, so that must be an index tile."""
    indices = index_tiles(function.body)
    for op in function.walk():
        if "access" in op.attrs and op.operands[1] not in indices:
            op.attrs["access"] = op.attrs["access"]._replace(realigned=False)


class _Running(NamedTuple):
    """The programs that reach some op."""

    mask: Value
    is_predicated: bool  # whether that may be none of them


class _Packer:
    def __init__(self, function: Function, axis: int, count: int) -> None:
        self.divergence, self.count = Divergence(function, axis), count
        self.extents = add_grid_parameters(function)
        self.builder = builder = Builder(Block(function.params), function.span)
        self.new: dict[Value, Value] = {}
        # The `and` changes no block's position. It shows that the product does not wrap.
        block = builder.emit("and", builder.emit("program_id", axis=axis), builder.const(_MAX_POSITION // count, i32))
        first = builder.broadcast(builder.emit("mul", block, builder.const(count, i32)), (count,))
        self.position = builder.emit("add", first, builder.emit("arange", type=tile(i32, (count,)), start=0))
        self.exists = builder.emit("lt", self.position, builder.broadcast(self.extents[axis], (count,)))

    def copy(self, ops: Sequence[Op], running: _Running) -> None:
        for op in ops:
            self.builder.span = op.span
            results = self._copied(op, running)
            for old, new in zip(op.results, results, strict=True):
                self.new[old], new.name = new, new.name or old.name

    def _copied(self, op: Op, running: _Running) -> Sequence[Value]:
        if op in self.divergence.predicated:
            return self._both_arms(op, running) if op.opcode == "if" else self._longest_loop(op, running)
        if op.opcode in ("if", "for"):
            return self._common_control(op, running)
        if op.opcode == "num_programs":
            return [self.extents[op.attrs["axis"]]]
        if self.divergence.runs_for_each(op, running.is_predicated):
            return self._for_each(op, running.mask)
        self.builder.block.ops.append(twin := op.clone(self.new))
        return twin.results

    # Values.

    def _each(self, old: Value) -> Value:
        """With the leading axis, even if it is the same for all."""
        new = self.new.get(old, old)
        if old in self.divergence.varying:
            return new
        if new.constant is not None:
            return self.builder.const(new.constant, new.dtype, (self.count, *new.shape))
        row = self.builder.reshape(new, (1, *new.shape)) if new.shape else new
        return self.builder.broadcast(row, (self.count, *new.shape))

    def _like(self, old: Value, like: Value) -> Value:
        return self._each(old) if like in self.divergence.varying else self.new.get(old, old)

    def _spread(self, scalars: Value, shape: tuple[int, ...]) -> Value:
        """Each program's scalar, over its part of a tile."""
        column = self.builder.reshape(scalars, (self.count, *(1 for _ in shape[1:])))
        return self.builder.broadcast(column, shape)

    def _chosen(self, conditions: Value, yes: Value, no: Value) -> Value:
        return self.builder.emit("select", self._spread(conditions, yes.shape), yes, no)

    def _negated(self, conditions: Value) -> Value:
        return self.builder.emit("xor", conditions, self.builder.const(1, conditions.dtype, conditions.shape))

    # Ops with no control flow.

    def _for_each(self, op: Op, mask: Value) -> Sequence[Value]:
        builder, attrs = self.builder, op.attrs.copy()
        if op.opcode == "program_id":
            return [self.position]
        operands = list(map(self._each, op.operands))
        types = [tile(value.dtype, (self.count, *value.shape)) for value in op.results]
        if op.opcode in ("hint", "in_range"):  # which have done their work, in the widths
            return operands[:1]
        if op.opcode == "broadcast" and not op.operands[0].shape:
            return [self._spread(operands[0], types[0].shape)]
        if op.opcode in ACCESSES:
            operands[1] = builder.emit("and", operands[1], self._spread(mask, operands[1].shape))
            access = attrs.get("access")
            attrs["access"] = access._replace(axis=access.axis + 1, repeats=()) if access else _OF_A_SCALAR
        elif op.opcode == "assert":
            operands[0] = builder.emit("or", operands[0], self._spread(self._negated(mask), operands[0].shape))
        elif op.opcode == "permute":
            attrs["order"] = (0, *(axis + 1 for axis in attrs["order"]))
        elif "axis" in attrs:
            attrs["axis"] += 1
        return builder.op(op.opcode, operands, types, [block.clone(self.new) for block in op.blocks], **attrs).results

    # Branches and loops.

    def _common_control(self, op: Op, running: _Running) -> Sequence[Value]:
        """All programs go the same way."""
        fixed = 3 if op.opcode == "for" else 1
        operands = [self.new.get(value, value) for value in op.operands[:fixed]]
        operands += map(self._like, op.operands[fixed:], op.results)
        blocks = []
        for block in op.blocks:
            with self.builder.inside(self._opened(block)) as twin:
                self.copy(block.ops[:-1], running)
                self.builder.op("yield", list(map(self._like, block.yielded, op.results)))
            blocks.append(twin)
        self.builder.span = op.span
        return self.builder.op(op.opcode, operands, [v.type for v in blocks[0].yielded], blocks, **op.attrs).results

    def _opened(self, block: Block) -> Block:
        for old in block.args:
            shape = (self.count, *old.shape) if old in self.divergence.varying else old.shape
            self.new[old] = Value(tile(old.dtype, shape), name=old.name)
        return Block(self.new[old] for old in block.args)

    def _both_arms(self, op: Op, running: _Running) -> Sequence[Value]:
        holds, outcomes = self._each(op.operands[0]), []
        for block, takes in zip(op.blocks, (holds, self._negated(holds)), strict=True):
            self.copy(block.ops[:-1], _Running(self.builder.emit("and", running.mask, takes), is_predicated=True))
            outcomes.append(list(map(self._each, block.yielded)))
        return [self._chosen(holds, yes, no) for yes, no in zip(*outcomes, strict=True)]

    def _longest_loop(self, op: Op, running: _Running) -> Sequence[Value]:
        """By now, every loop counts its trips from 0."""
        builder, (block,) = self.builder, op.blocks
        zero, trips, one = op.operands[:3]
        trips = builder.emit("select", running.mask, self._each(trips), self._each(zero))
        bounds = self.new[zero], self._greatest(trips), self.new[one]
        initial = list(map(self._each, op.operands[3:]))
        with builder.inside(self._opened(block)) as twin:
            goes_on = builder.emit("lt", builder.broadcast(twin.args[0], trips.shape), trips)
            self.copy(block.ops[:-1], _Running(goes_on, is_predicated=True))
            pairs = zip(map(self._each, block.yielded), twin.args[1:], strict=True)
            builder.op("yield", [self._chosen(goes_on, new, old) for new, old in pairs])
        builder.span = op.span
        return builder.op("for", [*bounds, *initial], blocks=[twin], **op.attrs).results

    def _greatest(self, numbers: Value) -> Value:
        with self.builder.inside(Block(Value(numbers.dtype.scalar) for _ in range(2))) as larger:
            self.builder.op("yield", [self.builder.emit("max", *larger.args)])
        return self.builder.op("reduce", [numbers], blocks=[larger], axis=0).result
