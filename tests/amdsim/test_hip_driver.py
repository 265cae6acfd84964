"""Launches through a stand-in for libamdhip64. Calls cross the C ABI, and kernels run in the simulator."""

import ctypes
import os
import struct
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint
from dataclasses import replace

import pytest
import torch

import treadle
import treadle.language as tl
from treadle.fuzz import trial
from treadle.fuzz.generator import generate
from treadle.runtime import drivers
from treadle.runtime.drivers.hip import HipDriver
from treadle.runtime.errors import ArgumentError, DriverError
from treadle.simulator import simulate
from treadle.simulator.amdgcn.syntax import parse
from treadle.simulator.memory import host_buffer
from treadle.support.regions import Region

# hipDeviceAttribute_t, with an MI300X's values.
ATTRIBUTES = {63: 304, 74: 65536, 71: 131072, 87: 64, 5: 2100000, 60: 1300000, 59: 8192}
STREAM = 7 << 32


def put(address, layout, *values):
    ctypes.memmove(address, struct.pack(layout, *values), struct.calcsize(layout))


def exported(*argument_types, result=c_int):
    def mark(method):
        method.prototype = CFUNCTYPE(result, *argument_types)
        return method

    return mark


POINTER = c_size_t
LAUNCH = (POINTER, *[c_uint] * 7, POINTER, POINTER)


class Hip:
    """Two GPUs. Each function has its prototype in hip_runtime_api.h, and takes the arguments by the metadata."""

    max_blocks = 2**24

    def __init__(self):
        self.compiled, self.modules, self.regions, self.launches = [], [], [], []
        self.current, self.last_error, self.allocations = 0, 0, {}
        self.message = ctypes.create_string_buffer(b"invalid configuration argument")
        for name in dir(self):
            if name.startswith("hip"):
                method = getattr(self, name)
                callback = method.prototype(lambda *arguments, method=method: method(*arguments) or 0)
                setattr(self, name, ctypes.cast(callback, CFUNCTYPE(c_int)))

    @exported(c_uint)
    def hipInit(self, flags):
        return flags

    @exported(POINTER)
    def hipGetDeviceCount(self, out):
        put(out, "i", 2)

    @exported(POINTER)
    def hipGetDevice(self, out):
        put(out, "i", self.current)

    @exported(c_int)
    def hipSetDevice(self, device):
        self.current = device

    @exported()
    def hipGetLastError(self):
        error, self.last_error = self.last_error, 0
        return error

    @exported(c_int, result=POINTER)
    def hipGetErrorString(self, error):
        return ctypes.addressof(self.message)

    @exported(POINTER, c_int)
    def hipGetDevicePropertiesR0600(self, out, device):
        put(out, "1160s312s", b"Stand-in", b"gfx942:sramecc+:xnack-")

    @exported(POINTER, c_int, c_int)
    def hipDeviceGetAttribute(self, out, attribute, device):
        put(out, "i", ATTRIBUTES[attribute])

    @exported(POINTER, POINTER)
    def hipModuleLoadData(self, out, image):
        sections, count = struct.unpack("<40xQ12xH", ctypes.string_at(image, 62))
        content = ctypes.string_at(image, sections + 64 * count)
        self.modules.append((next(binary for binary in self.compiled if binary.image == content), self.current))
        put(out, "P", len(self.modules) << 40)

    @exported(POINTER, POINTER, ctypes.c_char_p)
    def hipModuleGetFunction(self, out, module, name):
        put(out, "P", module)
        return 0 if b"\0%s.kd\0" % name in self.modules[(module >> 40) - 1][0].image else 500

    @exported(POINTER, c_int, POINTER)
    def hipFuncGetAttribute(self, out, attribute, function):
        put(out, "i", {0: 1024}[attribute])

    @exported(POINTER, c_size_t)
    def hipMalloc(self, out, size):
        region, self.allocations[region.address] = host_buffer("an allocation", bytes(size))
        self.regions.append(region)
        put(out, "P", region.address)

    @exported(POINTER)
    def hipFree(self, address):
        del self.allocations[address]

    @exported(POINTER, POINTER, c_size_t)
    def hipMemcpyHtoD(self, target, source, size):
        ctypes.memmove(target, source, size)

    hipMemcpyDtoH = hipMemcpyHtoD

    @exported(POINTER, c_int, POINTER)
    def hipPointerGetAttribute(self, out, attribute, address):
        put(out, "i", {9: 0}[attribute])

    @exported(*LAUNCH, POINTER)
    def hipModuleLaunchKernel(self, *arguments):
        return 1 if arguments[-1] else self.launch("plain", *arguments[:-1])

    @exported(*LAUNCH)
    def hipModuleLaunchCooperativeKernel(self, *arguments):
        return self.launch("cooperative", *arguments)

    def launch(self, kind, function, x, y, z, threads, height, depth, lds, stream, parameters):
        binary, device = self.modules[(function >> 40) - 1]
        is_too_large = x > self.max_blocks or x * threads >= 2**32 or height * depth != 1
        self.last_error = 101 if device != self.current else 9 if is_too_large else 0
        if not self.last_error:
            sizes = [a.size for a in parse(binary.assembly).facts(binary.name)[1] if not a.kind.startswith("hidden")]
            places = (POINTER * len(sizes)).from_address(parameters)
            values = [int.from_bytes(ctypes.string_at(*pair), "little") for pair in zip(places, sizes, strict=True)]
            grid = (x, y, z)
            if binary.contract.takes_grid:  # which the simulator passes by itself
                values, grid = values[:-3], tuple(values[-3:])
                assert binary.contract.blocks_to_launch(grid, 304) == (x, y, z)
            as_launched = replace(binary, parameters=("u64",) * len(values), threads=threads, shared_bytes=lds)
            simulate(as_launched, grid, values, self.regions)
            self.launches.append((kind, device, stream))
        return self.last_error


