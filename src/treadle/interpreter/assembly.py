"""Inline PTX, which the simulator runs. The program's threads take the groups of `pack` elements in turn."""

from __future__ import annotations

import math
import re
import time

import numpy as np

from treadle.errors import InterpreterError, TreadleError
from treadle.interpreter.machine import Frame, Step, handles
from treadle.ir import Op, Value
from treadle.ir.types import f32
from treadle.language.foreign import elements_per_register, operand_constraints
from treadle.support.numerics import Array, bits_of, numpy_type

_REGISTERS = {"b": "bool", "c": "u1", "h": "u2", "r": "u4", "f": "u4"}
_TANH = re.compile(r"\s*tanh\.approx\.f32\s+\$0\s*,\s*\$1\s*;\s*")


def _register_type(value: Value, pack: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype(f"u{value.dtype.bytes * elements_per_register(value.dtype, pack)}")


def _special_registers(frame: Frame) -> dict[str, int]:
    """Those that the simulator cannot know, as on a GPU with one SM. A cluster is one program."""
    now = time.time_ns()
    registers = {"%smid": 0, "%nsmid": 1, "%globaltimer": now, "%clock64": now}
    registers |= {"%globaltimer_lo": now % 2**32, "%globaltimer_hi": now >> 32, "%clock": now % 2**32}
    for axis, position, extent in zip("xyz", frame.program, frame.launch.grid, strict=True):
        registers |= {f"%ctaid.{axis}": position, f"%clusterid.{axis}": position}
        registers |= {f"%nctaid.{axis}": extent, f"%nclusterid.{axis}": extent}
    return registers


def _tanh(op: Op) -> Step:
    """This is how kernels ask for a fast tanh, and NumPy is far quicker over it than the simulator is."""

    def step(frame: Frame) -> None:
        frame[op.result] = np.tanh(frame[op.operands[0]].astype(np.float64)).astype(np.float32)

    return step


@handles("inline_asm")
def _inline_asm(op: Op) -> Step:
    if (
        _TANH.fullmatch(op.attrs["text"])
        and [x.dtype for x in (*op.operands, *op.results)] == [f32, f32]
        and op.attrs["pack"] == 1
    ):
        return _tanh(op)
    from treadle.simulator.ptx.snippet import run_inline_ptx  # large, and few kernels need it

    pack = op.attrs["pack"]
    constraints = operand_constraints(op.attrs["constraints"])
    widths = [_REGISTERS.get(each, "u8") for each in constraints if not each.startswith("=")]
    size = next((value.type.size for value in (*op.results, *op.operands)), 1)
    lanes = math.ceil(size / pack)

    def step(frame: Frame) -> None:
        inputs: list[Array] = []
        for value in op.operands:
            packs = np.resize(bits_of(frame[value]), (lanes, pack))
            inputs += list(packs.view(_register_type(value, pack)).T)
        inputs = [x.astype(width) for x, width in zip(inputs, widths, strict=True)]
        text, special = op.attrs["text"], _special_registers(frame)
        regions, warps = frame.launch.memory.regions, frame.launch.warps
        try:
            outputs = iter(run_inline_ptx(text, constraints, inputs, lanes, regions, warps, special))
        except TreadleError as error:
            why = getattr(error, "message", error)
            raise InterpreterError(f"this assembly cannot run on the CPU, which reads PTX: {why}", op.span) from None
        for value in op.results:
            type = _register_type(value, pack)
            registers = [next(outputs).astype(type) for _ in range(value.dtype.bytes * pack // type.itemsize)]
            elements = np.stack(registers, -1).view(numpy_type(value.dtype)).ravel()
            frame[value] = elements[:size].reshape(value.shape)[()]

    return step
