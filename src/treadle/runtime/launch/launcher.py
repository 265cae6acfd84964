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

import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

from treadle.abi.binary import Binary
from treadle.abi.contract import (
    FEW_PROGRAMS,
    MAX_PERSISTENT_PROGRAMS,
    Contract,
    Guard,
    Guards,
    TensorMapRecipe,
    describable,
    disjoint,
    within_reach,
)
from treadle.abi.options import Options
from treadle.runtime import drivers
from treadle.runtime.drivers.base import Device
from treadle.runtime.errors import DriverError
from treadle.runtime.generated import Memo, define
from treadle.runtime.launch.arrays import storage_of
from treadle.runtime.launch.frames import NARROW_FLOATS, FrameMaker, float_bits
from treadle.runtime.targets import family_of

Launcher = Callable[..., Any]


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
    slots, contract = _slots(binary, ignored), binary.contract
    maker = FrameMaker(binary, options, device, function)
    scope: dict[str, Any] = {
        "kernel": kernel,
        "frames": [],
        "maker": maker,
        "pack": maker.pack,
        "PackError": (struct.error, OverflowError),
        "storage_of": storage_of,
    }
    for name, dtype in NARROW_FLOATS.items():
        scope[name] = partial(float_bits, dtype)
    body = ["if not (g0 and g1 and g2): return kernel"]

    for at, recipe in enumerate(contract.tensor_maps):
        inputs, scope[f"maps{at}"] = _encoder(recipe, device)
        key = "".join(f"v{position}, " for position in inputs)
        body.append(f"m{at} = maps{at}[{key}]")

    measured = {at for pair in contract.disjoint for at in pair} | {at for at, _ in contract.reach}
    body += [f"s{at}, e{at} = storage_of(o{at})" for at in sorted(measured)]
    if tests := _tests_for_failure(contract):
        scope["fallbacks"] = Memo(lambda outcomes: fallback(frozenset(compress(tests.values(), outcomes))))
        body.append(f"if {' or '.join(tests)}: return fallbacks[{', '.join(tests)},]({', '.join(slots)})")
    if contract.takes_grid:  # which the driver then cannot refuse
        family = family_of(binary.target)
        x, yz = (family.max_threads_x or 0) // maker.threads_of_a_program or 2**31 - 1, family.max_grid_yz
        body.append(f"if g0 > {x} or g1 > {yz} or g2 > {yz}: maker.check_grid((g0, g1, g2))")

    values = ", ".join(_frame_values(binary, device))
    body += [
        "try: frame = frames.pop()",
        "except IndexError: frame = maker.new()",
        f"try: pack(frame[0], 0, {values})",
        f"except PackError: maker.pack_with_care((g0, g1, g2), frame[0], {values})",
        "if status := frame[1](): maker.recover(status, frame[0], (g0, g1, g2))",
        "frames.append(frame)",
        "return kernel",
    ]
    return define(binary.name, slots, body, scope)


def _frame_values(binary: Binary, device: Device) -> list[str]:
    """What a frame holds, as expressions of the launcher."""
    contract = binary.contract
    values = [f"{name}(v{at})" if name in NARROW_FLOATS else f"v{at}" for at, name in enumerate(binary.parameters)]
    values += [f"m{at}" for at in range(len(contract.tensor_maps))]
    values.append("g0, g1, g2")
    if contract.resident_blocks:  # that grid was for the kernel to read, and this one is the hardware's
        max_blocks, _, _ = contract.blocks_to_launch((2**31, 1, 1), device.sms)
        values.append(f"min(g0 * g1 * g2, {max_blocks}), 1, 1")
    elif contract.takes_grid:
        values += [f"(g{axis} + {each - 1}) // {each}" for axis, each in enumerate(contract.programs_per_block)]
    values.append(f"{binary.threads}, 1, 1, {binary.shared_bytes}, stream")
    return values


def _tests_for_failure(contract: Contract) -> dict[str, Guard]:
    """`Contract.failed_guards`, as expressions of the launcher."""
    tests = {f"m{at} is None": describable(recipe.base) for at, recipe in enumerate(contract.tensor_maps)}
    tests |= {f"e{at} - s{at} > {max_bytes}": within_reach(at) for at, max_bytes in contract.reach}
    tests |= {f"s{a} < e{b} and s{b} < e{a}": disjoint(a, b) for a, b in contract.disjoint}
    if contract.resident_blocks:
        tests[f"g0 * g1 * g2 > {MAX_PERSISTENT_PROGRAMS}"] = FEW_PROGRAMS
    return tests


def make_chooser(
    binary: Binary, ignored: Sequence[int], positions: Sequence[int], choose: Callable[[Any], Launcher]
) -> Launcher:
    """A launcher that hands over to the one that `choose` gives for the parameters at `positions`, and the grid."""
    slots = _slots(binary, ignored)
    key = ", ".join([*(f"v{at}" for at in positions), "g0, g1, g2"])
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
    inputs = sorted({recipe.base, *factors})
    driver = drivers.gpu()

    def encode(values: tuple[int, ...]) -> bytes | None:
        tensor_map = recipe.filled(dict(zip(inputs, values, strict=True)))
        try:
            return tensor_map and driver.encode(tensor_map, device)
        except DriverError:  # it has a limit that we do not know of, so the launch does without the map
            return None

    return inputs, Memo(encode)
