"""Holds the simulator against code that it was not written beside: the assembly that Triton emits for the yardstick.

Needs Triton 3.6, and no GPU: `python benchmarks/simulator_on_triton.py [TARGET...]`. For NVIDIA the checks are off,
because Triton leaves out the proxy fence between `cp.async` and `wgmma`.
"""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from treadle.abi.binary import Binary
from treadle.abi.contract import TensorMap
from treadle.simulator import simulate
from treadle.support.regions import Region

TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.int32: "i32"}
TYPES[torch.float8_e4m3fn] = "fp8e4nv"


def type_of(value):
    if hasattr(value, "block_shape"):
        return f"tensordesc<{TYPES[value.base.dtype]}{list(value.block_shape)}>"
    return f"*{TYPES[value.dtype]}" if torch.is_tensor(value) else "fp32" if isinstance(value, float) else "i32"


def descriptor_parameters(descriptor, facts):
    """Triton passes a tensor map where the chip has them, and otherwise a pointer, a shape, strides and a padding."""
    base, sizes = descriptor.base, [*descriptor.shape, *descriptor.strides]
    if facts is None:
        return [base.data_ptr(), *sizes, 0, *sizes]
    strides = tuple(stride * base.itemsize for stride in descriptor.strides[-2::-1])
    extents, box, swizzle = tuple(descriptor.shape[::-1]), tuple(facts["block_size"][::-1]), facts["swizzle"]
    return [TensorMap(base.data_ptr(), base.itemsize, extents, strides, box, swizzle and 16 << swizzle), *sizes]


def launch(function, target, grid, *arguments, num_warps=4, num_stages=3, **keywords):
    values = dict(zip(function.arg_names, arguments, strict=False)) | keywords
    constants = {p.name: values[p.name] for p in function.params if p.is_constexpr or str(values[p.name]) == "1"}
    signature = {name: "constexpr" if name in constants else type_of(values[name]) for name in function.arg_names}
    aligned = [name for name, type in signature.items() if type[0] == "*" or (type == "i32" and values[name] % 16 == 0)]
    attributes = {(function.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    on_amd = target.startswith("gfx")
    if on_amd:  # as Triton's own launcher would: small tensors get buffer instructions, and two stages fit the LDS
        chip, num_stages = GPUTarget("hip", target, 64), 2
        for (position,), facts in attributes.items():
            facts += [["tt.pointer_range", 32]] * (signature[function.arg_names[position]][0] == "*")
    else:
        chip = GPUTarget("cuda", int(target[2:]), 32)
    source = ASTSource(function, signature, constants, attributes)
    options = {name: value for name, value in keywords.items() if name not in function.arg_names}
    kernel = triton.compile(source, target=chip, options={"num_warps": num_warps, "num_stages": num_stages, **options})
    parameters, regions, descriptors = [], [], iter(getattr(kernel.metadata, "tensordesc_meta", None) or ())
    for name, value in ((name, values[name]) for name in signature if name not in constants):
        tensor = getattr(value, "base", value)
        if torch.is_tensor(tensor):
            regions.append(Region(name, tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()))
        if tensor is not value:
            parameters += descriptor_parameters(value, next(descriptors, None))
        else:
            parameters.append(value.data_ptr() if torch.is_tensor(value) else value)
    parameters += [0, 0]  # Triton's two scratch pointers
    types = tuple("f32" if isinstance(parameter, float) else "i64" for parameter in parameters)
    assembly, threads = kernel.asm["amdgcn" if on_amd else "ptx"], chip.warp_size * num_warps
    binary = Binary(kernel.name, target, types, assembly, b"", threads, kernel.metadata.shared)
    return simulate(binary, grid, parameters, regions, checks=on_amd)


class Simulated:
    def __init__(self, function, target):
        self.function, self.target = function, target

    def __getitem__(self, grid):
        return partial(launch, self.function, self.target, grid)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    with mock.patch("treadle.install"):  # so that the kernels are Triton's own
        import yardstick_cases
    functions = {name: value for name, value in vars(yardstick_cases.kernels).items() if hasattr(value, "arg_names")}
    for target in sys.argv[1:] or ("sm90", "sm80", "gfx942"):
        yardstick_cases.kernels = SimpleNamespace(**{name: Simulated(f, target) for name, f in functions.items()})
        for name, case in yardstick_cases.CASES.items():
            if (name, target) != ("matmul-fp8", "sm80"):  # which Triton refuses
                print(f"{target} {name}: right, in {case('cpu').check().steps} instructions", flush=True)
