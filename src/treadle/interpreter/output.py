"""`device_print` and `device_assert`."""

from __future__ import annotations

import numpy as np

from treadle.interpreter.machine import Frame, Step, handles, require
from treadle.interpreter.python import step_of
from treadle.ir import DType, Op
from treadle.support.numerics import Array, bits_of


def _format(element: Array, dtype: DType, hex: bool) -> str:
    if hex or dtype.pointee:
        digits = dtype.bytes * 2 if hex else 1
        return f"0x{int(bits_of(element)):0{digits}x}"
    return f"{float(element):f}" if dtype.is_float else str(int(element))


@handles("print")
def _print(op: Op) -> Step:
    prefix, threads = op.attrs["prefix"], op.attrs["threads"]
    if not threads:
        return step_of(op)

    def step(frame: Frame) -> None:
        if frame.launch.is_silent:
            return
        lines = [] if op.operands else [f"pid {frame.program}{prefix}"] * threads
        for number, value in enumerate(op.operands):
            label = f"(operand {number}) " if len(op.operands) > 1 else ""
            copies = 1 if value.shape else threads
            for index, element in np.ndenumerate(frame[value]):
                at = ", ".join(f"{i:{len(str(extent))}}" for i, extent in zip(index, value.shape, strict=True))
                text = _format(element, value.dtype, op.attrs["hex"])
                lines += [f"pid {frame.program} idx ({at}){prefix}{label}{text}"] * copies
        print("\n".join(lines))

    return step


@handles("assert")
def _assert(op: Op) -> Step:
    assertion = f"device-side assertion `{op.attrs['message']}`"
    return lambda frame: require(frame[op.operands[0]], assertion, op, frame)
