"""`triton.backends`: what libraries ask of each vendor's compiler and driver."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import treadle.language as tl
from treadle.runtime import drivers, knobs, targets
from treadle.runtime.active import ActiveDriver
from treadle.runtime.cache import store
from treadle.runtime.launch.options import KNOWN, parse_options
from treadle.runtime.targets import GPUTarget, family_of
from treadle.targets.nvidia import assembler
from treadle.targets.nvidia.module import ptx_version

MULTIPLE_OF_16 = "D"  # as Triton marks such an argument
_BITS_IN_K = 256  # of the tensor cores' smallest instruction, on NVIDIA's chips


class BaseBackend:
    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def hash(self) -> str:
        name = self.target.name
        return store.digest(name, family_of(name).tools(), knobs.runtime.without, knobs.language.fp32_default)

    def parse_options(self, keywords: Mapping[str, Any]) -> SimpleNamespace:
        """Its `__dict__` has every keyword that a launch takes."""
        options = parse_options({name: value for name, value in keywords.items() if name in KNOWN})
        as_given = {"schedule": keywords.get("schedule")}  # a file's name, and not what was read from it
        as_given["extern_libs"] = tuple((library.name, library.path) for library in options.extern_libs)
        return SimpleNamespace(**{**dict.fromkeys(KNOWN), "num_ctas": 1, **vars(options), **as_given})

    @staticmethod
    def parse_attr(marks: str) -> list[list[Any]]:
        return [["tt.divisibility", 16]] if MULTIPLE_OF_16 in marks else []


def _vendor_in_use() -> str:
    """As Triton calls its back end. A server asks before it forks, so torch is asked first: it need not start CUDA."""
    if name := targets.named_target():
        return family_of(name).backend
    if torch := sys.modules.get("torch"):
        if not torch.cuda.is_available():
            return "cpu"
        return "hip" if torch.version.hip else "cuda"
    return family_of(drivers.device(0).target).backend if drivers.has_gpu() else "cpu"


class _VendorDriver(ActiveDriver):
    vendor: ClassVar[str]

    @classmethod
    def is_active(cls) -> bool:
        return _vendor_in_use() == cls.vendor


class CudaDriver(_VendorDriver):
    vendor = "cuda"


class HIPDriver(_VendorDriver):
    vendor = "hip"


class InterpreterDriver(_VendorDriver):
    """Kernels run with no GPU too, but libraries want one active driver besides that of "cpu"."""

    vendor = "cpu"


class Backend(NamedTuple):
    compiler: type
    driver: type


backends = {
    "nvidia": Backend(BaseBackend, CudaDriver),
    "amd": Backend(BaseBackend, HIPDriver),
    "interpreter": Backend(BaseBackend, InterpreterDriver),
    "cpu": Backend(BaseBackend, ActiveDriver),
}


class NvidiaTool(NamedTuple):
    path: str
    version: str  # such as "13.0"


def get_ptxas(arch: int | None = None) -> NvidiaTool:
    """One assembler serves every chip."""
    return NvidiaTool(str(assembler.installed(*assembler.PTXAS)), ".".join(map(str, assembler.release())))


def ptx_get_version(cuda_version: str) -> int:
    """The newest PTX that a release of CUDA reads: 90 for "13.0"."""
    major, minor = map(int, cuda_version.split(".")[:2])
    return int(ptx_version(major, minor).replace(".", ""))


DotSizes = Callable[[tl.dtype, tl.dtype], tuple[int, int, int]]


def min_dot_size(target: GPUTarget) -> DotSizes:
    """The least M, N and K that a tuner should try. A smaller K compiles too, but wastes the tensor cores."""
    return lambda lhs, rhs: (1, 1, _BITS_IN_K // lhs.scalar.primitive_bitwidth if target.backend == "cuda" else 1)
