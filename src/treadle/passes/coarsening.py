"""Merges the trips of a loop that only sums small products, as if its author had chosen a longer tile along k.

    for trip in range(128):                          for trip in range(32):
        a, b = load(...), unpack(load(...))    ->        a, b = load(...), unpack(load(...))
        total += dot(a[16, 32], b[32, 64])               total += dot(a[16, 128], b[128, 64])

The waits, the barriers and the arithmetic of addresses are then paid once for four trips, a load covers whole lines of
the cache, and a scale that the four trips share is loaded once.

Each value that varies gets a leading axis, which counts the merged trips. At loads and dots that axis joins k.

Safe because the loop writes nothing, so its loads may run in any order; the same addresses are read under the same
masks; the products are summed in the same order (see `with_k_by_words`); and the launch tests that the trips divide.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle.abi.options import Options
from treadle.analysis.origins import origins_of
from treadle.analysis.queries import accumulated_position, blocks_in, is_arithmetic, reduces_floats, scales_of, users_in
from treadle.analysis.trips import fixed_trips
from treadle.ir import Block, Builder, Effect, Function, Op, Shape, Value, effect_of, tile
from treadle.ir.layouts import axis_bits, log2
from treadle.ir.types import f32, f64, i32

_SMALL_DOT, _AMPLE_DOT = 1 << 15, 1 << 17  # multiply-adds of each warp
_SHORTEST_ROW, _AMPLE_ROW = 32, 256  # bytes of k. Below the first, a dot has no matrix instruction.
_MAX_OPERAND_BYTES = 8192  # of a merged trip, for each warp
_MAX_FACTOR = 8
_MIN_TRIPS = 4  # that are left: fewer would not fill the longer rings


class Coarsening(NamedTuple):
    loop: Op
    factor: int


def coarsenings(function: Function, options: Options) -> list[Coarsening]:
    """The loops that are worth it, if their trips divide."""
    if reduces_floats(function.body):  # the layouts may change
        return []
    found = []
    for loop in (op for op in function.walk() if op.opcode == "for"):
        dots, trips = _summed_dots(loop), fixed_trips(loop)
        factor = _factor(dots, options.num_warps) if dots else 1
        while trips is not None and factor > 1 and (trips % factor or trips < _MIN_TRIPS * factor):
            factor //= 2
        if factor > 1:
            found.append(Coarsening(loop, factor))
    return found


def condition_of(coarsening: Coarsening, function: Function) -> Value:
    """Adds to `function` the test of the trips, which a launch must pass."""
    loop, factor = coarsening
    builder, trips = Builder(Block(), loop.span), loop.operands[1]
    rest = builder.emit("and", trips, builder.const(factor - 1, trips.dtype))
    divides = builder.emit("eq", rest, builder.const(0, trips.dtype))
    condition = builder.emit("and", divides, builder.emit("ge", trips, builder.const(_MIN_TRIPS * factor, trips.dtype)))
    _insert_before(loop, builder.block.ops, function)
    return condition


def _insert_before(loop: Op, ops: list[Op], function: Function) -> None:
    home = next(block for block in blocks_in(function.body) if loop in block.ops)
    position = home.ops.index(loop)
    home.ops[position:position] = ops


def _summed_dots(loop: Op) -> list[Op]:
    """The loop's dots, if each only adds to a carried value of its own, and the loop does nothing else."""
    (body,) = loop.blocks
    dots, users = [op for op in body.ops if op.opcode == "dot"], users_in(body)
    if len(dots) != len(loop.results) or not all(op in dots or _can_batch(op) for op in body.ops[:-1]):
        return []
    if any(accumulated_position(dot, loop, users) is None for dot in dots):
        return []
    return dots if all(map(_takes_tensor_cores, dots)) else []


def _can_batch(op: Op) -> bool:
    if op.opcode == "load":
        return effect_of(op) is Effect.READ
    return is_arithmetic(op) or op.opcode in ("join", "split")


def _takes_tensor_cores(dot: Op) -> bool:
    a = dot.operands[0]
    if len(a.shape) != 2 or a.shape[1] * a.dtype.bytes < _SHORTEST_ROW or "imprecise" in dot.attrs or scales_of(dot):
        return False
    return a.dtype is not f64 and (a.dtype is not f32 or dot.attrs.get("precision") == "tf32")


