"""Works out the bounds of just the values that are asked for, by the transfer functions of `bounds.py`.

It follows no value round a loop, as `dataflow.py` does. So it can serve a function that is still being built.
"""

from __future__ import annotations

from collections.abc import Mapping

from treadle.analysis.integers import bounds
from treadle.analysis.integers.bounds import Bounds
from treadle.ir import Value


class KnownBounds:
    def __init__(self, given: Mapping[Value, Bounds] | None = None) -> None:
        self._known = dict(given or {})

    def __getitem__(self, value: Value) -> Bounds:
        return self._known.get(value) or self._work_out(value)

    def assume(self, value: Value, more: Bounds) -> Value:
        """The caller vouches for `more`."""
        self._known[value] = bounds.intersection(value.dtype, self[value], more)
        return value

    def _work_out(self, wanted: Value) -> Bounds:
        """With a stack of its own, since a chain of ops can be longer than Python's."""
        known, stack = self._known, [wanted]
        while stack:
            value = stack.pop()
            op = value.op
            if op is None or not bounds.has_rule(op):
                known[value] = bounds.anything(value.dtype)
            elif missing := [operand for operand in op.operands if operand not in known]:
                stack += (value, *missing)
            elif value not in known:
                known[value] = bounds.transfer(op, [known[operand] for operand in op.operands])
        return known[wanted]
