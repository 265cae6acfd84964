"""From Python source to tile IR. This package knows the syntax; `treadle.language` knows the typing.

It walks a function's syntax tree as Python would, but a tensor stands for a value that only exists at run time, and
operations on it append IR. Each call has one `Frame`, and plain functions over it handle each kind of syntax:

    build            the entry: parameters in, a function or a located error out
    inliner          calls, each of which runs a body in a new frame
    statements       runs statements
    branches, loops  build the IR's `if`, `for` and `while`, and merge the variables that they assign
    lists            changes lists, by giving their variables new ones
    expressions      evaluates expressions
    names            reads and binds names

A call leads back to the top of that list only through `Trace.call`.
"""

from treadle.frontend.build import DescriptorArgument, build_function
from treadle.language.source import ConstexprFunction, KernelSource, constexpr_function
from treadle.language.trace import Backend

__all__ = ["Backend", "ConstexprFunction", "DescriptorArgument", "KernelSource", "build_function", "constexpr_function"]
