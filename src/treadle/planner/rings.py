"""Which loads are worth a ring."""

from __future__ import annotations

from functools import cache

from treadle.analysis.queries import holds_dot
from treadle.ir import Effect, Op, effect_of
from treadle.schedule.facts import KernelFacts

_SMALLEST_TILE = 16  # bytes


def loads_for_rings(facts: KernelFacts) -> dict[Op, Op | None]:
    """Those of the innermost loops with dots, each with its loop; and the dots' other operands, with None."""

    @cache
    def is_innermost_with_dots(loop: Op) -> bool:
        return holds_dot(loop) and not any(op.opcode == "for" and holds_dot(op) for op in loop.blocks[-1].walk())

    loads: dict[Op, Op | None] = {}
    for op in facts.ops.values():
        if op.opcode != "load" or op.result.type.bytes < _SMALLEST_TILE or effect_of(op) is not Effect.READ:
            continue
        loop = next((outer for outer in reversed(facts.nesting[op]) if outer.opcode != "if"), None)
        if loop and is_innermost_with_dots(loop):
            loads[op] = loop
        elif all(user.opcode == "to_shared" for user in facts.users[op.result]):
            loads[op] = None
    return loads
