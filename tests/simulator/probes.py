"""Small hand-written PTX kernels, to be run in the simulator or on a GPU."""

import ctypes
from dataclasses import dataclass, field

import numpy as np

from treadle.abi.binary import Binary
from treadle.abi.contract import Contract, TensorMapRecipe
from treadle.hardware.nvidia import own_architecture
from treadle.simulator import simulate
from treadle.support.regions import Region
from treadle.targets.nvidia.assembler import assemble


@dataclass
class Probe:
    """`body` finds each array's address in %NAME, the thread in %t, its warp in %w, and shared memory at %s.

    Line n of `body` is line n of the source file "probe". Tensor map i is at %map{i}.
    """

    body: str
    arrays: dict = field(default_factory=dict)
    threads: int = 32
    blocks: int = 1
    shared: int = 4096
    maps: tuple = ()
    target: str = "sm90"
    module: str = ""

    def binary(self):
        maps = range(len(self.maps))
        parameters = [f".param .u64 p_{name}" for name in self.arrays]
        parameters += [f".param .align 64 .b8 map{at}[128]" for at in maps]
        lines = [
            f".version 8.4\n.target {own_architecture(int(self.target[2:]))}\n.address_size 64",
            '.file 1 "probe"\n.extern .shared .align 1024 .b8 memory[];',
            self.module,
            f".visible .entry probe({', '.join(parameters)}) .reqntid {self.threads} {{",
            ".reg .pred %p<16>; .reg .b16 %h<16>; .reg .b32 %r<256>, %t, %w, %s; .reg .b64 %rd<32>;",
            "mov.u32 %t, %tid.x; shr.u32 %w, %t, 5; mov.u32 %s, memory;",
            *(f".reg .b64 %{name}; ld.param.u64 %{name}, [p_{name}];" for name in self.arrays),
            *(f".reg .b64 %map{at}; mov.u64 %map{at}, map{at}; cvta.param.u64 %map{at}, %map{at};" for at in maps),
            *(f".loc 1 {number} 0\n{line}" for number, line in enumerate(self.body.strip().split("\n"), 1)),
            "}",
        ]
        types = ("*u8",) * len(self.arrays)
        return Binary(
            "probe", self.target, types, "\n".join(lines), b"", self.threads, self.shared, contract=Contract(self.maps)
        )

    def simulate(self, **settings):
        """The arrays afterwards. The report is left in `self.report`."""
        arrays = {name: array.copy() for name, array in self.arrays.items()}
        regions = [Region(name, array.ctypes.data, array.nbytes) for name, array in arrays.items()]
        self.report = simulate(
            self.binary(), [self.blocks], [region.address for region in regions], regions, **settings
        )
        return arrays

    def on_gpu(self):
        import torch

        from treadle.runtime.drivers.cuda import CudaDriver

        tensors = [torch.from_numpy(array.copy().view(np.uint8)).cuda() for array in self.arrays.values()]
        driver, addresses = CudaDriver(), [tensor.data_ptr() for tensor in tensors]
        device = driver.device(0)
        raw = [address.to_bytes(8, "little") for address in addresses]
        raw += [driver.encode(recipe.filled(addresses), device) for recipe in self.maps]
        binary = self.binary()
        binary.image = assemble(binary.assembly, "sm_90a").image
        function = ctypes.c_void_p(driver.load(binary, device))
        geometry = self.blocks, 1, 1, self.threads, 1, 1, self.shared
        driver.call("cuLaunchKernel", function, *geometry, None, (ctypes.c_char_p * len(raw))(*raw), None)
        driver.synchronize(device)
        pairs = zip(self.arrays.items(), tensors, strict=True)
        return {name: tensor.cpu().numpy().view(array.dtype) for (name, array), tensor in pairs}


def recipe(base, element_bytes, extents, strides, box, swizzle=0):
    extents, strides = (tuple(((value, ()),) for value in values) for values in (extents, strides))
    return TensorMapRecipe(base, element_bytes, extents, strides, tuple(box), swizzle)


def vector(first, count, prefix="%r"):
    return "{" + ", ".join(f"{prefix}{first + at}" for at in range(count)) + "}"
