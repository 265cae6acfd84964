"""A driver for Triton with no GPU behind it, which hands each launch to treadle's simulator.

Triton then specialises and compiles as it would for a user, and CPU tensors stand for the device's.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import treadle.simulator
from treadle.abi.binary import Binary
from treadle.hardware import amd as chips
from treadle.support.regions import Region

_BEFORE_ARGUMENTS = 6  # a launcher takes a stream, handles and hooks between the grid and the arguments


class _Launcher:
    def __init__(self, source, metadata):
        self.types, self.metadata = source.signature, metadata

    def __call__(self, x, y, z, _stream, assembly, *rest):
        arguments = zip(self.types.items(), rest[_BEFORE_ARGUMENTS - 2 :], strict=True)
        parameters, regions = [], []
        for (name, type), value in arguments:
            if torch.is_tensor(value):
                storage = value.untyped_storage()
                regions.append(Region(name, storage.data_ptr(), storage.nbytes()))
                value = value.data_ptr()
            if type != "constexpr":
                parameters.append(value)
        parameters += [0, 0]  # Triton's two scratch pointers
        types = tuple("f32" if isinstance(parameter, float) else "i64" for parameter in parameters)
        facts = self.metadata
        binary = Binary(facts.name, facts.arch, types, assembly, b"", facts.num_warps * chips.LANES, facts.shared)
        treadle.simulator.simulate(binary, (x, y, z), parameters, regions)


def install(chip):
    lds = chips.machine_of(chip).shared_per_block

    def load(kernel):
        """The assembly stands for the loaded function."""
        if kernel.metadata.shared > lds:
            raise triton.OutOfResources(kernel.metadata.shared, lds, "shared memory")
        kernel.function, kernel._run = kernel.asm["amdgcn"], _Launcher(kernel.src, kernel.metadata)

    triton.compiler.CompiledKernel._init_handles = load
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("hip", chip, chips.LANES),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
