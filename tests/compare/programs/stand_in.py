"""Launches on a stand-in GPU, for which both compilers really compile. No kernel runs, and the clock is made up.

Each line of the output is a launch that reached a driver outside the clock: whose it was, and on which memory.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from treadle.compat.beside import loading
from treadle.runtime import drivers
from treadle.runtime.drivers.cuda import CudaDriver
from treadle.runtime.launch import arrays
from treadle.runtime.tuning import timing

sys.path.insert(0, str(Path(__file__).parents[2] / "runtime"))
import stand_in_gpu

STREAM = 7 << 32
MICROSECONDS = {  # by compiler, kernel and warps
    ("treadle", "quick", 4): 10, ("Triton", "quick", 4): 20,
    ("treadle", "slow", 4): 45, ("Triton", "slow", 4): 30,
    ("treadle", "tuned", 2): 9, ("Triton", "tuned", 2): 14,
    ("treadle", "tuned", 4): 12, ("Triton", "tuned", 4): 10,
}  # fmt: skip
started, state = [], SimpleNamespace(is_capturing=False, is_timing=False)


def note(compiler, name, warps, stream, address):
    assert stream == STREAM
    started.append((compiler, name, warps))
    if not state.is_timing:
        print(compiler, name, "own" if address == x.data_ptr() else "copy")


class Library(stand_in_gpu.Library):
    def cuModuleLoadData(self, out, image):
        stand_in_gpu.write("P", out, len(self.binaries))

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        stand_in_gpu.Library.cuLaunchKernelEx(self, config, function, parameters, extra)
        launch = self.launches[-1]
        note("treadle", launch.binary.name, launch.block[0] // 32, launch.stream, launch.values[0])


class Driver(CudaDriver):
    def image_for(self, binary, device):
        self.library.binaries.append(binary)
        return binary.image


def tritons_launcher(src, metadata):
    def launch(x, y, z, stream, *rest):
        note("Triton", metadata.name, metadata.num_warps, stream, rest[5].data_ptr())

    return launch


def event_times(work, count, cold=True):
    state.is_timing = True
    work()
    state.is_timing = False
    return [MICROSECONDS[started[-1]] / 1000] * count


driver, from_torch = Driver(Library()), arrays._from_torch
drivers._opened = lambda: (driver, os.getpid())
drivers.torch_queries = lambda: (lambda: 0, lambda _: STREAM)
arrays._from_torch = lambda tensor: replace(from_torch(tensor), place="gpu", ordinal=0)
torch.cuda.is_current_stream_capturing = lambda: state.is_capturing
timing._event_times = event_times
real = loading.load(interpreted=False)
real.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: STREAM,
        get_current_target=lambda: real.backends.compiler.GPUTarget("cuda", 90, 32),
        launcher_cls=tritons_launcher,
        utils=SimpleNamespace(
            load_binary=lambda *binary: (1, 2, 40, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 232448},
        ),
    )
)


@triton.jit
def quick(x):
    tl.store(x + tl.arange(0, 128), 1)


@triton.jit
def slow(x):
    tl.store(x + tl.arange(0, 128), tl.load(x + tl.arange(0, 128)) * 2)


@triton.autotune([triton.Config({}, num_warps=2), triton.Config({}, num_warps=4)], [])
@triton.jit
def tuned(x):
    tl.store(x + tl.arange(0, 128), 3)


x = torch.zeros(128)
slow.warmup(torch.float32, grid=(1,))
for _ in range(3):
    quick[(1,)](x)
print("registers", slow[(1,)](x).n_regs)
tuned[(1,)](x)
state.is_capturing = True
print("capturing")
quick[(1,)](x)
