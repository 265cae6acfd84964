"""Searches: copies of a loop that only work out which of its trips jump, ahead of the loop's real work."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import dropwhile

from treadle.analysis.queries import reduces_floats
from treadle.ir import Block, Builder, Op, Span, Value
from treadle.passes.dead_code import has_effect, remove_dead_ops

_CHEAP = 16  # a search has only tiles that are so many times smaller than the loop's largest load


def copy_trip(builder: Builder, body: Block, arguments: list[Value], known: dict[Value, int]) -> list[Value]:
    """Append a loop's body, with constants for the `known` flags. Gives what it yields."""
    copies = dict(zip(body.args, arguments, strict=True))
    trip = Block(ops=[op.clone(copies) for op in body.ops])
    trip.substitute({copies.get(flag, flag): builder.const(truth, flag.dtype) for flag, truth in known.items()})
    builder.block.ops += trip.ops[:-1]
    return trip.yielded


def search_for(builder: Builder, findings: list[Value]) -> Block:
    """The builder's block, which then yields `findings` and has only what those need."""
    end = builder.op("yield", findings)
    remove_dead_ops(builder.block, lambda op: op is end)
    return builder.block


def obstacle_to_search(loop: Op, search: Block, while_running: dict[Value, int]) -> str:
    """Why it would be wrong or not pay, if so. The flags `while_running` hold in every trip that has a next.

    Safe because a search makes only loads that the loop makes too, of memory that the loop leaves alone, and gets the
    same bits from them.
    """
    ops = list(search.walk())
    loads = [op.result.type.size for op in loop.walk() if op.opcode == "load" and op.result.shape]
    if not loads:
        return "the loop loads no tile that could start early"
    if any(value.shape and value.type.size * _CHEAP > max(loads) for op in ops for value in op.results):
        return "its test needs the loop's tiles"
    if effect := next(filter(has_effect, ops), None):
        return f"its test needs the {effect.opcode} at {effect.span}"
    if blocker := _effect_before_loads(loop, {op.span for op in ops if op.opcode == "load"}, while_running):
        return f"its test reads memory, and must keep its order with the {blocker.opcode} at {blocker.span}"
    if reduces_floats(search) or any(op.opcode in ("mul", "dot") and op.result.dtype.is_float for op in ops):
        return "its test sums or multiplies floats, which a second copy might round otherwise"
    return ""


def _effect_before_loads(loop: Op, loads: set[Span | None], while_running: dict[Value, int]) -> Op | None:
    """An effect that may precede one of the loads at these places. A store just before a `return` does not."""
    (body,) = loop.blocks
    if loads and (effect := next(filter(has_effect, _reached(body, while_running)), None)):
        return effect
    for flag, truth in while_running.items():
        last_trip = _reached(body, {flag: 1 - truth})
        from_first_effect = list(dropwhile(lambda op: not has_effect(op), last_trip))
        if any(op.opcode == "load" and op.span in loads for op in from_first_effect):
            return from_first_effect[0]
    return None


def _reached(block: Block, known: dict[Value, int]) -> Iterator[Op]:
    """The ops in source order, less the arms that the `known` flags rule out."""
    for op in block.ops:
        if op.opcode != "if":
            yield from op.walk()
            continue
        for arm, truth in zip(op.blocks, (1, 0), strict=True):
            if known.get(op.operands[0], truth) == truth:
                yield from _reached(arm, known)
