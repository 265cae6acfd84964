"""Calls. Functions of the tile language are inlined; Python's own are run at compile time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.abi.options import Options
from treadle.errors import CompilationError
from treadle.frontend.expressions import BoundMethod
from treadle.frontend.frame import Frame, Scope
from treadle.frontend.statements import run_function
from treadle.language.aggregate import Aggregate
from treadle.language.source import ConstexprFunction, KernelSource
from treadle.language.trace import Backend, Trace
from treadle.language.values import Composite, List, constexpr, describe, tensor, unwrap
from treadle.support.signatures import signature_of

MAX_CALL_DEPTH = 48


def _bind(source: KernelSource, args: Sequence[Any], kwargs: dict[str, Any]) -> Scope:
    all_positional = not kwargs and len(args) == len(source.arg_names) == len(source.definition.args.args)
    if all_positional:  # the usual case, which `Signature.bind` takes much longer over
        return dict(zip(source.arg_names, args, strict=True))
    try:
        bound = source.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise CompilationError(f"{source.__name__}({', '.join(source.arg_names)}): {error}") from None
    bound.apply_defaults()
    return {name: unwrap(value) for name, value in bound.arguments.items()}


def _wrapped(value: Any) -> Any:
    """`value` as a library's builtin expects it from Triton."""
    if type(value) in (tuple, List):
        return tuple(map(_wrapped, value))
    return value if isinstance(value, tensor | Composite | tuple) else constexpr(value)


class Inliner(Trace):
    """The trace of one kernel, which runs each function that the kernel calls in a frame of its own."""

    def __init__(self, kernel: KernelSource, options: Options, backend: Backend) -> None:
        super().__init__(options, backend)
        self.kernel = kernel
        self.stack: list[KernelSource] = []  # the functions that are being inlined; an error leaves it as it was

    def run(self, source: KernelSource, scope: Scope) -> Any:
        """Append the body of `source`, and return its result."""
        if len(self.stack) > MAX_CALL_DEPTH:
            raise CompilationError(f"calls nest more than {MAX_CALL_DEPTH} deep: recursion must end on constexprs")
        call_site = self.span
        caller = call_site if self.stack else None
        self.stack.append(source)
        result = run_function(Frame(self, self.kernel, source, caller, scope))
        self.stack.pop()
        self.span = call_site
        return result

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if getattr(function, "is_operation", False):
            return function(*args, **kwargs)
        if isinstance(function, BoundMethod):
            return self.call(function.function, [function.owner, *args], kwargs)
        if isinstance(function, KernelSource) and not isinstance(function, ConstexprFunction):
            return self.run(function, _bind(function, args, kwargs))
        if isinstance(function, type) and issubclass(function, Aggregate):
            return self._construct(function, args, kwargs)
        if not callable(function):
            raise CompilationError(f"{describe(function)} cannot be called")
        is_python_method = isinstance(getattr(function, "__self__", None), Aggregate)
        if is_python_method or getattr(function, "__triton_builtin__", False):
            return self._call_builtin(function, args, kwargs)
        return unwrap(function(*args, **kwargs))

    def _call_builtin(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(getattr(function, "__func__", function), ConstexprFunction):
            return unwrap(function(*args, **kwargs))
        parameters = signature_of(function).parameters
        named = {name: _wrapped(value) for name, value in kwargs.items()}
        for name in ("_semantic", "_generator"):  # Triton passes its compiler to a builtin that asks for it
            if name in parameters:
                named[name] = self
        return unwrap(function(*map(_wrapped, args), **named))

    def _construct(self, cls: type[Aggregate], args: Sequence[Any], kwargs: dict[str, Any]) -> Aggregate:
        instance = object.__new__(cls)
        self._call_builtin(cls.__init__, [instance, *args], kwargs)
        if missing := [name for name in cls.fields if not hasattr(instance, name)]:
            raise CompilationError(f"the constructor of {cls.__name__} does not set `{missing[0]}`")
        return instance
