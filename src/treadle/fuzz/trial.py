"""Runs one kernel in the interpreter and on a target, and compares every array."""

from __future__ import annotations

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
from treadle.fuzz.device import DeviceArray
from treadle.fuzz.kernel import Buffer, Launch, RandomKernel
from treadle.numerics import numpy_type
from treadle.simulator import SimulationError
from treadle.simulator.code import Array
from treadle.simulator.memory import host_buffer
from treadle.targets.dialects import dialect_of

FEATURES = ("pipelined", "tensor cores", "layout conversion")
MISMATCH = "mismatch"


class Outcome(NamedTuple):
    fault: str = ""  # the same for kernels that fail in the same way; empty if all is well
    detail: str = ""
    features: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.fault}\n{self.detail}" if self.fault else "the results agree"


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
    multiplies = "matrix" in map(dialect_of(binary.target).kind_of, binary.assembly.split())
    has = pipelined, multiplies, choices["conversion"]
    return tuple(feature for feature, present in zip(FEATURES, has, strict=True) if present)


def _describe(error: Exception) -> str:
    """In words that other kernels with the same fault would get too."""
    if isinstance(error, SimulationError):
        opcodes = [re.sub(r"^@\S+ |[. ].*", "", site.text) for site in error.sites[:2]]
        return f"{error.kind} ({', '.join(opcodes)})"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}"
    if not isinstance(error, TreadleError):
        return where
    gist = re.sub(r"\d+", "N", str(error).partition("\n")[0])
    return f"{where}: {gist[:100]}"


def _difference(name: str, buffer: Buffer, found: Array, expected: Array) -> str:
    """Empty if there is none."""
    if "float" in buffer.type:
        found, expected = found.astype(np.float64), expected.astype(np.float64)
    wrong = np.flatnonzero(~np.isclose(found, expected, buffer.tolerance, 0) if buffer.tolerance else found != expected)
    if not len(wrong):
        return ""
    first = wrong[:6]
    return f"{len(wrong)} of {buffer.size} in {name}: at {first}, {found[first]} and not {expected[first]}"


def compare(kernel: Any, launch: Launch, target: str, on_gpu: bool = False, seed: int = 0) -> Outcome:
    """This sets TREADLE_TARGET and TREADLE_SIM_SEED for the process."""
    os.environ["TREADLE_SIM_SEED"] = str(seed)
    stage = "the interpreter: "
    try:
        expected, _ = _run(kernel, launch, "cpu", False)
        stage = ""
        found, binary = _run(kernel, launch, target, on_gpu)
    except Exception as error:
        detail = str(error) if isinstance(error, TreadleError) else traceback.format_exc(-8)
        return Outcome(stage + _describe(error), detail)
    for name, buffer in launch.arguments.items():
        if isinstance(buffer, Buffer) and (detail := _difference(name, buffer, found[name], expected[name])):
            return Outcome(MISMATCH, detail, features_of(binary))
    return Outcome(features=features_of(binary))


def attempt(kernel: RandomKernel, folder: Path, target: str, on_gpu: bool = False) -> Outcome:
    """`folder` takes the kernel's source, which the front end reads."""
    path = folder / f"kernel_{kernel.seed}.py"
    path.write_text(kernel.script(), encoding="utf-8")
    linecache.clearcache()
    script = runpy.run_path(str(path))
    return compare(script["kernel"], script["LAUNCH"], target, on_gpu, kernel.seed)
