"""Which target a launch is compiled for, and what the runtime knows of each vendor's."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from treadle.runtime import drivers, knobs
from treadle.runtime.drivers import Device
from treadle.runtime.errors import ArgumentError
from treadle.targets.nvidia import assembler


class Family(NamedTuple):
    """All that the runtime knows of one vendor's targets."""

    pattern: str  # of their names
    prefix: str  # of a name, where Triton gives only the number after it
    backend: str  # as Triton calls it
    warp_size: int
    fp32_default: str  # the precision of a dot
    listings: tuple[str, ...]  # what `.asm` calls the text and the image
    tools: Callable[[], object]  # tells one installation of the assembler and its libraries from another
    max_grid_yz: int = 65_535  # NVIDIA's limit, which holds on the CPU too
    max_threads_x: int | None = None  # of all blocks along a grid's first axis


def _llvm_identity() -> tuple[object, ...]:
    from importlib.metadata import distributions

    from treadle.targets.amd.codegen.library import ocml_path

    version = next((found.version for found in distributions(name="llvmlite")), None)
    library = ocml_path()
    return version, library.stat().st_size if library.is_file() else None


FAMILIES = (
    Family("cpu", "", "cpu", 32, "ieee", (), str),
    Family(r"sm([89]\d|1\d\d)", "sm", "cuda", 32, "tf32", ("ptx", "cubin"), assembler.identity),
    Family("gfx(90a|942|950)", "", "hip", 64, "ieee", ("amdgcn", "hsaco"), _llvm_identity, 65_536, 2**32 - 1),
)


def family_of(name: str) -> Family:
    for family in FAMILIES:
        if re.fullmatch(family.pattern, name):
            return family
    raise ArgumentError(f"there is no target {name!r}: name cpu, sm80 or a later sm, gfx90a, gfx942 or gfx950")


def checked(name: str) -> str:
    family_of(name)
    return name


class GPUTarget(NamedTuple):
    """A target as Triton spells it: ("cuda", 90, 32), ("hip", "gfx942", 64) or ("cpu", ...)."""

    backend: str
    arch: int | str
    warp_size: int

    @property
    def name(self) -> str:
        """On the back end "cpu", TREADLE_TARGET may still name a GPU to simulate."""
        if self.backend == "cpu":
            return named_target() or "cpu"
        prefix = next((family.prefix for family in FAMILIES if family.backend == self.backend), "")
        return checked(prefix + str(self.arch).partition(":")[0])  # features may follow, as in "gfx942:xnack-"

    @staticmethod
    def named(name: str) -> GPUTarget:
        family = family_of(name)
        arch = int(name.removeprefix(family.prefix)) if family.prefix else name
        return GPUTarget(family.backend, arch, family.warp_size)


def named_target() -> str | None:
    name = knobs.runtime.target
    return checked(name) if name else None


def default_device() -> Device | None:
    """Where a launch runs if its arguments do not say."""
    if named_target() == "cpu" or not drivers.has_gpu():
        return None
    return drivers.device(drivers.current_device())


def target_for(device: Device | None) -> str:
    name = named_target()
    if device is None:
        return name or "cpu"
    if name and family_of(name) is not family_of(device.target):
        raise ArgumentError(f"the target is {name}, but the arguments are on {device.name}: pass CPU tensors")
    return name or checked(device.target)
