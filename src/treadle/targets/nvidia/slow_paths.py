"""Keeps one copy of a library function's slow path for a group of elements, in place of one for each.

libdevice's sine is 20 instructions, and a branch around 80 more that reduce a huge angle in local memory. The short
form and its test are cut from the function's own text, so every result keeps its bits.
"""

from __future__ import annotations

import re
from functools import cache, partial, reduce

from treadle.ir import Block, Function, Value
from treadle.ir.types import i1, i32
from treadle.targets.nvidia.builder import PtxBuilder
from treadle.targets.nvidia.guarded_groups import Shortcut, each, take_shortcut

_FEWEST = 2
_BRANCH_AROUND = re.compile(r"(?s)(?P<start>.*?)@(?P<test>%\w+) bra\s+(?P<label>\w+);(?P<skipped>.*)\n(?P=label):")
_OF_THE_STACK = re.compile(r"^.*(?:__local_depot|%SP).*\n", re.MULTILINE)


def share_slow_paths(threads: Function, texts: set[str], capability: int) -> None:
    """`texts` are the expansions of the library's functions."""
    for shortcut in filter(None, map(_shortcut_of, sorted(texts))):
        take_shortcut(threads, shortcut, capability)


@cache
def _shortcut_of(text: str) -> Shortcut | None:
    """For a function of one operand whose first branch skips all its use of local memory."""
    parts = _BRANCH_AROUND.match(text)
    if not parts or "$2" in text or ".local" not in parts["skipped"]:
        return None
    start, end = _OF_THE_STACK.sub("", parts["start"]), text[parts.end() :]
    labels = [parts["label"], *re.findall(r"^(\w+):", parts["skipped"], re.MULTILINE)]
    if re.search(r"\bbra\b|\$0", start) or re.search("|".join([r"\.local", *(rf"\b{name}\b" for name in labels)]), end):
        return None
    test = f"{start}mov.pred $0, {parts['test']};\n}}"
    return Shortcut(text, _FEWEST, partial(_all_pass, test), each(start + end), partial(_in_a_loop, text))


def _all_pass(test: str, builder: PtxBuilder, operands: list[Value]) -> Value:
    return reduce(partial(builder.emit, "and"), [builder.pure(test, i1, operand) for operand in operands])


def _in_a_loop(text: str, builder: PtxBuilder, operands: list[Value]) -> list[Value]:
    """Registers cannot be indexed, so they queue: each trip takes the first, and puts its result last."""
    queue = [Value(operand.type) for operand in operands]
    with builder.inside(Block([Value(i32.scalar), *queue]), hoist=False) as body:
        builder.op("yield", [*queue[1:], builder.pure(text, queue[0].dtype, queue[0])])
    bounds = map(builder.index, (0, len(queue), 1))
    return builder.op("for", [*bounds, *operands], [value.type for value in queue], [body], rolled=True).results
