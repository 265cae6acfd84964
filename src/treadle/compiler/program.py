"""A kernel's tile IR, from which its variants are built."""

from __future__ import annotations

import re
from collections.abc import Sequence

from treadle.binary import Binary
from treadle.ir import Function
from treadle.options import Options
from treadle.passes.accesses import access_widths, apply_widths, load_repeats_once
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.prepare import name_printing_programs, prepare
from treadle.targets import target_named


class Program:
    """One kernel for one signature and one set of constexprs. The interpreter runs `function`."""

    def __init__(self, function: Function, options: Options) -> None:
        self.function, self.options = function.clone(), options
        prepare(self.function, options.enable_fp_fusion)
        load_repeats_once(self.function)
        remove_dead_code(self.function.body)

    def access_widths(self, divisors: Sequence[int]) -> tuple[int, ...]:
        """What the accesses may assume, given a power of two up to 16 that divides each parameter.

        A pointer's divisor is in bytes, and -1 stands for an integer that may be negative. Launches with equal
        answers share one variant.
        """
        return access_widths(self.function, divisors)

    def compile(self, target: str, widths: tuple[int, ...], cautious: bool = False) -> Binary:
        """A `cautious` variant asks nothing of a launch: it has no tensor maps and no disjoint pairs."""
        from treadle.compiler.pipeline import Compilation

        function = self.function.clone()
        function.name = re.sub(r"^_$|[^A-Za-z0-9_]", lambda found: f"u{ord(found[0]):x}", function.name)
        apply_widths(function, widths)
        name_printing_programs(function)
        return Compilation(function, target_named(target), self.options, cautious).run()
