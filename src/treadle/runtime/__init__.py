"""Specialising, caching, loading, launching and tuning kernels."""

from treadle.errors import OutOfResources
from treadle.runtime.active import driver
from treadle.runtime.arrays import MockTensor, TensorWrapper, reinterpret
from treadle.runtime.autotuner import Autotuner, Config, Heuristics, autotune, heuristics
from treadle.runtime.jit import JITFunction, KernelInterface

__all__ = [
    "Autotuner", "Config", "Heuristics", "JITFunction", "KernelInterface", "MockTensor", "OutOfResources",
    "TensorWrapper", "autotune", "driver", "heuristics", "reinterpret",
]  # fmt: skip
