"""Runs the assembly text of a compiled kernel on the CPU, and stops at its races, deadlocks and stray accesses.

The modules here know no vendor. Each subpackage is a decoder, which turns text into a `code.Kernel` for them to run.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from importlib import import_module

import numpy as np

from treadle.abi.binary import Binary
from treadle.abi.contract import Grid, TensorMap
from treadle.analysis.homes import Lines
from treadle.errors import TreadleError
from treadle.ir.types import dtype_named
from treadle.simulator.block import Launch
from treadle.simulator.code import Kernel
from treadle.simulator.counters import Counters, Report, Traffic
from treadle.simulator.faults import SimulationError
from treadle.simulator.global_races import GlobalRaces
from treadle.simulator.memory import GlobalMemory, Pointer, StrayAccess, host_buffer
from treadle.simulator.scheduler import run_launch
from treadle.simulator.settings import Settings
from treadle.support.numerics import bits_of, convert
from treadle.support.regions import Region

__all__ = ["Report", "Settings", "SimulationError", "Traffic", "simulate"]

DECODERS = {"sm": "ptx", "gfx": "amdgcn"}  # by how the target's name starts; each package has `decode(text, entry)`


def simulate(
    binary: Binary,
    grid: Sequence[int],
    arguments: Sequence[float | TensorMap],
    regions: Iterable[Region],
    lines: Lines | None = None,
    **settings: int,
) -> Report:
    """Launch `binary` over `grid` programs. Pointers are host addresses, and may touch only `regions`.

    `lines` says which of those, by their names, the accesses of each source line may touch.
    The keywords are the fields of `Settings`. Raises `SimulationError` at the first fault.
    """
    chosen = Settings.from_environment(**settings)
    kernel = _decode(binary.target, binary.assembly, binary.name)
    x, y, z = (*grid, 1, 1)[:3]
    blocks = binary.contract.blocks_to_launch((x, y, z), chosen.multiprocessors)
    parameters, _storage = host_buffer("parameters", kernel.pack(_entry_arguments(binary, (x, y, z), arguments)))
    own_regions = [parameters, *(region for region, _ in kernel.variables)]
    memory = GlobalMemory(list(regions), _pointers(binary, arguments), own_regions, lines)
    report = Report(binary.name)
    if x * y * z:
        launch = Launch(
            kernel,
            blocks,
            binary.threads,
            binary.shared_bytes,
            parameters.address,
            memory,
            Counters(report, kernel.machine),
            chosen,
            programs=(x, y, z),
            contract=binary.contract,
            races=GlobalRaces(memory) if chosen.checks and chosen.between_programs else None,
        )
        has_ended = False
        try:
            with np.errstate(all="ignore"):
                run_launch(launch)
            has_ended = True
        except StrayAccess as stray:
            memory.blame(stray)
            raise
        finally:
            kernel.finish(launch, has_ended)
    return report


@lru_cache(maxsize=32)
def _decode(target: str, assembly: str, entry: str) -> Kernel:
    for prefix, package in DECODERS.items():
        if target.startswith(prefix):
            kernel: Kernel = import_module(f"{__name__}.{package}").decode(assembly, entry)
            return kernel
    raise TreadleError(f"there is no simulator for the target {target!r}")


def _pointers(binary: Binary, arguments: Sequence[float | TensorMap]) -> Iterator[Pointer]:
    for argument, type in zip(arguments, binary.parameters, strict=True):
        if not isinstance(argument, TensorMap) and (pointee := dtype_named(type).pointee):
            yield Pointer(int(argument), pointee.bytes)


def _entry_arguments(binary: Binary, grid: Grid, arguments: Sequence[float | TensorMap]) -> list[int | TensorMap]:
    values = [_bits(*pair) for pair in zip(arguments, binary.parameters, strict=True)]
    for recipe in binary.contract.tensor_maps:
        described = recipe.filled(arguments)
        if described is None:
            raise TreadleError(f"the arguments of `{binary.name}` do not fit its tensor maps: it needs another variant")
        values.append(described)
    return [*values, *grid] if binary.contract.takes_grid else values


def _bits(argument: float | TensorMap, type: str) -> int | TensorMap:
    if isinstance(argument, TensorMap):
        return argument
    dtype = dtype_named(type)
    return int(bits_of(convert(np.array(float(argument)), dtype))) if dtype.is_float else int(argument)
