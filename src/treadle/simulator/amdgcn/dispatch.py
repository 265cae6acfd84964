"""What the runtime and the hardware set up before a wave starts, as the kernel's descriptor and metadata ask."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from treadle.abi.contract import TensorMap
from treadle.simulator.amdgcn.accesses import PER_LANE
from treadle.simulator.amdgcn.printing import PrintBuffer
from treadle.simulator.amdgcn.registers import EXEC, LANE, LANES, VGPRS, WORD, bits_of
from treadle.simulator.amdgcn.syntax import Module
from treadle.simulator.block import Launch
from treadle.simulator.faults import SimulationError
from treadle.simulator.memory import POISON
from treadle.simulator.warp import Warp

_PACKET = struct.Struct("<2H3H2x3I2I32x")  # HSA's dispatch packet, as far as a kernel reads it
_LDS_BYTES = {"gfx90a": 64 << 10, "gfx942": 64 << 10, "gfx950": 160 << 10}
# The modes that are simulated, which are LLVM's defaults: round to nearest, and keep subnormal numbers.
_MODES = {"float_round_mode_32": "0", "float_round_mode_16_64": "0", "fp16_overflow": "0", "dx10_clamp": "1"}
_MODES |= {"float_denorm_mode_32": "3", "float_denorm_mode_16_64": "3"}


class Dispatch:
    """The launch's parameter buffer holds the kernel's arguments, and after them the dispatch packet."""

    def __init__(self, module: Module, name: str) -> None:
        facts, self.arguments = module.facts(name)
        if module.chip not in _LDS_BYTES:
            raise SimulationError("undefined", f"the simulator does not know the chip `{module.chip}`")
        self.descriptor, self.chip = module.descriptors[name], module.chip
        self.static_lds, self.scratch_bytes, self.max_threads = (
            int(facts[fact])
            for fact in ("group_segment_fixed_size", "private_segment_fixed_size", "max_flat_workgroup_size")
        )
        self.packet = -(-int(facts["kernarg_segment_size"]) // 64) * 64
        self.printed = PrintBuffer(module.metadata)
        self.preloaded = self._number("user_sgpr_kernarg_preload_length")
        for mode, value in _MODES.items():
            if self.descriptor.get(mode, value) != value:
                raise SimulationError("undefined", f"the simulator knows only {value} for .amdhsa_{mode}")

    def pack(self, values: Sequence[int | TensorMap]) -> bytes:
        explicit = [argument for argument in self.arguments if not argument.kind.startswith("hidden_")]
        if len(values) != len(explicit):
            raise SimulationError("undefined", f"the entry takes {len(explicit)} arguments, and got {len(values)}")
        packed = bytearray([POISON]) * (self.packet + _PACKET.size)
        for (offset, size, _), value in zip(explicit, values, strict=True):
            if isinstance(value, TensorMap):
                raise SimulationError("undefined", f"{self.chip} has no tensor maps")
            packed[offset : offset + size] = (value % 256**size).to_bytes(size, "little")
        return bytes(packed)

    def start(self, warp: Warp) -> None:
        launch, registers = warp.block.launch, warp.registers
        if warp.index == 0 and not any(warp.block.position):
            self._begin(launch)
        offered = {
            "private_segment_buffer": [0, 1 << 31, WORD, PER_LANE],
            "dispatch_ptr": _halves(launch.parameters + self.packet),
            "queue_ptr": [0, 0],
            "kernarg_segment_ptr": _halves(launch.parameters),
            "dispatch_id": [0, 0],
            "flat_scratch_init": [0, 0],
            "private_segment_size": [self.scratch_bytes],
        }
        words = [word for name, value in offered.items() if self._number(f"user_sgpr_{name}") for word in value]
        preloaded = self._number("user_sgpr_kernarg_preload_offset") + np.arange(self.preloaded)
        words += launch.memory.load(launch.parameters + 4 * preloaded, 4).view(np.uint32).ravel().tolist()
        registers[: len(words)] = words
        system = {f"workgroup_id_{axis}": at for axis, at in zip("xyz", warp.block.position, strict=True)}
        system |= {"workgroup_info": 0, "private_segment_wavefront_offset": 0}
        words = [value for name, value in system.items() if self._number(f"system_sgpr_{name}")]
        first = self._number("user_sgpr_count")
        registers[first : first + len(words)] = words
        registers[EXEC : EXEC + 2] = _halves(bits_of(warp.alive))
        registers[VGPRS] = (LANE + LANES * warp.index).astype(np.uint32)

    def _number(self, directive: str) -> int:
        """One that LLVM left as an expression depends on the stack of a callee, and is taken as set."""
        text = self.descriptor.get(directive, "0")
        return int(text) if text.isdigit() else 1

    def _begin(self, launch: Launch) -> None:
        """Refuse what HIP would, and fill in the packet and the hidden arguments."""
        lds, threads = self.static_lds + launch.shared_bytes, (launch.threads, 1, 1)
        if launch.threads > self.max_threads:
            raise SimulationError("undefined", f"{launch.threads} threads are more than the entry's {self.max_threads}")
        if lds > _LDS_BYTES[self.chip]:
            raise SimulationError("undefined", f"{lds} bytes of LDS are more than {self.chip} has")
        hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": launch.shared_bytes}
        hidden["hidden_printf_buffer"] = self.printed.region.address
        for axis, blocks, size in zip("xyz", launch.grid, threads, strict=True):
            hidden |= {f"hidden_block_count_{axis}": blocks, f"hidden_group_size_{axis}": size}
        items = [blocks * size for blocks, size in zip(launch.grid, threads, strict=True)]
        fields = {self.packet: _PACKET.pack(0, 3, *threads, *items, self.scratch_bytes, lds)}
        for offset, size, kind in self.arguments:
            if kind.startswith("hidden_"):
                fields[offset] = hidden.get(kind, 0).to_bytes(size, "little")
        for offset, data in fields.items():
            addresses = launch.parameters + offset + np.arange(len(data))
            launch.memory.store(addresses, np.frombuffer(data, np.uint8)[:, None])


def _halves(value: int) -> list[int]:
    return [value & WORD, value >> 32]
