"""Makes a loop run only the trips that its `continue` does not skip. Their loads are then in no branch, and so can
start early. A search sets a bit for each such trip, 64 trips at a time:

    for i in range(n):                          for first in range(0, n, 64):
        if load(empty + i): continue      ->        live = a bit for each i from `first` on with no load(empty + i)
        total += dot(a, load(b + i))                for each bit of live:
                                                        total += dot(a, load(b + first + position of the bit))

Safe because the trips that are left out have no effect, and pass on every carried value as it is.
"""

from __future__ import annotations

from treadle.analysis.queries import blocks_in
from treadle.ir import Block, Builder, Function, Op, Value
from treadle.ir.types import f32, i1, u32, u64
from treadle.passes.dead_code import has_effect
from treadle.passes.searches import copy_trip, obstacle_to_search, search_for
from treadle.passes.simplify import simplify

_BATCH = u64.bits
_F32_FRACTION_BITS, _F32_BIAS = 23, 127


def drop_skipped_trips(function: Function) -> None:
    """For loops that count their trips, and carry no value that has a closed form."""
    is_changed = False
    for block in list(blocks_in(function.body)):
        for loop in [op for op in block.ops if op.opcode == "for"]:
            (body,) = loop.blocks
            if guards := _guards(body, dict(zip(body.args[1:], body.yielded, strict=True))):
                is_changed |= _rewrite(function, block, loop, guards)
    if is_changed:
        simplify(function)


def _guards(block: Block, passed_on: dict[Value, Value]) -> list[Op]:
    """The branches, each inside the last, that skip the rest of a trip before it has done anything.

    `passed_on` has the value that the block gives to each argument of the loop's body.
    """
    guard = next((op for op in block.ops if op.attrs.get("skips")), None)
    if guard is None or any(value.op is not guard for value in passed_on.values()):
        return []
    skipping, working = guard.blocks
    positions = {argument: guard.results.index(value) for argument, value in passed_on.items()}
    if any(skipping.yielded[position] is not argument for argument, position in positions.items()):
        return []
    if any(has_effect(inner) for op in block.ops if op is not guard for inner in op.walk()):
        return []
    return [guard, *_guards(working, {argument: working.yielded[at] for argument, at in positions.items()})]


def _rewrite(function: Function, block: Block, loop: Op, guards: list[Op]) -> bool:
    """False if the loop stays as it is."""
    zero, trips, one, *initial = loop.operands
    before, batch = (
        Builder(Block(), loop.span),
        Builder(Block(value.like() for value in loop.blocks[0].args), loop.span),
    )
    number, *carried = batch.block.args
    size = before.const(_BATCH, trips.dtype)
    first = batch.emit("mul", number, size)
    length = batch.emit("min", batch.emit("sub", trips, first), size)
    search = _search(loop, guards, first, length, carried)
    if obstacle := obstacle_to_search(loop, search, {}):
        function.decide(loop, "continue", "tested in every trip", obstacle)
        return False
    function.decide(
        loop, "continue", f"searched for, {_BATCH} trips at a time", "its test needs none of the loop's work"
    )
    batch.block.ops += search.ops[:-1]
    live, count = search.yielded
    batch.op("yield", _live_trips(batch, loop, guards, first, live, count, carried))
    has_rest = before.emit("ne", before.emit("rem", trips, size), zero)
    batches = before.emit("add", before.emit("div", trips, size), before.cast(has_rest, trips.dtype))
    outer = before.op("for", [zero, batches, one, *initial], blocks=[batch.block])
    outer.attrs["max_trips"] = -(-loop.attrs["max_trips"] // _BATCH)
    position = block.ops.index(loop)
    block.ops[position : position + 1] = before.block.ops
    block.substitute(dict(zip(loop.results, outer.results, strict=True)))
    return True


def _search(loop: Op, guards: list[Op], first: Value, length: Value, carried: list[Value]) -> Block:
    """It yields a bit for each live trip of a batch, and their number."""
    zero, _, one = loop.operands[:3]
    builder = Builder(Block(), loop.span)
    initial = [*carried, builder.const(0, u64), zero]
    with builder.inside(Block(value.like() for value in (zero, *initial))) as body:
        position, *arguments, live, count = body.args
        trip = builder.emit("add", first, position)
        *following, is_live = copy_trip(builder, _with_live_flag(loop.blocks[0], guards), [trip, *arguments], {})
        bit = builder.emit("shl", builder.cast(is_live, u64), builder.cast(position, u64))
        count = builder.emit("add", count, builder.cast(is_live, count.dtype))
        builder.op("yield", [*following, builder.emit("or", live, bit), count])
    found = builder.op("for", [zero, length, one, *initial], blocks=[body], max_trips=_BATCH)
    return search_for(builder, found.results[-2:])


def _with_live_flag(body: Block, guards: list[Op]) -> Block:
    """A copy of the body that also yields whether the trip has passed all guards."""
    builder, copy = Builder(Block(), guards[0].span), body.clone({})
    twins = dict(zip(body.walk(), copy.walk(), strict=True))
    false, flag = builder.const(0, i1), builder.const(1, i1)
    for guard in (twins[each] for each in reversed(guards)):
        for arm, value in zip(guard.blocks, (false, flag), strict=True):
            arm.yielded.append(value)
        flag = Value(i1.scalar, guard)
        guard.results.append(flag)
    copy.yielded.append(flag)
    copy.ops[:0] = builder.block.ops
    return copy


def _live_trips(
    builder: Builder, loop: Op, guards: list[Op], first: Value, live: Value, count: Value, carried: list[Value]
) -> list[Value]:
    """Append the loop over the bits of `live`, lowest first. Gives its results."""
    zero, _, one = loop.operands[:3]
    with builder.inside(Block(value.like() for value in (zero, live, *carried))) as body:
        _, waiting, *arguments = body.args
        later = builder.emit("and", waiting, builder.emit("sub", waiting, builder.const(1, u64)))
        position = _position_of(builder, builder.emit("xor", waiting, later))
        trip = builder.emit("add", first, builder.cast(position, first.dtype))
        passed = {guard.operands[0]: 0 for guard in guards}
        builder.op("yield", [later, *copy_trip(builder, loop.blocks[0], [trip, *arguments], passed)])
    inner = builder.op("for", [zero, count, one, live, *carried], blocks=[body], **loop.attrs)
    inner.attrs["max_trips"] = min(loop.attrs["max_trips"], _BATCH)
    return inner.results[1:]


def _position_of(builder: Builder, bit: Value) -> Value:
    """It is the exponent of the bit as a float. The mask only tells later passes its range."""
    pattern = builder.bitcast(builder.cast(bit, f32), u32)
    biased = builder.emit("shr", pattern, builder.const(_F32_FRACTION_BITS, u32))
    exponent = builder.emit("sub", biased, builder.const(_F32_BIAS, u32))
    return builder.emit("and", exponent, builder.const(_BATCH - 1, u32))