class OnAmd(torch.Tensor):
    """Host memory that says, as torch's ROCm build does, that it is on the second "cuda" device."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def get_device(self):
        return 1


@pytest.fixture
def hip(monkeypatch):
    library = Hip()
    driver, process = HipDriver(library), os.getpid()

    def load(binary, device, original=driver.load):
        library.compiled.append(binary)  # the simulator needs the text behind an image
        return original(binary, device)

    monkeypatch.delenv("TREADLE_TARGET", raising=False)
    monkeypatch.setattr(driver, "load", load)
    monkeypatch.setattr(drivers, "_opened", lambda: (driver, process))
    monkeypatch.setattr(drivers, "device", driver.device)
    monkeypatch.setattr(drivers, "torch_queries", lambda: (lambda: 1, lambda _: STREAM))
    return library


def test_launches_through_hip(hip):
    @treadle.jit
    def scaled_sums(x, negate, out, scale, n, BLOCK: tl.constexpr):
        row, columns = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, BLOCK)
        total = tl.sum(tl.load(x + row * n + columns, columns < n, 0.0)) * scale
        tl.store(out + row, tl.where(negate, -total, total))

    x, out = torch.arange(6 * 500.0).reshape(6, 500), torch.zeros(6)
    hip.regions += [Region(name, tensor.data_ptr(), tensor.nbytes) for name, tensor in (("x", x), ("out", out))]

    def launch(grid, negate, scale, **options):
        options.setdefault("programs_per_block", 1)
        scaled_sums[grid](x.as_subclass(OnAmd), negate, out.as_subclass(OnAmd), scale, 500, 512, **options)
        return out.tolist()

    assert launch((2, 3), False, 0.5) == (x.sum(1) / 2).tolist()
    assert launch((3, 2), True, 2.0) == (x.sum(1) * -2).tolist()
    assert launch((6, 1), False, 1.0, launch_cooperative_grid=True) == x.sum(1).tolist()
    assert hip.launches == [("plain", 1, STREAM), ("plain", 1, STREAM), ("cooperative", 1, STREAM)]
    assert drivers.device(1)[1:7] == ("Stand-in", "gfx942", 304, 65536, 131072, 64)
    assert launch((6, 1), True, 1.0, programs_per_block=4) == (-x.sum(1)).tolist()

    with pytest.raises(ArgumentError, match=r"from 0 to 2\*\*31 - 1"):
        launch((2**31, 1), False, 1.0, programs_per_block=4)
    with pytest.raises(ArgumentError, match="at most 4,294,967,295 threads"):
        launch((2**24, 1), False, 1.0, programs_per_block=4)
    with pytest.raises(ArgumentError, match="at most 4,294,967,295 threads"):
        launch((2**24, 1), False, 1.0)
    hip.max_blocks = 5
    with pytest.raises(DriverError, match=r"scaled_sums on the grid .*invalid configuration argument \(HIP error 9\)"):
        launch((6, 1), False, 1.0)
    assert (hip.current, hip.last_error) == (0, 0)


def test_a_random_kernel_runs_through_hip(hip, monkeypatch, tmp_path):
    monkeypatch.setattr(drivers, "torch_queries", lambda: None)
    for variable in "TREADLE_TARGET", "TREADLE_SIM_SEED":  # so that they are restored
        monkeypatch.setenv(variable, "")
    assert trial.attempt(generate(1), tmp_path, "gfx942", on_gpu=True).fault == ""
    assert (set(hip.launches), hip.allocations) == ({("plain", 0, 0)}, {})
