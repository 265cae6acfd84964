"""The parts of the Python code that is generated for launches, where each call and each lookup counts."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

# It takes a name as bytes, and gives bytes or None. The dict behind `os.environ` is private to CPython, but each public
# way to read it, the C library's included, adds at least a tenth to a launch's host time.
getenv: Callable[[bytes], bytes | None] = os.environ._data.get  # type: ignore[attr-defined]


class Memo(dict[Any, Any]):
    """A function's recent results, by argument. A hit costs one subscript."""

    SIZE = 4096

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __missing__(self, key: Any) -> Any:
        if len(self) >= self.SIZE:
            self.clear()
        result = self[key] = self.function(key)
        return result


def define(name: str, parameters: Sequence[str], body: Sequence[str], scope: dict[str, Any]) -> Callable[..., Any]:
    """A function from its source, with `scope` for globals."""
    source = "\n    ".join([f"def generated({', '.join(parameters)}):", *body])
    exec(compile(source, f"<launch of {name}>", "exec"), scope)
    function: Callable[..., Any] = scope.pop("generated")
    function.__code__ = function.__code__.replace(co_name=name)
    function.__name__ = function.__qualname__ = name
    return function
