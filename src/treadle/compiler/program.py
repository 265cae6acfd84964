"""A kernel's tile IR, from which its variants are built."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.binary import Binary
from treadle.ir import Function
from treadle.options import Options


class Program:
    """One kernel for one signature and one set of constexprs. The interpreter runs `function`."""

    def __init__(self, function: Function, options: Options) -> None:
        self.function, self.options = function, options

    def access_widths(self, divisors: Sequence[int]) -> tuple[int, ...]:
        """What the accesses may assume, given a power of two up to 16 that divides each parameter.

        A pointer's divisor is in bytes. Launches with equal answers share one variant.
        """
        raise NotImplementedError

    def compile(self, target: str, widths: tuple[int, ...], cautious: bool = False) -> Binary:
        """A `cautious` variant asks nothing of a launch: it has no tensor maps and no disjoint pairs."""
        raise NotImplementedError
