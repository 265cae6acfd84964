"""The last step of a launch on a GPU, generated as straight-line Python for each loaded variant.

For `add(x, out, n)`, where nothing is asked of the arguments, that is:

    def launch(g0, g1, g2, stream, v0, o0, v1, o1, v2):
        if not (g0 and g1 and g2): return kernel
        try: frame = frames.pop()
        except IndexError: frame = maker.new()
        pack(frame[0], 0, v0, v1, v2, g0, g1, g2, 128, 1, 1, 0, stream)
        if status := frame[1](): ...
        frames.append(frame)
        return kernel

Each pointer comes with its owner. A frame holds one launch's parameters, and belongs to one thread at a time.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import ml_dtypes
import numpy as np

from treadle.abi.binary import Binary
from treadle.abi.contract import (
    FEW_PROGRAMS,
    MAX_PERSISTENT_PROGRAMS,
    Contract,
    Grid,
    Guard,
    Guards,
    TensorMapRecipe,
    describable,
    disjoint,
    within_reach,
)
from treadle.abi.options import Options
from treadle.runtime import drivers
from treadle.runtime.drivers.base import GEOMETRY, Device, Geometry
from treadle.runtime.errors import ArgumentError, DriverError
from treadle.runtime.launch import grids
from treadle.runtime.launch.arrays import storage_of
from treadle.runtime.targets import family_of

Launcher = Callable[..., Any]

_CODES = {
    "i1": "?", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "u8": "B", "u16": "H", "u32": "I", "u64": "Q",
    "f16": "H", "bf16": "H", "f32": "f", "f64": "d",
}  # fmt: skip
_NARROW_FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}  # which `struct` packs as their bits


def _rounded(dtype: Any, number: float) -> Any:
    """Beyond the type's range that is infinity, as in C."""
    with np.errstate(over="ignore"):
        return np.asarray(number, np.float64).astype(dtype)


def _bits(dtype: Any, number: float) -> int:
    return int(_rounded(dtype, number).view(np.uint16))


class Memo(dict[Any, Any]):
    """A function's recent results, by argument. A hit costs one subscript."""

    SIZE = 4096

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __missing__(self, key: Any) -> Any:
        if len(self) >= self.SIZE:
            self.clear()
        result = self[key] = self.function(key)
        return result


def define(name: str, parameters: Sequence[str], body: Sequence[str], scope: dict[str, Any]) -> Callable[..., Any]:
    """A function from its source, with `scope` for globals."""
    source = "\n    ".join([f"def generated({', '.join(parameters)}):", *body])
    exec(compile(source, f"<launch of {name}>", "exec"), scope)
    function: Callable[..., Any] = scope.pop("generated")
    function.__code__ = function.__code__.replace(co_name=name)
    function.__name__ = function.__qualname__ = name
    return function


class _Frames:
    """Makes the frames of one loaded binary, and deals with a launch that fails."""

    def __init__(self, binary: Binary, options: Options, device: Device, function: int) -> None:
        self.binary, self.options, self.device, self.function = binary, options, device, function
        self.driver = drivers.gpu()
        codes = [_CODES.get(name, "Q") for name in binary.parameters] + ["128s"] * len(binary.contract.tensor_maps)
        if binary.contract.resident_blocks:
            codes += "III"  # the grid: unsigned, so that a negative size is refused
        ends = [struct.calcsize("".join(codes[: at + 1])) for at in range(len(codes))]
        self.offsets = [end - struct.calcsize(code) for code, end in zip(codes, ends, strict=True)]
        layout = f"{''.join(codes)}0P"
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
            for at in (at for at, name in enumerate(types) if name == "f32"):
                fitted[at] = float(_rounded(np.float32, values[at]))
            self.pack(memory, 0, *fitted)
        except (struct.error, OverflowError) as error:
            expected = f"a grid of sizes from 0 up, not {grid}, or parameters that fit ({', '.join(types)})"
            raise ArgumentError(f"{self.binary.name} needs {expected}: {error}") from None

    def check_grid(self, grid: Grid) -> None:
        grids.check_limits(grid, self.binary.target, self.binary.threads)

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


