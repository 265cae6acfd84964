"""The kernel that is being built, to which the language's operations append IR."""

from __future__ import annotations

import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar, Unpack

from treadle import ir
from treadle.abi.options import Options
from treadle.errors import CompilationError
from treadle.ir import Attributes
from treadle.ir.matrix import ScaledDots
from treadle.language.dtypes import dtype
from treadle.language.values import constexpr, tensor, unwrap

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

MAX_KERNEL_SIZE = 250_000


class Backend(NamedTuple):
    """All that the language knows of the target. The first three fields are those of Triton's `GPUTarget`."""

    backend: str = "cpu"
    arch: int | str = "cpu"
    warp_size: int = 32
    dot_precision: str = "ieee"  # of an f32 dot that names none
    scaled_dots: ScaledDots | None = None  # if its matrix instructions take scales
    as_python: bool = False  # whether `print`, `assert` and `breakpoint` are Python's: see `as_python.py`


class Trace(ir.Builder, ABC):
    def __init__(self, options: Options, backend: Backend) -> None:
        super().__init__()
        self.options, self.backend = options, backend
        self.size = 0
        self.follows_36 = False  # whether types are Triton 3.6's, and not 3.9's: see `widening`
        self.releases_differ = False  # whether that may have mattered so far

    def grow(self, count: int = 1) -> None:
        """Count ops, statements, turns of unrolled loops and items, so that no kernel can exhaust time or memory."""
        self.size += count
        if self.size > MAX_KERNEL_SIZE:
            raise CompilationError(
                f"the kernel has more than {MAX_KERNEL_SIZE} statements and operations after unrolling and inlining: "
                "use `range` in place of a long `static_range`"
            )

    @abstractmethod
    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call anything that a kernel may call."""


ACTIVE: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    try:
        return ACTIVE.get()
    except LookupError:
        raise ValueError("the tile language only works inside a kernel: is @jit missing?") from None


def emit(opcode: str, result: dtype, shape: ir.Shape, *operands: tensor, **attrs: Unpack[Attributes]) -> tensor:
    """Append an op with one result."""
    trace = current()
    trace.grow()
    op = ir.Op(opcode, [x.handle for x in operands], [ir.tile(result.ir, shape)], attrs, (), trace.span)
    trace.block.ops.append(op)
    return tensor(op.results[0], result)


def warn(message: str) -> None:
    """Warn about the source line that is being compiled."""
    span = current().span
    assert span is not None
    warnings.warn_explicit(message, UserWarning, span.file, span.line)


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` part of the language. It gets plain values, whoever calls it."""

    @functools.wraps(function)
    def wrapper(*args: Any, _semantic: object = None, _generator: object = None, **kwargs: Any) -> Any:
        plain = [unwrap(x) if isinstance(x, constexpr | list | tuple) else x for x in args]
        try:
            return function(*plain, **{name: unwrap(x) for name, x in kwargs.items()})
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            raise CompilationError(str(error)) from None  # the arguments did not fit the signature

    vars(wrapper).update(__triton_builtin__=True, is_operation=True)
    return wrapper


def method(function: Callable[P, R]) -> Callable[P, R]:
    """An `operation` that is also a method of tensors."""
    wrapper = operation(function)
    setattr(tensor, function.__name__, wrapper)
    return wrapper


def builtin(function: F) -> F:
    """Let kernels call a library's own Python function, with `constexpr`s and `_semantic` as Triton passes them."""
    vars(function)["__triton_builtin__"] = True
    return function


def must_use_result(subject: Any, advice: str = "") -> Any:
    """A decorator, with or without advice, that makes it an error to drop a function's result."""
    if isinstance(subject, str):
        return lambda function: must_use_result(function, subject)
    subject._must_use_result = advice
    return subject
