"""Runs a piece of inline PTX over arrays, as the interpreter needs for `inline_asm_elementwise`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from treadle.abi.binary import Binary
from treadle.simulator import simulate
from treadle.simulator.code import Array
from treadle.simulator.faults import SimulationError
from treadle.simulator.ptx.symbols import LANES, storage
from treadle.simulator.ptx.syntax import width
from treadle.support.regions import Region

REGISTER_TYPES = {"b": "pred", "c": "b8", "h": "b16", "r": "b32", "f": "b32", "l": "b64", "d": "b64"}


def run_inline_ptx(
    text: str,
    constraints: Sequence[str],
    inputs: Sequence[Array],
    threads: int,
    regions: Iterable[Region] = (),
    warps: int = 1,
    specials: Mapping[str, int] | None = None,
) -> list[Array]:
    """Run `text`, whose operands are `$0`, `$1`, ..., once in each of `threads` threads.

    `constraints` are LLVM's, such as ["=r", "=r", "r"]. Each input, and each result, is one register: an array of
    `threads` unsigned integers that hold its bits. The text may touch the memory in `regions`. The threads form blocks
    of `warps` warps, and read the special registers in `specials` from there.
    """
    letters = [letter for letter in map(str.strip, constraints) if letter and not letter.startswith("~")]
    outputs = sum(letter.startswith("=") for letter in letters)
    # A digit ties an input to that output's register.
    registers = [int(letter) if letter.isdigit() else at for at, letter in enumerate(letters)]
    if len(letters) != outputs + len(inputs) or any(
        at >= len(letters) or letters[at][-1] not in REGISTER_TYPES for at in registers
    ):
        raise SimulationError(
            "undefined", f"the constraints {constraints!r} do not describe {len(inputs)} input registers"
        )
    types = [REGISTER_TYPES[letters[at][-1]] for at in registers]
    block = warps * LANES
    padded = -(-threads // block) * block
    arrays = [np.zeros(padded, storage(type)) for type in types]
    for array, values in zip(arrays[outputs:], inputs, strict=True):
        array[:threads] = values
    addresses = [array.ctypes.data for array in arrays]
    body = re.sub(
        r"\$(?:\$|(\d+)|\{(\d+)(?::\w)?\})", lambda m: f"%operand{m[1] or m[2]}" if m[1] or m[2] else "$", text
    )
    body, given = _with_given_registers(body, specials or {})
    parameters = [threads, *addresses, *given.values()]
    module = _wrap(body, types, registers, outputs, list(given))
    binary = Binary("snippet", "sm90", ("u64",) * len(parameters), module, b"", block, 0)
    own = [Region(f"${at}", address, arrays[at].nbytes) for at, address in enumerate(addresses)]
    simulate(binary, [padded // block], parameters, [*own, *regions], checks=False)
    return [array[:threads] for array in arrays[:outputs]]


def _with_given_registers(body: str, specials: Mapping[str, int]) -> tuple[str, dict[str, int]]:
    """Parameters stand in for the special registers that `body` reads, so that one decoding serves all their values."""
    given: dict[str, int] = {}

    def stand_in(found: re.Match[str]) -> str:
        if found[0] not in specials:
            return found[0]
        name = f"given_{found[0][1:].replace('.', '_')}"
        given[name] = specials[found[0]]
        return f"%{name}"

    return re.sub(r"%\w+(\.[xyz]\b)?", stand_in, body), given


def _wrap(body: str, types: list[str], registers: list[int], outputs: int, given: list[str]) -> str:
    def move(at: int) -> str:
        type, register = types[at], f"%operand{registers[at]}"
        place = f"ld.param.u64 %place, [array{at}]; mad.wide.u32 %place, %thread, {width(type)}, %place;"
        if type == "pred" and at < outputs:
            return f"{place} selp.b16 %flag, 1, 0, {register}; st.global.b8 [%place], %flag;"
        if type == "pred":
            return f"{place} ld.global.u8 %flag, [%place]; setp.ne.b16 {register}, %flag, 0;"
        return (
            f"{place} st.global.{type} [%place], {register};"
            if at < outputs
            else f"{place} ld.global.{type} {register}, [%place];"
        )

    def read_given(name: str) -> str:
        type = "b64" if name.endswith(("globaltimer", "clock64")) else "b32"
        return f".reg .{type} %{name}; ld.param.{type} %{name}, [{name}];"

    parameters = ["threads", *(f"array{at}" for at in range(len(types))), *given]
    # All on one line, so that a fault is reported at the snippet's own line number.
    before = [
        f".entry snippet({', '.join(f'.param .u64 {name}' for name in parameters)}) {{",
        ".reg .b64 %place; .reg .b32 %thread, %count; .reg .b16 %flag; .reg .pred %idle;",
        *(f".reg .{type} %operand{at};" for at, type in enumerate(types)),
        *map(read_given, given),
        "mad.lo.u32 %thread, %ctaid.x, %ntid.x, %tid.x; ld.param.u32 %count, [threads];",
        "setp.ge.u32 %idle, %thread, %count; @%idle exit;",
        *map(move, range(outputs, len(types))),
    ]
    return f"{' '.join(before)} {{ {body}\n}} {' '.join(map(move, range(outputs)))} }}"