def _factor(dots: list[Op], warps: int) -> int:
    products = sum(dot.result.type.size * dot.operands[0].shape[1] for dot in dots) // warps
    operand_bytes = sum(operand.type.bytes for operand in {value for dot in dots for value in dot.operands[:2]})
    row = max(dot.operands[0].shape[1] * dot.operands[0].dtype.bytes for dot in dots)
    if not 0 < products <= _SMALL_DOT:
        return 1
    most = min(_AMPLE_DOT // products, _MAX_OPERAND_BYTES * warps // operand_bytes, _AMPLE_ROW // row, _MAX_FACTOR)
    return 1 << log2(max(most, 1))


def coarsen(function: Function, chosen: list[Coarsening]) -> None:
    for loop, factor in chosen:
        before, trips = Builder(Block(), loop.span), loop.operands[1]
        loop.operands[1] = before.emit("div", trips, before.const(factor, trips.dtype))
        _insert_before(loop, before.block.ops, function)
        loop.attrs["max_trips"] //= factor
        loop.attrs["merged"] = factor
        loop.blocks[0].ops = _Batcher(loop, factor).body()
        function.decide(loop, "coarsen", f"{factor} trips in one", "each has too little work for what a trip costs")


class _Batcher:
    def __init__(self, loop: Op, factor: int) -> None:
        self.block, self.factor, self.builder = loop.blocks[0], factor, Builder(Block(), loop.span)
        self.batched: dict[Value, Value] = {}
        self.first: dict[Value, Value] = {}  # of the scalars that follow from the counter, in the first merged trip
        self.k_axes = _k_axes(self.block)

    def body(self) -> list[Op]:
        builder, counter = self.builder, self.block.args[0]
        self.first[counter] = builder.emit("mul", counter, builder.const(self.factor, counter.dtype))
        self.batched[counter] = self._counting(self.first[counter], builder.const(1, counter.dtype))
        for op in self.block.ops:
            builder.span = op.span
            if op.opcode == "dot":
                self._dot(op)
            elif op.opcode == "yield" or self.batched.keys().isdisjoint(op.operands):
                builder.block.ops.append(op)
            else:
                for old, new in zip(op.results, self._batch(op), strict=True):
                    self.batched[old], new.name = new, old.name
        return builder.block.ops

    def _counting(self, start: Value, step: Value) -> Value:
        builder, shape = self.builder, (self.factor,)
        numbers = builder.cast(builder.emit("arange", type=tile(i32, shape), start=0), start.dtype)
        steps = builder.emit("mul", numbers, builder.broadcast(builder.cast(step, start.dtype), shape))
        return builder.emit("add", builder.broadcast(start, shape), steps)

    def _of(self, value: Value) -> Value:
        """With the leading axis, along which an invariant repeats."""
        if value in self.batched:
            return self.batched[value]
        single = self.builder.reshape(value, (1, *value.shape)) if value.shape else value
        return self.builder.broadcast(single, (self.factor, *value.shape))

    def _batch(self, op: Op) -> list[Value]:
        builder, shape = self.builder, (self.factor, *op.results[0].shape)
        if is_arithmetic(op) and not op.result.shape and all(self._has_first(value) for value in op.operands):
            builder.block.ops.append(op.clone(self.first))
            if op.opcode == "in_range":  # only a scalar can be known to lie in a loop's range
                return [self._counting(self.first[op.result], op.operands[3])]
        operands = list(map(self._of, op.operands))
        if op.opcode == "load":
            return [self._load(op, operands)]
        if op.opcode == "hint":
            return [_hinted(builder, op, operands[0])]
        if op.opcode == "permute":
            return [builder.emit("permute", *operands, order=(0, *(axis + 1 for axis in op.attrs["order"])))]
        if op.opcode == "broadcast" and not op.operands[0].shape:
            return [builder.broadcast(builder.reshape(operands[0], (self.factor, *[1] * len(shape[1:]))), shape)]
        return builder.op(op.opcode, operands, [tile(value.dtype, shape) for value in op.results], **op.attrs).results

    def _has_first(self, value: Value) -> bool:
        return value in self.first or value not in self.batched

    def _load(self, op: Op, operands: list[Value]) -> Value:
        builder, axis = self.builder, self.k_axes.get(op)
        if axis is None:
            return builder.emit("load", *operands, **op.attrs)
        loaded = builder.emit("load", *(self._joined(value, axis) for value in operands), **op.attrs)
        loaded.name, shape = op.result.name, op.result.shape
        parted = builder.reshape(loaded, (*shape[:axis], self.factor, *shape[axis:]))
        return builder.emit("permute", parted, order=(axis, *range(axis), *range(axis + 1, len(shape) + 1)))

    def _joined(self, batched: Value, axis: int) -> Value:
        """The trips, one after the other along `axis`."""
        shape: Shape = batched.shape[1:]
        order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1))
        beside = self.builder.emit("permute", batched, order=order)
        return self.builder.reshape(beside, (*shape[:axis], self.factor * shape[axis], *shape[axis + 1 :]))

    def _dot(self, op: Op) -> None:
        a, b, _ = op.operands
        op.operands[:2] = self._joined(self._of(a), 1), self._joined(self._of(b), 0)
        op.attrs["merged"] = self.factor
        self.builder.block.ops.append(op)


def _hinted(builder: Builder, hint: Op, batched: Value) -> Value:
    """The promises along the tile's own axes. One about a scalar holds for each merged trip alone, and is dropped."""
    if not hint.result.shape:
        return batched
    promises = hint.attrs.copy()
    for name in ("multiple_of", "contiguous", "constancy"):
        if name in promises:
            promises[name] = (1, *promises[name])
    return builder.emit("hint", batched, **promises)


def _k_axes(body: Block) -> dict[Op, int]:
    """For the loads that run along some dot's k, the axis on which they do."""
    found: dict[Op, int] = {}
    for dot in (op for op in body.ops if op.opcode == "dot"):
        for operand, k_axis in zip(dot.operands[:2], (1, 0), strict=True):
            highest = log2(axis_bits(operand.shape)[k_axis][-1])
            for load, columns in origins_of(operand):
                for axis, bits in enumerate(axis_bits(load.result.shape)):
                    if columns[highest] in bits:
                        found.setdefault(load, axis)
    return found
