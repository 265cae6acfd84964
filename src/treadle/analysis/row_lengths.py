"""Specialises on roughly how much of a long row its mask keeps.

`arange(0, BLOCK) < N`, with BLOCK the next power of two, drops up to half of the tile. Knowing N to an eighth of BLOCK
decides the mask for most registers. The dropped ones then all hold `other`, so their arithmetic is done once, and
they take no registers.
"""

from __future__ import annotations

from treadle.analysis.queries import behind
from treadle.ir import Function, Value

_SHORTEST_ROW, _PARTS = 2048, 8
_MIN_PARTS = _PARTS // 2  # all shorter rows share one variant


def measured_parameters(function: Function) -> tuple[tuple[int, int], ...]:
    """The position of each parameter that bounds a long row, and an eighth of that row."""
    steps: dict[int, int] = {}
    for op in function.walk():
        if op.opcode == "lt":
            index, bound = (behind(value, "broadcast", "reshape") for value in op.operands)
            if index.made_by("arange") and index.type.size >= _SHORTEST_ROW and bound in function.params:
                steps.setdefault(function.params.index(bound), index.type.size // _PARTS)
    return tuple(steps.items())


def parts_of(length: int, step: int) -> int:
    """How many steps a row has. Up to half of the block is one case, and more than all of it another."""
    return min(max(-(-length // step), _MIN_PARTS), _PARTS + 1)


def value_range(parameter: Value, step: int, parts: int) -> tuple[int, int]:
    """What `parameter` lies in, given `parts_of` it, or 0 if that is unknown.

    Safe because each launch works out `parts` from its argument, and gets the variant for that.
    """
    low, high = parameter.dtype.limits
    if parts > _MIN_PARTS:
        low = (parts - 1) * step + 1
    if 0 < parts <= _PARTS:
        high = parts * step
    return low, high
