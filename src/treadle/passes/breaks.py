"""Removes `break` from `for` loops, so that every later pass sees loops whose trips are known as they start.

Where the condition is cheap and does not need the loop's work, a search finds the trip that breaks. The trips before
it are then a plain loop, which is pipelined like any other, and which reads nothing ahead that the author's would not:

    for i in range(n):                      end = the first i with load(pages + i) < 0, or n
        page = load(pages + i)              for i in range(end):
        if page < 0: break          ->          total += dot(a, load(b + load(pages + i)))
        total += dot(a, load(b + page))     if end < n: the trip `end`, up to its break

Any other loop becomes a `while`.
"""

from __future__ import annotations

from treadle.analysis.queries import blocks_in
from treadle.ir import Block, Builder, Function, Op, Value
from treadle.passes.induction import count_trips
from treadle.passes.searches import copy_trip, obstacle_to_search, search_for


def remove_breaks(function: Function) -> None:
    for block in list(blocks_in(function.body)):
        for loop in [op for op in block.ops if op.attrs.get("breaks")]:
            del loop.attrs["breaks"]
            builder = Builder(Block(), loop.span)
            search = _search(loop)
            if obstacle := obstacle_to_search(loop, search, _implied_by(loop.blocks[0].yielded[-1], 0)):
                function.decide(loop, "break", "tested in every trip", obstacle)
                _, results = _as_while(builder, loop)
            else:
                function.decide(loop, "break", "searched for before the loop", "its test needs none of the loop's work")
                builder.block.ops += search.ops[:-1]
                results = _up_to_break(builder, loop, *search.yielded)
            position = block.ops.index(loop)
            block.ops[position : position + 1] = builder.block.ops
            block.substitute(dict(zip(loop.results, results, strict=True)))


def _as_while(builder: Builder, loop: Op) -> tuple[Value, list[Value]]:
    """Append a copy that tests its flag before each trip. Gives the index of its last trip, and its results.

    It counts trips, since the index after the last might wrap.
    """
    lower, upper, step, *initial = loop.operands
    trips = count_trips(builder, lower, upper, step)
    carried = [builder.const(0, trips.dtype), lower, *initial]
    with builder.inside(Block(value.like() for value in carried)) as test:
        counter, has_ended = test.args[0], test.args[-1]
        is_running = builder.emit("xor", has_ended, builder.const(1, has_ended.dtype))
        builder.op("yield", [builder.emit("and", builder.emit("lt", counter, trips), is_running)])
    with builder.inside(Block(value.like() for value in carried)) as body:
        counter, _, *arguments = body.args
        distance = builder.emit("mul", builder.cast(counter, lower.dtype), builder.cast(step, lower.dtype))
        index = builder.emit("in_range", builder.emit("add", lower, distance), lower, upper, step)
        following = copy_trip(builder, loop.blocks[0], [index, *arguments], {})
        builder.op("yield", [builder.emit("add", counter, builder.const(1, counter.dtype)), index, *following])
    _, last_index, *results = builder.op("while", carried, blocks=[test, body]).results
    return last_index, results


def _search(loop: Op) -> Block:
    """Only what decides the break. It yields the index of the last trip, and whether that has broken."""
    builder = Builder(Block(), loop.span)
    last_index, results = _as_while(builder, loop)
    return search_for(builder, [last_index, results[-1]])


def _up_to_break(builder: Builder, loop: Op, last_index: Value, has_broken: Value) -> list[Value]:
    """Append a plain loop, and then the trip that breaks. Gives the results."""
    (body,) = loop.blocks
    flag, initial = body.yielded[-1], loop.operands[3:]
    while_running = _implied_by(flag, 0)
    skips_work = any(not while_running.keys().isdisjoint(op.operands) for op in body.walk() if op.opcode == "if")
    if not skips_work:  # the break is the body's last statement, so its trip is like the others
        return _plain_loop(builder, loop, _end(builder, loop, last_index, has_broken, inclusive=True), {})
    initial = _plain_loop(builder, loop, _end(builder, loop, last_index, has_broken, inclusive=False), while_running)
    with builder.inside(Block()) as broken:
        builder.op("yield", copy_trip(builder, loop.blocks[0], [last_index, *initial], _implied_by(flag, 1)))
    with builder.inside(Block()) as finished:
        builder.op("yield", initial)
    return builder.op("if", [has_broken], [value.type for value in initial], [broken, finished]).results


def _end(builder: Builder, loop: Op, last_index: Value, has_broken: Value, inclusive: bool) -> Value:
    """The plain loop's bound. It is clamped to the author's, so that what is known of that holds of it too."""
    _, upper, step = loop.operands[:3]
    margin = builder.const(int(inclusive), upper.dtype)
    downward = builder.emit("lt", step, builder.const(0, step.dtype))
    below = builder.emit("max", builder.emit("sub", last_index, margin), upper)
    above = builder.emit("min", builder.emit("add", last_index, margin), upper)
    return builder.emit("select", has_broken, builder.emit("select", downward, below, above), upper)


def _plain_loop(builder: Builder, loop: Op, end: Value, known: dict[Value, int]) -> list[Value]:
    lower, _, step, *initial = loop.operands
    with builder.inside(Block(value.like() for value in loop.blocks[0].args)) as body:
        builder.op("yield", copy_trip(builder, loop.blocks[0], body.args, known))
    return builder.op("for", [lower, end, step, *initial], blocks=[body], **loop.attrs).results


def _implied_by(flag: Value, truth: int) -> dict[Value, int]:
    """The flags that are known if `flag` has this truth, itself among them. Each is known wherever it is computed."""
    known, op = {flag: truth}, flag.op
    if op is not None and op.opcode == "xor" and op.operands[1].constant == 1:
        known |= _implied_by(op.operands[0], 1 - truth)
    elif op is not None and op.opcode == "if":
        then, otherwise = (arm.yielded[op.results.index(flag)] for arm in op.blocks)
        if then.constant == 1 - truth:
            known |= _implied_by(op.operands[0], 0) | _implied_by(otherwise, truth)
        elif otherwise.constant == 1 - truth:
            known |= _implied_by(op.operands[0], 1) | _implied_by(then, truth)
        else:  # either arm may have run, so nothing follows of what both can see
            for arm, value in zip(op.blocks, (then, otherwise), strict=True):
                own = {result for inner in arm.walk() for result in inner.results}
                known |= {each: holds for each, holds in _implied_by(value, truth).items() if each in own}
    return {value: holds for value, holds in known.items() if value.constant is None}
