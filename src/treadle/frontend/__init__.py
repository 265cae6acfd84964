"""From Python source to tile IR. This package knows the syntax; `treadle.language` knows the typing."""

from treadle.frontend.build import DescriptorArgument, build_function
from treadle.language.source import ConstexprFunction, KernelSource, constexpr_function
from treadle.language.trace import Backend

__all__ = ["Backend", "ConstexprFunction", "DescriptorArgument", "KernelSource", "build_function", "constexpr_function"]
