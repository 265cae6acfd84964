"""The way from tile IR to a binary."""

from treadle.compiler.program import Program
from treadle.compiler.variants import Variants, Widths

__all__ = ["Program", "Variants", "Widths"]
