"""What `torch.compile` needs beyond `triton.compile`. Each of torch's modules is adapted once it has been imported."""

from __future__ import annotations

import ast
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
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
from treadle.runtime.tuning import trials
from treadle.runtime.tuning.snapshots import CannotRestore


def adapt() -> None:
    # The static launcher starts a cubin itself, knowing nothing of roles, tensor maps or a persistent grid.
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
    sys.meta_path.insert(0, _Adapter())
    for name, change in _CHANGES.items():
        if name in sys.modules:
            change(sys.modules[name])


class _Adapter:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _CHANGES else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _CHANGES[name](module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _without_static_launcher(config: Any) -> None:
    if getattr(config, "use_static_cuda_launcher", False):
        config.use_static_cuda_launcher = False


def _refuse_cpp_wrapper(graph: Any) -> None:
    validate = graph.GraphLowering.validate_can_generate_cpp_wrapper

    def refuse(lowering: Any) -> None:
        if lowering.device_type != "cpu" or graph.config.cpu_backend == "triton":
            raise TreadleError(
                "cpp_wrapper and AOTInductor launch kernels from C++ by Triton's conventions, which treadle's kernels "
                "do not follow: use torch.compile without them"
            )
        validate(lowering)

    graph.GraphLowering.validate_can_generate_cpp_wrapper = refuse


def _find_accesses_in_tile_ir(wrap: Any) -> None:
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


def _restore_after_trials(heuristics: Any) -> None:
    """Inductor times a user's kernel on the program's own tensors, and copies only those in `restore_value`."""
    tuner = heuristics.CachingAutotuner
    bench, reset = tuner.bench, tuner.reset_to_zero_args

    @functools.wraps(bench)
    def bench_in_trials(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.custom_kernel:  # Inductor knows what its own kernels change
            return bench(self, *args, **kwargs)
        try:
            with trials.Trials():
                return bench(self, *args, **kwargs)
        except CannotRestore as reason:
            trials.warn_not_tuned(self.fn.__name__, reason)
            return math.inf

    @functools.wraps(reset)
    def restore_and_reset(self: Any, *args: Any, **kwargs: Any) -> None:
        """This comes before each trial."""
        if under_way := trials.current.get():
            under_way.restore()
        reset(self, *args, **kwargs)

    tuner.bench, tuner.reset_to_zero_args = bench_in_trials, restore_and_reset


def _import_bare_names(wrapper: Any) -> None:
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


_CHANGES: dict[str, Callable[[Any], None]] = {
    "torch._inductor.config": _without_static_launcher,
    "torch._inductor.graph": _refuse_cpp_wrapper,
    "torch._inductor.codegen.wrapper": _import_bare_names,
    "torch._inductor.runtime.triton_heuristics": _restore_after_trials,
    "torch._higher_order_ops.triton_kernel_wrap": _find_accesses_in_tile_ir,
}
