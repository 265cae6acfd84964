"""The front end's entry: a kernel's source and the kinds of its arguments in, tile IR out."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from treadle import ir
from treadle.abi.options import Options
from treadle.errors import CompilationError
from treadle.frontend.diagnosis import cause_of, located
from treadle.frontend.inliner import Inliner
from treadle.language import dtypes
from treadle.language.conversion import reinterpret
from treadle.language.source import KernelSource
from treadle.language.trace import ACTIVE, Backend
from treadle.language.values import rebuild, tensor, unwrap
from treadle.language.windows import make_tensor_descriptor
from treadle.support.switches import is_on


class DescriptorArgument(NamedTuple):
    """A descriptor made on the host. Its parameters are the base, the i32 extents, and all i64 strides but the last."""

    dtype: ir.DType | dtypes.dtype
    block_shape: Sequence[int]
    padding: str = "zero"


def _language_type(type: ir.DType | dtypes.dtype) -> dtypes.dtype:
    return dtypes.from_ir(type) if isinstance(type, ir.DType) else type


def _declare(body: ir.Block, name: str, argument: Any) -> Any:
    """Add the parameters that `argument` needs to `body`, and return the value that the kernel sees."""
    if isinstance(argument, DescriptorArgument):
        rank = len(argument.block_shape)
        base = _declare(body, name, dtypes.pointer_type(_language_type(argument.dtype)))
        shape = _declare(body, f"{name}_shape", (dtypes.int32,) * rank)
        strides = _declare(body, f"{name}_stride", (dtypes.int64,) * (rank - 1))
        return make_tensor_descriptor(base, shape, (*strides, 1), argument.block_shape, argument.padding)
    if isinstance(argument, tuple):
        labels = getattr(argument, "_fields", range(len(argument)))
        parts = zip(labels, argument, strict=True)
        return rebuild(argument, [_declare(body, f"{name}_{label}", part) for label, part in parts])
    if isinstance(argument, ir.DType | dtypes.dtype):
        type = _language_type(argument)
        body.args.append(ir.Value(type.ir.scalar, name=name))
        return tensor(body.args[-1], type)
    return unwrap(argument)


def _argument(body: ir.Block, source: KernelSource, name: str, arguments: Mapping[str, object]) -> Any:
    parameter = source.signature.parameters[name]
    if name not in arguments:
        if parameter.default is parameter.empty:
            raise CompilationError(f"{source.__name__} needs the argument `{name}`")
        return unwrap(parameter.default)
    value = _declare(body, name, arguments[name])
    if (
        _means_const(parameter.annotation)
        and isinstance(value, tensor)
        and isinstance(value.dtype, dtypes.pointer_type)
    ):
        return reinterpret(value, dtypes.pointer_type(value.dtype.element_ty, const=True))
    return value


def _means_const(annotation: object) -> bool:
    if isinstance(annotation, str):
        return annotation.split(".")[-1] == "const"
    return annotation is dtypes.const


def build_function(
    source: KernelSource, arguments: Mapping[str, object], options: Options, backend: Backend | None = None
) -> ir.Function:
    """The IR of `source` for these arguments.

    A type, of the IR or of the language, stands for a run-time scalar or pointer, and gives one parameter. Tuples and
    descriptors give one for each run-time part, in order. Anything else, a `constexpr` above all, is a constant.

    Types are those of Triton 3.9, unless only those of 3.6 make the kernel valid (`language/widening.py`).
    """
    trace = Inliner(source, options, backend or Backend())
    try:
        return _build(trace, arguments)
    except CompilationError as error:
        if not trace.releases_differ:
            raise
        mistake = error
    trace = Inliner(source, options, trace.backend)
    trace.follows_36 = True
    with suppress(CompilationError):
        return _build(trace, arguments)
    raise mistake


def _build(trace: Inliner, arguments: Mapping[str, object]) -> ir.Function:
    source = trace.kernel
    body = trace.block
    span = trace.span = source.span(source.definition)
    token = ACTIVE.set(trace)
    try:
        scope = {name: _argument(body, source, name, arguments) for name in source.arg_names}
        trace.run(source, scope)
        trace.op("yield")
    except Exception as error:
        if is_on(os.environ.get("TREADLE_TRACEBACK")):
            raise
        innermost = trace.stack[-1] if trace.stack else source
        raise located(error, innermost, trace.span) from cause_of(error)
    finally:
        ACTIVE.reset(token)
    return ir.Function(source.__name__, body, span)
