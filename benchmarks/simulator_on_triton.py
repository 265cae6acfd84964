"""Holds the simulator against code that it was not written beside: the assembly that Triton emits.

Needs Triton (3.9 for Blackwell), and no GPU: `python benchmarks/simulator_on_triton.py [TARGET...]`. It runs the
yardstick, and for Blackwell the self-test's dots and `triton_only.py` too. For sm80 and sm90 the checks are off,
because Triton 3.6 leaves out the proxy fence between `cp.async` and `wgmma`. For Blackwell they are on, but for the
fences of tensor memory, of which Triton emits none. A kernel that they stop is run again without them, and listed.
"""

import importlib.util
import re
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from treadle import selftest
from treadle.abi.binary import Binary
from treadle.abi.contract import TensorMap
from treadle.selftest.cases import CASES
from treadle.simulator import SimulationError, simulate
from treadle.support.regions import Region

TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.int32: "i32", torch.int8: "i8"}
TYPES |= {torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5", torch.uint8: "u8"}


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


def launch(function, target, run, grid, *arguments, num_warps=4, num_stages=3, **keywords):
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
    source = ASTSource
    if function.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source
    source = source(function, signature, constants, attributes)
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
    assembly, threads = kernel.asm["amdgcn" if on_amd else "ptx"], chip.warp_size * kernel.metadata.num_warps
    binary = Binary(kernel.name, target, types, assembly, b"", threads, kernel.metadata.shared)
    return run(binary, grid, parameters, regions)


class Simulated:
    """A kernel of Triton's, whose launches go to `run` with the arguments of `simulate`."""

    def __init__(self, function, target, run):
        self.function, self.target, self.run = function, target, run

    def __getitem__(self, grid):
        return partial(launch, self.function, self.target, self.run, grid)


def simulated(module, target, run):
    functions = {name: value for name, value in vars(module).items() if hasattr(value, "arg_names")}
    return SimpleNamespace(**{name: Simulated(function, target, run) for name, function in functions.items()})


@cache
def yardstick_modules():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    with mock.patch("treadle.install"):  # so that the kernels are Triton's own
        import yardstick_cases
    return yardstick_cases, yardstick_cases.kernels


@cache
def kernels_for(compiler, path):
    """The file's kernels, for "triton" or for "treadle"."""
    text = re.sub(r"\b(treadle|triton)\b", compiler, Path(path).read_text())
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:  # both read a kernel's source as it is defined
        file.write(text)
        file.flush()
        spec = importlib.util.spec_from_file_location("kernels", file.name)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


def check_yardstick(name, target, run):
    cases, kernels = yardstick_modules()
    cases.kernels = simulated(kernels, target, run)
    cases.CASES[name]("cpu").check()


def check_selftest(make, target, run):
    def as_tensor(array):
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)).clone()

    case = make()
    tensors = {name: as_tensor(array) for name, array in (case.inputs | {"out": case.blank()}).items()}
    kernels = kernels_for("triton", Path(selftest.__file__).with_name("kernels.py"))
    getattr(simulated(kernels, target, run), case.kernel)[case.grid](**tensors, **case.keywords)
    assert not (fault := case.fault(tensors["out"].numpy())), fault


def is_blackwell(target):
    return bool(re.fullmatch(r"sm1\d\d", target))


def checks_for(target):
    """By name. Each takes the function that runs a launch, and asserts that the result is right."""
    names = (name for name in yardstick_modules()[0].CASES if (name, target) != ("matmul-fp8", "sm80"))  # refused there
    checks = {name: partial(check_yardstick, name, target) for name in names}
    if is_blackwell(target):
        import triton_only

        checks |= {name: partial(check_selftest, make, target) for name, make in CASES.items()}
        for name, check in triton_only.checks_for(target).items():
            checks[name] = lambda run, check=check: check(simulated(triton_only, target, run))
    return checks


def verdict(check, target):
    if not is_blackwell(target):
        check(partial(simulate, checks=target.startswith("gfx")))
        return "right"
    try:
        check(partial(simulate, tensor_fences=False))
    except SimulationError as error:
        check(partial(simulate, checks=False))
        return f"right, but the checks say: {error.kind}: {error.message}"
    return "right, with no report"


if __name__ == "__main__":
    for target in sys.argv[1:] or ("sm90", "sm80", "gfx942"):
        for name, check in checks_for(target).items():
            print(f"{target} {name}: {verdict(check, target)}", flush=True)
