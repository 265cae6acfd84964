"""Runs one kernel in the interpreter and on a target, and compares every array."""

from __future__ import annotations

import ctypes
import linecache
import os
import re
import runpy
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import treadle.language as tl
from treadle.binary import Binary
from treadle.errors import TreadleError
from treadle.fuzz.kernel import Buffer, Launch, RandomKernel
from treadle.numerics import numpy_type
from treadle.runtime import drivers
from treadle.runtime.drivers.cuda import CudaDriver
from treadle.simulator import SimulationError
from treadle.simulator.code import Array
from treadle.simulator.memory import host_buffer

FEATURES = ("pipelined", "tensor cores", "layout conversion")


class Outcome(NamedTuple):
    fault: str = ""  # the same for kernels that fail in the same way; empty if all is well
    detail: str = ""
    features: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.fault}\n{self.detail}" if self.fault else "the results agree"


class DeviceArray:
    """A copy of a NumPy array on the GPU, at the same offset from an aligned address."""

    def __init__(self, array: Array) -> None:
        self.driver, self.host, self.dtype, self.base = drivers.gpu(), array, array.dtype, ctypes.c_uint64()
        self._call("cuMemAlloc_v2", ctypes.byref(self.base), ctypes.c_size_t(array.nbytes + 256))
        self.address = ctypes.c_uint64(self.base.value + array.ctypes.data % 256)
        self._call("cuMemcpyHtoD_v2", self.address, ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))
        data = self.address.value, False
        self.__cuda_array_interface__ = {
            "shape": array.shape,
            "typestr": f"|V{array.itemsize}",
            "data": data,
            "version": 3,
        }

    def retrieve(self) -> None:
        self._call(
            "cuMemcpyDtoH_v2", ctypes.c_void_p(self.host.ctypes.data), self.address, ctypes.c_size_t(self.host.nbytes)
        )
        self._call("cuMemFree_v2", self.base)

    def _call(self, name: str, *arguments: object) -> None:
        if not isinstance(self.driver, CudaDriver):
            raise TreadleError("random kernels run on NVIDIA's GPUs only")
        with self.driver.on(drivers.device(0)):
            self.driver.call(name, *arguments)


def _filled(name: str, buffer: Buffer) -> Array:
    """The numbers depend on the name alone, so they stay the same while a kernel is shrunk."""
    dtype = numpy_type(getattr(tl, buffer.type).ir)
    low = 0 if dtype.kind == "u" else -buffer.bound
    values = np.random.default_rng(list(name.encode())).integers(low, buffer.bound + 1, buffer.offset + buffer.size)
    return host_buffer(name, values.astype(dtype).tobytes())[1].view(dtype)[buffer.offset :]


def _run(kernel: Any, launch: Launch, target: str, on_gpu: bool) -> tuple[dict[str, Array], Binary]:
    os.environ["TREADLE_TARGET"] = target
    arrays = {name: _filled(name, buffer) for name, buffer in launch.arguments.items() if isinstance(buffer, Buffer)}
    copies = {name: DeviceArray(array) for name, array in arrays.items() if on_gpu}
    compiled = kernel[launch.grid](**(launch.arguments | arrays | copies), **launch.options)
    for copy in copies.values():
        copy.retrieve()
    return arrays, compiled.binary


def features_of(binary: Binary) -> tuple[str, ...]:
    choices = {topic: [d.choice for d in binary.decisions if d.topic == topic] for topic in ("pipeline", "conversion")}
    pipelined = any(not choice.startswith("not") for choice in choices["pipeline"])
    has = pipelined, re.search(r"\b(wgmma|mma)\.|\bv_mfma", binary.assembly), choices["conversion"]
    return tuple(feature for feature, present in zip(FEATURES, has, strict=True) if present)


def _describe(error: Exception) -> str:
    if isinstance(error, SimulationError):
        opcodes = [re.sub(r"^@\S+ |[. ].*", "", site.text) for site in error.sites[:2]]
        return f"{error.kind} ({', '.join(opcodes)})"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}"
    return (
        f"{where}: {re.sub(r'[0-9]+', 'N', str(error).partition(chr(10))[0])[:100]}"
        if isinstance(error, TreadleError)
        else where
    )


def compare(kernel: Any, launch: Launch, target: str, on_gpu: bool = False, seed: int = 0) -> Outcome:
    """This sets TREADLE_TARGET and TREADLE_SIM_SEED for the process."""
    os.environ["TREADLE_SIM_SEED"] = str(seed)
    stage = "the interpreter: "
    try:
        expected, _ = _run(kernel, launch, "cpu", False)
        stage = ""
        found, binary = _run(kernel, launch, target, on_gpu)
    except Exception as error:
        return Outcome(
            stage + _describe(error), str(error) if isinstance(error, TreadleError) else traceback.format_exc(-8)
        )
    for name, buffer in launch.arguments.items():
        if isinstance(buffer, Buffer):
            ours, theirs = (
                x[name].astype(np.float64) if "float" in buffer.type else x[name] for x in (found, expected)
            )
            wrong = np.flatnonzero(
                ~np.isclose(ours, theirs, buffer.tolerance, 0) if buffer.tolerance else ours != theirs
            )
            if len(wrong):
                first = wrong[:6]
                detail = f"{len(wrong)} of {buffer.size} in {name}: at {first}, {ours[first]} and not {theirs[first]}"
                return Outcome("mismatch", detail, features_of(binary))
    return Outcome(features=features_of(binary))


def attempt(kernel: RandomKernel, folder: Path, target: str, on_gpu: bool = False) -> Outcome:
    """`folder` takes the kernel's source, which the front end reads."""
    path = folder / f"kernel_{kernel.seed}.py"
    path.write_text(kernel.script(), encoding="utf-8")
    linecache.clearcache()
    script = runpy.run_path(str(path))
    return compare(script["kernel"], script["LAUNCH"], target, on_gpu, kernel.seed)
