"""A user's kernel inside a compiled function: which tensors it changes, and the copy that Inductor makes of it."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import treadle.language as tl
from treadle.errors import TreadleError
from treadle.frontend import KernelSource
from treadle.runtime import Autotuner, JITFunction, MockTensor, targets
from treadle.runtime.launch import accesses, arguments
from treadle.runtime.launch.arguments import Constant, Descriptor, Kind
from treadle.runtime.launch.options import parse_options
from treadle.runtime.launch.type_names import element_type


def find_accesses_in_tile_ir(wrap: Any) -> None:
    """torch finds the tensors that a user's kernel writes in Triton's MLIR, which treadle does not have."""

    def identify_accessed_tensors(*launch: Any) -> Any:  # torch 2.13
        from torch._inductor.dependencies import ReadWrites, StarDep
        from torch.utils._ordered_set import OrderedSet

        reads, writes = (OrderedSet[Any](map(StarDep, names)) for names in accessed_tensors(*launch))
        return wrap.TensorAccesses(ReadWrites(reads, writes, OrderedSet()), can_fuse_epilogue=False)

    wrap.identify_accessed_tensors = identify_accessed_tensors
    wrap.identify_mutated_tensors = lambda *launch: accessed_tensors(*launch)[1]  # torch 2.11


def accessed_tensors(
    kernel: Any, values: Mapping[str, Any], descriptors: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """The names of the arguments that a kernel reads and writes, under any of its configurations."""
    configs = [config.kwargs for config in kernel.configs] if isinstance(kernel, Autotuner) else [{}]
    kernel = kernel.fn if isinstance(kernel, Autotuner) else kernel
    tensors = [name for name in kernel.arg_names if _is_tensor(values.get(name))]
    reads, writes = set(), set()
    for config in configs:
        given = {**values, **config}
        try:
            kinds = [_kind(given.get(p.name, p.default), p, descriptors.get(p.name)) for p in kernel.params]
            target = targets.target_for(None)
            function = kernel.specialize(kinds, parse_options({}), target).function
        except TreadleError:  # the stand-in for a symbolic size may not compile; a real mistake is reported later
            return tensors, tensors
        pairs = zip(kinds, kernel.params, strict=True)
        owners = [parameter.name for kind, parameter in pairs for _ in arguments.divisor_bounds(kind, parameter)]
        reads |= {owners[at] for at in accesses.read(function)}
        writes |= {owners[at] for at in accesses.written(function)}
    return [name for name in tensors if name in reads], [name for name in tensors if name in writes]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor) or type(value).__name__ == "TensorBox"


def _kind(value: Any, parameter: arguments.Parameter, descriptor: Any) -> Kind:
    if descriptor:
        _, (block_shape,) = descriptor
        return Descriptor(element_type(value.dtype), tuple(map(int, block_shape)))
    if _is_tensor(value):
        value = MockTensor(value.dtype)
    elif type(value).__module__.startswith(("torch", "sympy")):  # a size, which may be symbolic
        known = getattr(value, "is_Integer", False)
        if parameter.is_constexpr and not known:
            raise TreadleError("any branch on a symbolic constexpr may be the one that is taken")
        return Constant(int(value)) if parameter.is_constexpr else arguments.kind_of(2, parameter)
    return arguments.kind_of(value, parameter)


def import_bare_names(wrapper: Any) -> None:
    """Inductor copies a user's kernel to a file, importing only those globals whose `__module__` is Triton's."""
    copy = wrapper.user_defined_triton_kernel_transitive_closure_source_code

    @functools.wraps(copy)
    def copy_with_imports(kernel: JITFunction, *args: Any, **kwargs: Any) -> str:
        text: str = copy(kernel, *args, **kwargs)
        text = text.replace(f": {tl.constexpr.__module__}.constexpr = ", ": tl.constexpr = ")
        return text + "".join(f"{line}\n" for line in dict.fromkeys(_imports(kernel, set())))

    wrapper.user_defined_triton_kernel_transitive_closure_source_code = copy_with_imports


def _imports(source: KernelSource, seen: set[KernelSource]) -> Iterator[str]:
    seen.add(source)
    names = {node.id for node in ast.walk(source.definition) if isinstance(node, ast.Name)}
    for name in sorted(names - {"tl"}):
        value = source.resolve(name)
        if isinstance(value, KernelSource) and not value.__module__.startswith("treadle"):
            if value not in seen:
                yield from _imports(value, seen)
        elif isinstance(value, tl.dtype):
            yield f"{name} = {value!r}"
        elif isinstance(value, ModuleType) and value.__name__.startswith("treadle"):
            yield f"import {value.__name__} as {name}"
        elif not isinstance(value, tl.constexpr) and str(getattr(value, "__module__", "")).startswith("treadle"):
            yield from _import_from_home(value, name)


def _import_from_home(value: object, name: str) -> list[str]:
    """The statement that imports `value` from treadle's shortest module that has it, if there is one."""
    homes = sorted((home for home in sys.modules if home.partition(".")[0] == "treadle"), key=len)
    for home in homes:
        for key, member in vars(sys.modules[home]).items():
            if member is value:
                return [f"from {home} import {key} as {name}"]
    return []
