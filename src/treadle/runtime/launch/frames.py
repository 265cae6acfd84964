"""A frame is the memory from which the driver reads one launch: its packed parameters, then its geometry."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from treadle.abi.binary import Binary
from treadle.abi.contract import Grid
from treadle.abi.options import Options
from treadle.runtime import drivers
from treadle.runtime.drivers.base import GEOMETRY, Device, Geometry
from treadle.runtime.errors import ArgumentError, DriverError
from treadle.runtime.launch import grids

_CODES = {
    "i1": "?", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "u8": "B", "u16": "H", "u32": "I", "u64": "Q",
    "f16": "H", "bf16": "H", "f32": "f", "f64": "d",
}  # fmt: skip
NARROW_FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}  # which `struct` packs as their bits


def _rounded(dtype: Any, number: float) -> Any:
    """Beyond the type's range that is infinity, as in C."""
    with np.errstate(over="ignore"):
        return np.asarray(number, np.float64).astype(dtype)


def float_bits(dtype: Any, number: float) -> int:
    return int(_rounded(dtype, number).view(np.uint16))


def _codes_of(binary: Binary) -> list[str]:
    """Each of the entry's parameters, in `struct`'s notation."""
    codes = [_CODES.get(name, "Q") for name in binary.parameters]  # the others are pointers
    codes += ["128s" for _ in binary.contract.tensor_maps]
    if binary.contract.takes_grid:
        codes += ["I", "I", "I"]  # the grid: unsigned, so that a negative size is refused
    return codes


class FrameMaker:
    """Makes the frames of one loaded binary, and deals with a launch that fails."""

    def __init__(self, binary: Binary, options: Options, device: Device, function: int) -> None:
        self.binary, self.device, self.function = binary, device, function
        self.options = replace(options, launch_pdl=True) if binary.contract.is_dependent else options
        self.threads_of_a_program = grids.threads_of_a_program(binary, options)
        self.driver = drivers.gpu()
        codes = _codes_of(binary)
        ends = [struct.calcsize("".join(codes[: at + 1])) for at in range(len(codes))]
        self.offsets = [end - struct.calcsize(code) for code, end in zip(codes, ends, strict=True)]
        layout = f"{''.join(codes)}0P"  # which pads to a pointer's alignment
        self.parameter_bytes = struct.calcsize(layout)
        self.pack = struct.Struct(layout + GEOMETRY).pack_into

    def new(self) -> tuple[bytearray, Callable[[], int]]:
        memory = bytearray(self.parameter_bytes + ctypes.sizeof(Geometry))
        return memory, self._starter(memory, self.function)

    def _starter(self, memory: bytearray, function: int) -> Callable[[], int]:
        geometry = Geometry.from_buffer(memory, self.parameter_bytes)
        start = ctypes.addressof(geometry) - self.parameter_bytes
        return self.driver.starter(function, self.options, geometry, [start + offset for offset in self.offsets])

    def pack_with_care(self, grid: Grid, memory: bytearray, *values: Any) -> None:
        """After `pack` has failed. From Python 3.14 on, it refuses a float that is too large for an f32."""
        types, fitted = self.binary.parameters, list(values)
        try:
            for at, name in enumerate(types):
                if name == "f32":
                    fitted[at] = float(_rounded(np.float32, values[at]))
            self.pack(memory, 0, *fitted)
        except (struct.error, OverflowError) as error:
            expected = f"a grid of sizes from 0 up, not {grid}, or parameters that fit ({', '.join(types)})"
            raise ArgumentError(f"{self.binary.name} needs {expected}: {error}") from None

    def check_grid(self, grid: Grid) -> None:
        grids.check_limits(grid, self.binary.target, self.threads_of_a_program)

    def recover(self, status: int, memory: bytearray, grid: Grid) -> None:
        """Start a failed launch again if only this thread's current device or context was at fault, or else raise."""

        def start(function: int) -> int:
            return self._starter(bytearray(memory), function)()  # in a copy, since a starter writes to its frame

        if self.driver.is_wrong_device(status):
            status = self.driver.start_again(start, self.function, self.binary, self.device)
        if status:
            reason = self.driver.describe(status)
            self.check_grid(grid)
            raise DriverError(f"cannot launch {self.binary.name} on the grid {grid}: {reason}")
