"""Places on the general path where a tool may stand in for the runtime, or work around it. Shortcuts pass none."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Seam:
    """Decorates a function. Each of `tools` is called in its place, with what it stands for and then the arguments."""

    def __init__(self) -> None:
        self.tools: list[Callable[..., Any]] = []  # the last is called first

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def intercepted(*args: P.args, **kwargs: P.kwargs) -> R:
            call: Callable[..., R] = function
            for tool in self.tools:
                call = partial(tool, call)
            return call(*args, **kwargs)

        return intercepted


jit_launch = Seam()  # of a `jit` function
direct_launch = Seam()  # of a compiled kernel, as Inductor makes them
compilation = Seam()  # `triton.compile`
