"""The way from tile IR to a binary."""

from treadle.compiler.prepared import PreparedKernel
from treadle.compiler.variants import Variants, Widths

__all__ = ["PreparedKernel", "Variants", "Widths"]
