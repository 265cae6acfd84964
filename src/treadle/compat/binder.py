"""The steps of Triton's own launch, which servers and tuners take by hand in order to compile ahead.

    kernels, keys, target, backend, binder = kernel.device_caches[device]
    named, specialization, options = binder(x, 48, BLOCK=64)  # [("*fp32", "D"), ("i32", "D"), ("constexpr", 64)]

A specialisation here has only what Triton tells apart. One warm-up with placeholders serves all launches that share it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from inspect import unwrap
from operator import getitem
from typing import Any

import treadle.language as tl
from treadle.compat.backends import MULTIPLE_OF_16, BaseBackend
from treadle.language.source import KernelSource, fingerprint
from treadle.runtime import aot, targets
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.jit import JITFunction
from treadle.runtime.launch import arguments
from treadle.runtime.launch.arguments import Constant, Group, Kind, Parameter

_kernels_only = JITFunction.create_binder


def extend_kernels() -> None:
    """Give `jit` functions the internal attributes that Triton's have."""
    KernelSource.get_capture_scope = _capture_scope  # type: ignore[attr-defined]
    JITFunction.create_binder = _create_binder  # type: ignore[method-assign, assignment]
    JITFunction.ASTSource = aot.SourceForLaunches  # type: ignore[attr-defined]
    JITFunction.CompiledKernel = CompiledKernel  # type: ignore[attr-defined]
    JITFunction.compile = staticmethod(aot.compile)  # type: ignore[attr-defined]


def _capture_scope(source: KernelSource) -> dict[str, Any]:
    """The names that a kernel can see: its module's, and those of the functions around it."""
    function = unwrap(source.fn)
    enclosing = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is still empty
            enclosing[name] = cell.cell_contents
    module: dict[str, Any] = source.__globals__
    return module | enclosing if enclosing else module


def _create_binder(function: JITFunction) -> tuple[Any, ...]:
    target = targets.GPUTarget.named(targets.target_for(targets.default_device()))
    return *_kernels_only(function), {}, target, BaseBackend(target), partial(_bind, function)


def _bind(function: JITFunction, /, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], list[Any], dict[str, Any]]:
    options, values = function._bind(*args, **kwargs)
    specialization = [
        _specialization(value, function.kind_at(parameter.num, value), parameter)
        for parameter, value in zip(function.params, values, strict=True)
    ]
    given = {name: value for name, value in sorted(options.items()) if name in kwargs}
    return dict(zip(function.arg_names, values, strict=True)), specialization, given


def _specialization(value: Any, kind: Kind, parameter: Parameter) -> tuple[Any, Any]:
    """An argument's type, and a constant's value or else the argument's marks."""
    if isinstance(kind, Constant):
        return "constexpr", kind.value
    if isinstance(kind, Group):
        items = [_specialization(*pair, parameter) for pair in zip(value, kind.items, strict=True)]
        return tuple(spelling for spelling, _ in items), tuple(marks for _, marks in items)
    (_, max_divisor), *_ = arguments.divisor_bounds(kind, parameter)
    if not isinstance(kind, tl.dtype) or max_divisor < 16:
        return arguments.spelling_of(kind), None
    (divisor,) = arguments.divisors_of(arguments.leaves_of(value, kind))
    return arguments.spelling_of(kind), MULTIPLE_OF_16 if divisor == 16 else ""


def compute_cache_key(known_keys: object, specialization: Sequence[Any], options: object) -> str:
    return f"{fingerprint(tuple(specialization))}{options}"


def find_paths_if(tree: Any, is_wanted: Callable[[aot.Path, Any], bool]) -> list[aot.Path]:
    """The positions, within lists and tuples, of the wanted leaves."""

    def paths(node: Any, path: aot.Path) -> Iterator[aot.Path]:
        if isinstance(node, list | tuple):
            for at, item in enumerate(node):
                yield from paths(item, (*path, at))
        elif is_wanted(path, node):
            yield path

    return list(paths(tree, ()))


def get_iterable_path(tree: Any, path: aot.Path) -> Any:
    return reduce(getitem, path, tree)


def serialize_specialization_data(
    name: str,
    signature: Mapping[str, Any],
    constants: Mapping[aot.Path, Any],
    attrs: Mapping[aot.Path, Any],
    options: object,
    key: str,
    target: targets.GPUTarget,
) -> str:
    """As JSON, for a log. `preload` takes only what the compile hooks give."""
    fields: dict[str, object] = {"name": name, "signature": signature, "key": key}
    fields |= {"options": vars(options), "target": target._asdict()}
    fields |= {"constant_keys": list(constants), "constant_vals": list(constants.values())}
    fields |= {"attrs_keys": list(attrs), "attrs_vals": list(attrs.values())}
    return json.dumps(fields, default=fingerprint)
