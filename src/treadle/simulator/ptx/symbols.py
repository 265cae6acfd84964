"""Gives each register of a module its place in the register file, and each variable its address."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache, lru_cache

import numpy as np

from treadle.simulator.code import Array
from treadle.simulator.memory import host_buffer
from treadle.simulator.ptx.syntax import Function, Module, Variable, literal_bits, width
from treadle.simulator.warp import Warp
from treadle.support.regions import Region

LANES = 32
RESERVED_SHARED = 1024  # the system keeps the start of shared memory for itself
UNWRITTEN = 0x7FF7_7FF7_7FF7_7FF7  # what a register holds at first: a NaN at every width

_LANE = np.arange(LANES, dtype=np.int64)


def _special_registers() -> dict[str, Callable[[Warp], int | Array]]:
    def along(axis: int) -> dict[str, Callable[[Warp], int | Array]]:
        name = "xyz"[axis]
        return {
            f"%tid.{name}": lambda warp: 0 if axis else warp.index * LANES + _LANE,
            f"%ntid.{name}": lambda warp: 1 if axis else warp.block.launch.threads,
            f"%ctaid.{name}": lambda warp: warp.block.position[axis],
            f"%nctaid.{name}": lambda warp: warp.block.launch.grid[axis],
            f"%clusterid.{name}": lambda warp: warp.block.position[axis],  # each block is a cluster
            f"%nclusterid.{name}": lambda warp: warp.block.launch.grid[axis],
            f"%cluster_ctaid.{name}": lambda warp: 0,
            f"%cluster_nctaid.{name}": lambda warp: 1,
        }

    return {
        **along(0),
        **along(1),
        **along(2),
        "%laneid": lambda warp: _LANE,
        "%warpid": lambda warp: warp.index,
        "%nwarpid": lambda warp: 64,
        "%cluster_ctarank": lambda warp: 0,
        "%cluster_nctarank": lambda warp: 1,
        "%smid": lambda warp: warp.block.position[0] % warp.block.settings.multiprocessors,
        "%nsmid": lambda warp: warp.block.settings.multiprocessors,
        "%dynamic_smem_size": lambda warp: warp.block.launch.shared_bytes,
        "%lanemask_eq": lambda warp: 1 << _LANE,
        "%lanemask_lt": lambda warp: (1 << _LANE) - 1,
        "%lanemask_le": lambda warp: (2 << _LANE) - 1,
        "%lanemask_gt": lambda warp: -(2 << _LANE),
        "%lanemask_ge": lambda warp: -(1 << _LANE),
        "WARP_SZ": lambda warp: LANES,
    }


SPECIAL_REGISTERS = _special_registers()


@cache
def storage(type: str) -> np.dtype[np.generic]:
    """Registers hold bits: unsigned integers of their width, or booleans."""
    return np.dtype(bool if type == "pred" else f"u{width(type)}")


@lru_cache(maxsize=4096)
def _filled(bits: int, type: str) -> Array:
    return np.full(LANES, bits % 256 ** width(type), storage(type))


class Symbols:
    """PTX functions do not recurse here, so every function's registers and frame get places of their own."""

    def __init__(self, module: Module, entry: Function) -> None:
        self.module, self.entry = module, entry
        self.registers: list[Array] = []
        self.slots: dict[Hashable, int] = {}
        self.operands: dict[Hashable, int] = {}  # the slots of operands that have been looked up, by scope and type
        self.specials: dict[int, Callable[[Warp], int | Array]] = {}
        self.starts: dict[Function, int] = {}  # the position of each function's first instruction
        self.places: dict[Variable, tuple[str, int]] = {}  # a state space, and an address in it
        self.buffers: list[tuple[Region, Array]] = []
        self.ends = {"param": 0, "local": 0, "shared": RESERVED_SHARED}
        for variable in entry.parameters:
            self._place(variable, "param")
        others = [v for f in module.functions.values() if not f.is_entry for v in f.results + f.parameters]
        # Shared memory whose size the launch decides comes last.
        for variable in sorted(module.variables + others, key=lambda v: (not v.size, 0 if v.size else -v.alignment)):
            if variable.space in ("global", "const"):
                self._allocate(variable)
            elif variable.space != "reg":
                self._place(variable, "shared" if variable.space == "shared" else "local")

    def register(self, key: Hashable, type: str, bits: int = UNWRITTEN) -> int:
        if key not in self.slots:
            self.slots[key] = len(self.registers)
            self.registers.append(_filled(bits, type))
        return self.slots[key]

    def constant(self, bits: int, type: str) -> int:
        return self.register((bits, storage(type)), type, bits)

    def special(self, name: str) -> int:
        slot = self.register(name, "b32")
        self.specials[slot] = SPECIAL_REGISTERS[name]
        return slot

    def start(self, warp: Warp) -> None:
        for slot, value in self.specials.items():
            warp.registers[slot] = np.broadcast_to(value(warp), LANES).astype(np.uint32)

    def _place(self, variable: Variable, space: str) -> None:
        address = self.ends[space] + -self.ends[space] % variable.alignment
        self.places[variable], self.ends[space] = (space, address), address + variable.size

    def _allocate(self, variable: Variable) -> None:
        content = np.array([literal_bits(value, variable.type) for value in variable.initial], storage(variable.type))
        self.buffers.append(host_buffer(variable.name, content.tobytes().ljust(variable.size, b"\0")))
        self.places[variable] = "global", self.buffers[-1][0].address
