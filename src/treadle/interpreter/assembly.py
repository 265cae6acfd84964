"""Inline PTX, which the simulator runs: each group of `pack` elements is one of its lanes."""

from __future__ import annotations

import time

import numpy as np

from treadle.errors import InterpreterError, TreadleError
from treadle.interpreter.machine import Frame, Step, handles
from treadle.ir import Op, Value
from treadle.language.foreign import elements_per_register, operand_constraints
from treadle.numerics import Array, bits_of, numpy_type

_REGISTERS = {"b": "bool", "c": "u1", "h": "u2", "r": "u4", "f": "u4"}


def _register_type(value: Value, pack: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype(f"u{value.dtype.bytes * elements_per_register(value.dtype, pack)}")


@handles("inline_asm")
def _inline_asm(op: Op) -> Step:
    from treadle.simulator.ptx.snippet import run_inline_ptx  # large, and few kernels need it

    pack = op.attrs["pack"]
    constraints = operand_constraints(op.attrs["constraints"])
    widths = [_REGISTERS.get(each, "u8") for each in constraints if not each.startswith("=")]
    size = next((value.type.size for value in (*op.results, *op.operands)), 1)
    lanes = -(-size // pack)

    def step(frame: Frame) -> None:
        inputs: list[Array] = []
        for value in op.operands:
            inputs += list(np.resize(bits_of(frame[value]), (lanes, pack)).view(_register_type(value, pack)).T)
        text = op.attrs["text"].replace("%globaltimer;", f"{time.time_ns()};")
        try:
            inputs = [x.astype(width) for x, width in zip(inputs, widths, strict=True)]
            outputs = iter(run_inline_ptx(text, constraints, inputs, lanes, frame.launch.memory.regions))
        except TreadleError as error:
            why = getattr(error, "message", error)
            raise InterpreterError(f"this assembly cannot run on the CPU, which reads PTX: {why}", op.span) from None
        for value in op.results:
            type = _register_type(value, pack)
            registers = [next(outputs).astype(type) for _ in range(value.dtype.bytes * pack // type.itemsize)]
            elements = np.stack(registers, -1).view(numpy_type(value.dtype)).ravel()
            frame[value] = elements[:size].reshape(value.shape)[()]

    return step