def make_launcher(
    kernel: object,
    binary: Binary,
    options: Options,
    device: Device,
    function: int,
    ignored: Sequence[int],
    fallback: Callable[[Guards], Launcher],
) -> Launcher:
    """A launcher that returns `kernel`, and hands over to `fallback(failed)` where some of the binary's guards fail.

    It takes, and ignores, one more argument ahead of each parameter whose position is in `ignored`.
    """
    slots, maker, contract = _slots(binary, ignored), _Frames(binary, options, device, function), binary.contract
    scope: dict[str, Any] = {name: partial(_bits, dtype) for name, dtype in _NARROW_FLOATS.items()}
    scope.update(kernel=kernel, storage_of=storage_of)
    scope.update(frames=[], maker=maker, pack=maker.pack, PackError=(struct.error, OverflowError))
    body = ["if not (g0 and g1 and g2): return kernel"]
    values = [f"{name}(v{at})" if name in _NARROW_FLOATS else f"v{at}" for at, name in enumerate(binary.parameters)]
    for at, recipe in enumerate(contract.tensor_maps):
        inputs, scope[f"maps{at}"] = _encoder(recipe, device)
        body.append(f"m{at} = maps{at}[{', '.join(f'v{position}' for position in inputs)},]")
        values.append(f"m{at}")
    measured = {at for pair in contract.disjoint for at in pair} | {at for at, _ in contract.reach}
    body += [f"s{at}, e{at} = storage_of(o{at})" for at in sorted(measured)]
    if tests := _tests_for_failure(contract):
        scope["fallbacks"] = Memo(lambda outcomes: fallback(frozenset(compress(tests.values(), outcomes))))
        body.append(f"if {' or '.join(tests)}: return fallbacks[{', '.join(tests)},]({', '.join(slots)})")
    values.append("g0, g1, g2")
    if contract.resident_blocks:  # the grid is then a parameter, and the driver cannot refuse it
        resident, _, _ = contract.blocks_to_launch((2**31, 1, 1), device.multiprocessors)
        values.append(f"min(g0 * g1 * g2, {resident}), 1, 1")
        limit = family_of(binary.target).max_grid_yz
        body.append(f"if g1 > {limit} or g2 > {limit}: maker.check_grid((g0, g1, g2))")
    values.append(f"{binary.threads}, 1, 1, {binary.shared_bytes}, stream")
    body += [
        "try: frame = frames.pop()",
        "except IndexError: frame = maker.new()",
        f"try: pack(frame[0], 0, {', '.join(values)})",
        f"except PackError: maker.pack_with_care((g0, g1, g2), frame[0], {', '.join(values)})",
        "if status := frame[1](): maker.recover(status, frame[0], (g0, g1, g2))",
        "frames.append(frame)",
        "return kernel",
    ]
    return define(binary.name, slots, body, scope)


def _tests_for_failure(contract: Contract) -> dict[str, Guard]:
    """`Contract.failed_guards`, as expressions of the launcher."""
    tests = {f"m{at} is None": describable(recipe.base) for at, recipe in enumerate(contract.tensor_maps)}
    tests |= {f"e{at} - s{at} > {max_bytes}": within_reach(at) for at, max_bytes in contract.reach}
    tests |= {f"s{a} < e{b} and s{b} < e{a}": disjoint(a, b) for a, b in contract.disjoint}
    if contract.resident_blocks:
        tests[f"g0 * g1 * g2 > {MAX_PERSISTENT_PROGRAMS}"] = FEW_PROGRAMS
    return tests


def make_chooser(
    binary: Binary, ignored: Sequence[int], positions: Sequence[int], by_grid: bool, choose: Callable[[Any], Launcher]
) -> Launcher:
    """A launcher that hands over to the one that `choose` gives for the parameters at `positions`, and the grid."""
    slots, key = _slots(binary, ignored), "".join(f"v{at}, " for at in positions)
    if by_grid:
        key += "g0, g1, g2"
    return define(binary.name, slots, [f"return chosen[{key}]({', '.join(slots)})"], {"chosen": Memo(choose)})


def _slots(binary: Binary, ignored: Sequence[int]) -> list[str]:
    """The names of a launcher's parameters."""
    slots = ["g0", "g1", "g2", "stream"]
    for at, name in enumerate([*binary.parameters, None]):
        slots += [f"unused{n}" for n, position in enumerate(ignored) if position == at]
        if name:
            slots += [f"v{at}", f"o{at}"] if name.startswith("*") else [f"v{at}"]
    return slots


def _encoder(recipe: TensorMapRecipe, device: Device) -> tuple[list[int], Memo]:
    """The parameters that a tensor map depends on, and the encoded map (or None) by their values."""
    factors = {at for formula in recipe.extents + recipe.strides for _, term in formula for at in term}
    inputs, driver = sorted({recipe.base, *factors}), drivers.gpu()

    def encode(values: tuple[int, ...]) -> bytes | None:
        tensor_map = recipe.filled(dict(zip(inputs, values, strict=True)))
        try:
            return tensor_map and driver.encode(tensor_map, device)
        except DriverError:  # it has a limit that we do not know of, so the launch does without the map
            return None

    return inputs, Memo(encode)
