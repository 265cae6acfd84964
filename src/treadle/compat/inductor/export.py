"""AOTInductor and `cpp_wrapper`, whose generated C++ loads each kernel's image and launches it itself.

That code passes Triton's parameters, grid, block and shared memory, perhaps in a process that has no treadle. Inductor
marks such kernels with `store_cubin`. Those are compiled as portable variants, and its tuner times just what is saved.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from treadle.abi.contract import Grid
from treadle.errors import TreadleError
from treadle.runtime.aot import ASTSource, largest_grid
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.specialization import Specialization

_compiling: ContextVar[tuple[Any, Any]] = ContextVar("compiling")  # Inductor's tuner, and one of its configurations

# The grids whose first axis has cdiv(xnumel, XBLOCK) programs.
_BLOCKS_OF_XNUMEL = ("Grid1D", "Grid2D", "Grid3D", "Grid2DWithYZOverflow")


class InductorSource(ASTSource):
    """Unless Inductor saves a kernel, it launches it through treadle, and a portable variant would never run."""

    def compiled(self, specialization: Specialization) -> CompiledKernel:
        tuner, config = _compiling.get((None, None))
        if tuner is None or specialization.target == "cpu" or not tuner.inductor_meta.get("store_cubin"):
            kernel = self.likely_variant(specialization, _likely_grid(tuner, config))
            kernel.keeps_scale = tuner is not None  # it tunes for one size too, and a build would stall its first step
            kernel.has_fixed_signature = tuner is not None and not tuner.custom_kernel
            return kernel
        kernel = self.portable_variant(specialization, _largest_grid_of(tuner, config, specialization.target))
        kernel.is_pinned = True
        return kernel


def _likely_grid(tuner: Any, config: Any) -> Grid | None:
    """From Inductor's hints, which are the sizes that it saw, rounded up. Templates and users' kernels have none."""
    if tuner is None or not tuner.size_hints or tuner.inductor_meta.get("grid_type") not in _BLOCKS_OF_XNUMEL:
        return None
    x, y, z = (-(-tuner.size_hints.get(axis, 1) // config.kwargs.get(f"{axis.upper()}BLOCK", 1)) for axis in "xyz")
    return x, y, z


def _largest_grid_of(tuner: Any, config: Any, target: str) -> Grid:
    """With the bound on its first axis, `program_id * XBLOCK` cannot wrap, and `xindex % n` keeps its wide loads.

    Safe because Inductor works out the grid from `xnumel`, which the signature says is an i32.
    """
    x, y, z = largest_grid(target)
    counts_blocks = tuner.inductor_meta.get("grid_type") in _BLOCKS_OF_XNUMEL and "XBLOCK" in config.kwargs
    if counts_blocks and tuner.triton_meta["signature"].get("xnumel") == "i32":
        x = -(-x // config.kwargs["XBLOCK"])
    return x, y, z


def compile_for_its_launcher(heuristics: Any) -> None:
    tuner = heuristics.CachingAutotuner
    precompile, save = tuner._precompile_config, tuner.save_gpu_kernel

    @functools.wraps(precompile)
    def precompile_for_launcher(self: Any, config: Any) -> Any:
        token = _compiling.set((self, config))
        try:
            return precompile(self, config)
        finally:
            _compiling.reset(token)

    @functools.wraps(save)
    def save_if_portable(self: Any, stream: Any, launcher: Any) -> None:
        if not launcher.bin.is_pinned:
            raise TreadleError(f"{launcher.bin.name} cannot be saved: it was compiled without `triton.store_cubin`")
        save(self, stream, launcher)

    heuristics.ASTSource = InductorSource
    tuner._precompile_config, tuner.save_gpu_kernel = precompile_for_launcher, save_if_portable


def refuse_on_the_cpu(graph: Any) -> None:
    validate = graph.GraphLowering.validate_can_generate_cpp_wrapper

    def validate_device(lowering: Any) -> None:
        if "cpu" in lowering.device_types and graph.config.cpu_backend == "triton":
            raise TreadleError(
                "cpp_wrapper and AOTInductor need machine code, and treadle interprets a kernel on the CPU: "
                'set torch._inductor.config.cpu_backend to "cpp"'
            )
        validate(lowering)

    graph.GraphLowering.validate_can_generate_cpp_wrapper = validate_device


# A host descriptor. Inductor's C++ passes its members `m`, `block_shape` and `strides`, where Triton takes a tensor
# map, the extents and the strides. treadle takes the base in place of the map, and no stride for the last axis.

_LAST_STRIDE = re.compile(r", &(\w+)\.strides\[\d\](?!, &\1\.strides)")


def pass_descriptors_in_parts(cpp_wrapper_gpu: Any) -> None:
    wrapper, call = cpp_wrapper_gpu.CppWrapperGpu, cpp_wrapper_gpu.DeferredTritonCallWrapper
    wrapper.generate_tma_descriptor = _write_descriptor
    wrapper.generate_args_decl = _without_last_strides(wrapper.generate_args_decl)
    if hasattr(call, "_generate_lazy_tma_args"):  # where torch compiles a wrapper's kernels at their first call
        call._generate_lazy_tma_args = _without_last_strides(call._generate_lazy_tma_args)


def _without_last_strides(list_arguments: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(list_arguments)
    def shortened(*args: Any, **kwargs: Any) -> str:
        return _LAST_STRIDE.sub("", list_arguments(*args, **kwargs))

    return shortened


def _write_descriptor(wrapper: Any, descriptor: Any) -> None:
    """It is tested as `TensorDescriptor` would test it, since the kernel relies on that."""
    tensor, name = descriptor.tensor, descriptor.name
    extents = [wrapper.val_to_arg_str(extent) for extent in tensor.get_size()]
    strides = [wrapper.val_to_arg_str(stride) for stride in tensor.get_stride()]
    rank = len(extents)
    wrapper.writeline(f"struct {{ uintptr_t m; int32_t block_shape[{rank}]; int64_t strides[{rank}]; }} {name};")
    wrapper.writeline(f"{name}.m = reinterpret_cast<uintptr_t>({wrapper.val_to_arg_str(tensor)}.data_ptr());")
    for axis in range(rank):
        wrapper.writeline(f"{name}.block_shape[{axis}] = {extents[axis]};")
        wrapper.writeline(f"{name}.strides[{axis}] = {strides[axis]};")
    faults = [f"{name}.m % 16", f"{name}.strides[{rank - 1}] != 1"]
    faults += [f"{name}.strides[{axis}] * {tensor.get_dtype().itemsize} % 16" for axis in range(rank - 1)]
    complaint = "the rows of a TensorDescriptor must be contiguous and 16-byte aligned"
    wrapper.writeline(f'if ({" || ".join(faults)}) throw std::runtime_error("{complaint}");')
