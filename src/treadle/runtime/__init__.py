"""Specialising, caching, loading, launching and tuning kernels."""

from treadle.errors import OutOfResources
from treadle.runtime.active import driver
from treadle.runtime.autotuner import Autotuner, Config, Heuristics, autotune, heuristics
from treadle.runtime.jit import JITFunction, KernelInterface
from treadle.runtime.launch.arrays import MockTensor, TensorWrapper, reinterpret

__all__ = [
    "Autotuner",
    "Config",
    "Heuristics",
    "JITFunction",
    "KernelInterface",
    "MockTensor",
    "OutOfResources",
    "TensorWrapper",
    "autotune",
    "driver",
    "heuristics",
    "reinterpret",
]
