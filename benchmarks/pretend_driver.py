"""A driver for Triton with no GPU behind it, which hands each launch to treadle's simulator.

Triton then specialises and compiles as it would for a user, and CPU tensors stand for the device's.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import treadle.simulator
from treadle.abi.binary import Binary
from treadle.abi.contract import TensorMap
from treadle.support.regions import Region, writable_memory
from treadle.targets import target_named

_BEFORE_ARGUMENTS = 4  # a launcher takes metadata and hooks between the function and the arguments
_REGISTERS = 64  # of any kernel, for wrappers that size their grids by them


def _descriptor_parameters(descriptor, facts):
    """Triton passes a tensor map where the chip has them, and otherwise a pointer, a shape, strides and flags."""
    base, sizes = descriptor.base, [*descriptor.shape, *descriptor.strides]
    if facts is None:
        flags = [0, 0] if hasattr(descriptor, "round_f32_to_tf32") else [0]  # Triton 3.6 has only the padding
        return [base.data_ptr(), *sizes, *flags, *sizes]
    strides = tuple(stride * base.itemsize for stride in descriptor.strides[-2::-1])
    extents, box, swizzle = tuple(descriptor.shape[::-1]), tuple(facts["block_size"][::-1]), facts["swizzle"]
    return [TensorMap(base.data_ptr(), base.itemsize, extents, strides, box, swizzle and 16 << swizzle), *sizes]


class _Launcher:
    def __init__(self, kernel):
        self.types, self.metadata = kernel.src.signature, kernel.metadata
        self.forges_pointers = "tt.int_to_ptr" in kernel.asm["source"]

    def __call__(self, x, y, z, _stream, assembly, *rest):
        facts, parameters, regions = self.metadata, [], []
        descriptors = iter(getattr(facts, "tensordesc_meta", None) or ())
        for (name, type), value in zip(self.types.items(), rest[_BEFORE_ARGUMENTS:], strict=True):
            if type == "constexpr":
                continue
            if torch.is_tensor(tensor := getattr(value, "base", value)):
                regions.append(Region(name, tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()))
            if hasattr(value, "block_shape"):
                parameters += _descriptor_parameters(value, next(descriptors, None))
            else:
                parameters.append(value.data_ptr() if torch.is_tensor(tensor) else value)
        if self.forges_pointers:
            regions += writable_memory()
        parameters += [0, 0]  # Triton's two scratch pointers
        types = tuple("f32" if isinstance(parameter, float) else "i64" for parameter in parameters)
        driver, threads = triton.runtime.driver.active, facts.num_warps * facts.warp_size
        binary = Binary(facts.name, driver.target, types, assembly, b"", threads, facts.shared)
        driver.run(binary, (x, y, z), parameters, regions)


def _load(kernel):
    """The assembly stands for the loaded function."""
    limit = triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"]
    if kernel.metadata.shared > limit:
        raise triton.OutOfResources(kernel.metadata.shared, limit, "shared memory")
    kernel.n_regs = _REGISTERS
    kernel.function, kernel._run = kernel.asm.get("amdgcn") or kernel.asm["ptx"], _Launcher(kernel)


def _run_once(call, quantiles):
    """Stands for the timer of an autotuner, which then takes the first configuration that fits."""
    call()
    return [1.0] * len(quantiles)


def install(target, run=lambda *launch: treadle.simulator.simulate(*launch)):
    """Later launches are compiled for `target`, and go to `run` with the arguments of `simulate`."""
    chip = GPUTarget("hip", target, 64) if target.startswith("gfx") else GPUTarget("cuda", int(target[2:]), 32)
    properties = {"max_shared_mem": target_named(target).machine.shared_per_block, "multiprocessor_count": 1}
    triton.compiler.CompiledKernel._init_handles = _load
    driver = SimpleNamespace(
        target=target,
        run=run,
        get_current_target=lambda: chip,
        get_current_device=lambda: target,  # Triton keeps each device's kernels apart
        get_current_stream=lambda device: 0,
        get_benchmarker=lambda: _run_once,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
