"""From Python source to tile IR. This package knows the syntax; `treadle.language` knows the typing.

One activation of a function is a `Loops`, which builds on `Statements`, which builds on `Expressions`. They walk the
syntax tree as Python would, but a tensor stands for a value that only exists at run time, and operations on it append
IR. The `Inliner` makes the activations.
"""

from treadle.frontend.build import DescriptorArgument, build_function
from treadle.language.source import ConstexprFunction, KernelSource, constexpr_function
from treadle.language.trace import Backend

__all__ = ["Backend", "ConstexprFunction", "DescriptorArgument", "KernelSource", "build_function", "constexpr_function"]
