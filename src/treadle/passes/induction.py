"""Makes every `for` count its trips from 0, and gives closed forms to the integers and pointers that it advances.

`p += BK * stride` on a tile of pointers becomes `p0 + trip * (BK * stride)`. The tile is then an index tile: it takes
no registers, the affine analysis can read it, and any stage or role can compute it for any trip.
"""

from __future__ import annotations

from treadle.analysis.queries import behind, blocks_in, is_arithmetic
from treadle.ir import Block, Builder, Function, Op, Value
from treadle.ir.types import i64, integer


def count_loops(function: Function) -> None:
    for block in list(blocks_in(function.body)):
        builder, replaced = Builder(Block()), {}
        for op in block.ops:
            builder.span = op.span
            if op.opcode == "for":
                replaced.update(_count_loop(builder, op))
            else:
                builder.block.ops.append(op)
        block.ops = builder.block.ops
        block.substitute(replaced)


def _trips(builder: Builder, lower: Value, upper: Value, step: Value) -> Value:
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


def _count_loop(builder: Builder, loop: Op) -> dict[Value, Value]:
    """Append `loop`, rewritten, and return what replaces its results."""
    (body,) = loop.blocks
    lower, upper, step = loop.operands[:3]
    trips = _trips(builder, *loop.operands[:3])
    counter = Value(trips.type, name="trip")
    head, tail, after = (Builder(Block(), loop.span) for _ in range(3))
    varying = set(body.args)
    for op in body.ops:
        if not is_arithmetic(op) or not varying.isdisjoint(op.operands):
            varying.update(op.results)
    hoisted: dict[Value, Value] = {}

    def invariant(value: Value) -> Value | None:
        """`value`, computed before the loop."""
        if value in varying:
            return None
        needed = {value}
        for op in reversed(body.ops):
            needed.update(op.operands if op.results and op.results[0] in needed else ())
        builder.block.ops += [op.clone(hoisted) for op in body.ops if needed.intersection(op.results) - hoisted.keys()]
        return hoisted.get(value, value)

    def times(at: Builder, amount: Value, count: Value) -> Value:
        return at.emit("mul", at.broadcast(at.cast(count, amount.dtype), amount.shape), amount)

    index = head.emit("add", lower, times(head, head.cast(step, lower.dtype), counter))
    inside = {body.args[0]: head.emit("in_range", index, lower, upper, step)}
    outside: dict[Value, Value] = {}
    for slot, (argument, result) in enumerate(zip(body.args[1:], list(loop.results), strict=True)):
        steps = _steps(argument, body.yielded[slot])
        if not steps:
            continue
        start, wide = loop.operands[3 + slot], i64 if argument.dtype.kind == "ptr" else argument.dtype
        fixed = [value for step in steps if (value := invariant(step)) is not None]
        spread = [source for step in steps if step.shape and not (source := behind(step, "broadcast")).shape]
        if len(fixed) == len(steps):
            inside[argument] = outside[result] = start
            for amount in (builder.cast(value, wide) for value in fixed):
                inside[argument] = _advanced(head, inside[argument], times(head, amount, counter))
                outside[result] = _advanced(after, outside[result], times(after, amount, trips))
        elif len(spread) == len(steps):  # a varying, uniform step: carry only the sum
            total = body.args[1 + slot] = Value(wide.scalar)
            inside[argument] = _advanced(head, start, total)
            for amount in spread:
                total = tail.emit("add", total, tail.cast(amount, wide))
            loop.operands[3 + slot], body.yielded[slot] = builder.const(0, wide), total
            loop.results[slot] = Value(wide.scalar, loop)
            outside[result] = _advanced(after, start, loop.results[slot])
    body.args[0], loop.attrs["step"] = counter, abs(step.constant or 1)
    body.ops = [*head.block.ops, *body.ops[:-1], *tail.block.ops, body.ops[-1]]
    body.substitute(inside)
    loop.operands[:3] = [builder.const(0, trips.dtype), trips, builder.const(1, trips.dtype)]
    builder.block.ops += [loop, *after.block.ops]
    return outside
