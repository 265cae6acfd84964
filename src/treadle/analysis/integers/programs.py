"""The exact bounds of a launch's scalars, from their values in each of its programs.

Bounds forget how values go together. Kernels for AMD's chips deal their programs out to the dies, as in

    pid = pid % 8 * per_die + pid // 8

and by bounds alone, the result may lie beyond the last tile. Working it out for every program shows that it does not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.analysis.integers.bounds import Bounds, bounded
from treadle.ir import Block, Op, Value

_Numbers = NDArray[np.int64]  # one for each program, or one for all

_MAX_PROGRAMS = 1 << 16  # which take a few milliseconds
_LARGEST = 1 << 31  # of a number that is followed, so that no product overflows

_RULES: dict[str, Callable[..., _Numbers]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "select": np.where, "cast": np.positive,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
    "rem": np.fmod, "div": lambda a, b: (a - np.fmod(a, b)) // b,
}  # fmt: skip


def bounds_by_program(body: Block, arguments: Mapping[Value, int], grid: Sequence[int]) -> dict[Value, Bounds]:
    """Of the integer scalars outside loops that follow from `arguments` and the grid, and in no program overflow."""
    if not 0 < math.prod(grid) <= _MAX_PROGRAMS:
        return {}
    programs = _Programs(grid)
    for parameter, number in arguments.items():
        if abs(number) <= _LARGEST:
            programs.keep(parameter, np.array(number))
    programs.run(body)
    return {
        value: bounded(value.dtype, int(numbers.min()), int(numbers.max()), int(np.bitwise_or.reduce(numbers, None)))
        for value, numbers in programs.known.items()
    }


class _Programs:
    def __init__(self, grid: Sequence[int]) -> None:
        self.grid, self.ids = grid, np.indices(grid, sparse=True)
        self.known: dict[Value, _Numbers] = {}

    def keep(self, value: Value, numbers: _Numbers) -> None:
        least, most = value.dtype.limits
        if max(least, -_LARGEST) <= numbers.min() and numbers.max() <= min(most, _LARGEST):
            self.known[value] = numbers.astype(np.int64)

    def run(self, block: Block) -> None:
        for op in block.ops:
            if op.opcode == "if":
                self._run_branch(op)
            elif len(op.results) == 1 and not op.result.shape and op.result.dtype.is_integer:
                numbers = self._result(op)
                if numbers is not None:
                    self.keep(op.result, np.asarray(numbers))

    def _run_branch(self, op: Op) -> None:
        """All programs run both arms, which can only widen the bounds within those."""
        then, otherwise = op.blocks
        self.run(then)
        self.run(otherwise)
        for result, first, second in zip(op.results, then.yielded, otherwise.yielded, strict=True):
            sources = op.operands[0], first, second
            if all(source in self.known for source in sources):
                self.keep(result, _RULES["select"](*(self.known[source] for source in sources)))

    def _result(self, op: Op) -> _Numbers | None:
        if op.opcode == "const":
            return np.array(int(op.attrs["value"])) if abs(op.attrs["value"]) <= _LARGEST else None
        if op.opcode == "program_id":
            return self.ids[op.attrs["axis"]]
        if op.opcode == "num_programs":
            return np.array(self.grid[op.attrs["axis"]])
        if op.opcode not in _RULES or not all(value in self.known for value in op.operands):
            return None
        operands = [self.known[value] for value in op.operands]
        if op.opcode in ("div", "rem") and not operands[1].all():
            return None
        return _RULES[op.opcode](*operands)
