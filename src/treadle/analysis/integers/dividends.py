"""Finds the dividends that are negative only in a grid so large that an index wraps.

In `(pid * 1024 + arange(0, 1024)) % 200`, the code cannot rule that out, so each element would need a signed division
of its own. A launch rules it out by its grid alone. Claims that depend on its arguments are not made: ordinary
launches might fail those.
"""

from __future__ import annotations

from treadle.analysis.integers.alignment import Claim
from treadle.analysis.integers.bounds import MAX_GRID
from treadle.analysis.integers.claims import LaunchTest
from treadle.analysis.integers.strides import Need
from treadle.ir import Function, Op

_MIDDLING_GRID = (1 << 10,) * 3


def signed_divisions(function: Function) -> list[Op]:
    """Of tiles, by constants."""
    divisions = (op for op in function.walk() if op.opcode in ("div", "rem") and op.operands[1].constant is not None)
    return [op for op in divisions if op.result.shape and op.result.dtype.kind == "int"]


def claims_on_dividends(function: Function) -> dict[int, Claim]:
    """By the position among `signed_divisions`."""
    claims = [Claim(op.operands[0], Need.NONNEGATIVE) for op in signed_divisions(function)]
    if not claims:
        return {}
    test = LaunchTest(function, claims)
    only_in_huge_grids = test.unproved_within(MAX_GRID) - test.unproved_within(_MIDDLING_GRID)
    return {at: claim for at, claim in enumerate(claims) if claim in only_in_huge_grids}
