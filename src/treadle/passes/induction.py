"""Makes every `for` count its trips from 0, and gives closed forms to the integers and pointers that it advances.

`p += BK * stride` on a tile of pointers becomes `p0 + trip * (BK * stride)`. The tile is then an index tile: it takes
no registers, the affine analysis can read it, and any stage or role can compute it for any trip.
"""

from __future__ import annotations

from treadle.analysis.integers import bounds
from treadle.analysis.integers.on_demand import KnownBounds
from treadle.analysis.queries import behind, blocks_in, is_arithmetic
from treadle.ir import Block, Builder, DType, Function, Op, Value
from treadle.ir.types import i64, integer


def count_loops(function: Function) -> None:
    _note_max_trips(function)
    for block in list(blocks_in(function.body)):
        builder, replaced = Builder(Block()), {}
        for op in block.ops:
            builder.span = op.span
            if op.opcode == "for":
                replaced.update(_CountedLoop(builder, op).append())
            else:
                builder.block.ops.append(op)
        block.ops = builder.block.ops
        block.substitute(replaced)


def _note_max_trips(function: Function) -> None:
    known = KnownBounds()
    for loop in (op for op in function.walk() if op.opcode == "for"):
        index, limits = loop.blocks[0].args[0], [known[value] for value in loop.operands[:3]]
        known.assume(index, bounds.loop_index(index.dtype, *limits))
        loop.attrs["max_trips"] = bounds.max_trips(*limits)


def count_trips(builder: Builder, lower: Value, upper: Value, step: Value) -> Value:
    """The length of `range(lower, upper, step)`, which only an unsigned number can always hold."""
    unsigned = integer(lower.dtype.bits)
    one, zero = builder.const(1, unsigned), builder.const(0, step.dtype)
    downward = builder.emit("lt", step, zero)
    first, end = builder.emit("select", downward, upper, lower), builder.emit("select", downward, lower, upper)
    stride = builder.cast(builder.emit("select", downward, builder.emit("sub", zero, step), step), unsigned)
    last = builder.emit("sub", builder.cast(builder.emit("sub", end, first), unsigned), one)
    count = builder.emit("add", builder.emit("div", last, stride), one)
    runs = builder.emit("and", builder.emit("lt", first, end), builder.emit("ne", step, zero))
    count = builder.emit("select", runs, count, builder.const(0, unsigned))
    return builder.cast(count, integer(max(unsigned.bits, 32)))


def _steps(argument: Value, value: Value) -> list[Value] | None:
    """What is added to `argument` to give `value`, if that is all that happens to it."""
    steps = []
    while value is not argument:
        op = value.made_by("add", "addptr")
        if op is None or value.dtype.is_float or value.dtype.bits < 32:
            return None
        value, step = op.operands[::-1] if op.operands[1] is argument else op.operands
        steps.append(step)
    return steps


def _advanced(builder: Builder, start: Value, amount: Value) -> Value:
    return builder.emit("addptr" if start.dtype.kind == "ptr" else "add", start, builder.broadcast(amount, start.shape))


def _times(builder: Builder, amount: Value, count: Value) -> Value:
    return builder.emit("mul", builder.broadcast(builder.cast(count, amount.dtype), amount.shape), amount)


class _CountedLoop:
    """Rewrites one loop. What must come before it goes to `builder`."""

    def __init__(self, builder: Builder, loop: Op) -> None:
        self.builder, self.loop, self.body = builder, loop, loop.blocks[0]
        self.trips = count_trips(builder, *loop.operands[:3])
        self.counter = Value(self.trips.type, name="trip")
        # What is added at the start of the body, at its end, and behind the loop.
        self.head, self.tail, self.after = (Builder(Block(), loop.span) for _ in range(3))
        self.inside: dict[Value, Value] = {}  # what replaces the body's arguments
        self.outside: dict[Value, Value] = {}  # and the loop's results
        self.hoisted: dict[Value, Value] = {}
        self.varying = set(self.body.args)
        for op in self.body.ops:
            if not is_arithmetic(op) or not self.varying.isdisjoint(op.operands):
                self.varying.update(op.results)

    def append(self) -> dict[Value, Value]:
        """Returns what replaces the loop's results."""
        builder, loop, body, head = self.builder, self.loop, self.body, self.head
        lower, upper, step = loop.operands[:3]
        index = head.emit("add", lower, _times(head, head.cast(step, lower.dtype), self.counter))
        self.inside[body.args[0]] = head.emit("in_range", index, lower, upper, step)
        for slot, argument in enumerate(body.args[1:]):
            if steps := _steps(argument, body.yielded[slot]):
                self._rewrite_carried(slot, steps)
        body.args[0], loop.attrs["step"] = self.counter, abs(step.constant or 1)
        body.ops = [*head.block.ops, *body.ops[:-1], *self.tail.block.ops, body.ops[-1]]
        body.substitute(self.inside)
        loop.operands[:3] = [builder.const(0, self.trips.dtype), self.trips, builder.const(1, self.trips.dtype)]
        builder.block.ops += [loop, *self.after.block.ops]
        return self.outside

    def _rewrite_carried(self, slot: int, steps: list[Value]) -> None:
        """Safe because sums wrap alike in any order: n additions of a step equal one of n times the step."""
        dtype = self.body.args[1 + slot].dtype
        wide = i64 if dtype.kind == "ptr" else dtype
        sources = [behind(step, "broadcast") for step in steps]
        if self.varying.isdisjoint(steps):
            self._close(slot, [self._before_loop(step) for step in steps], wide)
        elif all(step.shape and not source.shape for step, source in zip(steps, sources, strict=True)):
            self._carry_only_the_sum(slot, sources, wide)

    def _before_loop(self, value: Value) -> Value:
        """`value`, which does not vary, computed before the loop."""
        needed = {value}
        for op in reversed(self.body.ops):
            if op.results and op.results[0] in needed:
                needed.update(op.operands)
        missing = needed - self.hoisted.keys()
        self.builder.block.ops += [op.clone(self.hoisted) for op in self.body.ops if not missing.isdisjoint(op.results)]
        return self.hoisted.get(value, value)

    def _close(self, slot: int, steps: list[Value], wide: DType) -> None:
        inside = outside = self.loop.operands[3 + slot]
        for step in steps:
            amount = self.builder.cast(step, wide)
            inside = _advanced(self.head, inside, _times(self.head, amount, self.counter))
            outside = _advanced(self.after, outside, _times(self.after, amount, self.trips))
        self.inside[self.body.args[1 + slot]], self.outside[self.loop.results[slot]] = inside, outside

    def _carry_only_the_sum(self, slot: int, steps: list[Value], wide: DType) -> None:
        """For steps that vary from trip to trip, but are the same for all elements."""
        loop, body = self.loop, self.body
        start, argument, result = loop.operands[3 + slot], body.args[1 + slot], loop.results[slot]
        total = body.args[1 + slot] = Value(wide.scalar)
        self.inside[argument] = _advanced(self.head, start, total)
        for step in steps:
            total = self.tail.emit("add", total, self.tail.cast(step, wide))
        loop.operands[3 + slot], body.yielded[slot] = self.builder.const(0, wide), total
        loop.results[slot] = Value(wide.scalar, loop)
        self.outside[result] = _advanced(self.after, start, loop.results[slot])
