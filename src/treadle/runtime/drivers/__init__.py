"""The machine's GPU, if it has one, and which device and stream are current."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from treadle.runtime.drivers.base import AFTER_A_FORK, Device, Driver
from treadle.runtime.drivers.cuda import CudaDriver
from treadle.runtime.drivers.hip import HipDriver
from treadle.runtime.errors import DriverError

__all__ = ["VENDORS", "Device", "Driver", "current_device", "device", "gpu", "has_gpu", "torch_queries"]

VENDORS: list[Callable[[], Driver]] = [CudaDriver, HipDriver]


def _is_torch_for_rocm() -> bool:
    """Its tensors are then on AMD's GPU, whatever else the machine has. The program may not have imported it yet."""
    if torch := sys.modules.get("torch"):
        return bool(getattr(getattr(torch, "version", None), "hip", None))
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    version = Path(spec.origin).with_name("version.py")
    return version.exists() and bool(runpy.run_path(str(version)).get("hip"))


@cache
def _opened() -> tuple[Driver | str, int]:
    """The first driver that opens, or why none does; and the process that asked."""
    reasons = []
    for vendor in reversed(VENDORS) if _is_torch_for_rocm() else VENDORS:
        try:
            return vendor(), os.getpid()
        except DriverError as error:
            reasons.append(str(error))
    return "; ".join(reasons), os.getpid()


def has_gpu() -> bool:
    return not isinstance(_opened()[0], str)


def gpu() -> Driver:
    driver, process = _opened()
    if isinstance(driver, str):
        raise DriverError(f"no GPU can be used: {driver}")
    if process != os.getpid():
        raise DriverError(AFTER_A_FORK)
    return driver


@cache
def device(ordinal: int) -> Device:
    return gpu().device(ordinal)


def torch_queries() -> tuple[Callable[[], int], Callable[[int], int]] | None:
    """torch's quickest ways to its current device, and to a device's current stream, if torch is using a GPU."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


def current_device() -> int:
    queries = torch_queries()
    return queries[0]() if queries else 0


def current_stream(ordinal: int) -> int:
    queries = torch_queries()
    return queries[1](ordinal) if queries else 0
