"""Inline PTX, which the simulator runs: each group of `pack` elements is one of its lanes."""

from __future__ import annotations

import numpy as np

from treadle.errors import InterpreterError, SourceError
from treadle.interpreter.machine import Kernel, computes
from treadle.ir import Op, Value
from treadle.numerics import Array, bits_of, numpy_type

_REGISTER_BYTES = {"b": 1, "c": 2, "h": 2, "r": 4, "f": 4, "l": 8, "d": 8}


def _register_type(value: Value, pack: int) -> np.dtype[np.unsignedinteger]:
    """Narrow elements share a register of up to 32 bits."""
    return np.dtype(f"u{max(value.dtype.bytes, min(value.dtype.bytes * pack, 4))}")


@computes("inline_asm")
def _inline_asm(op: Op) -> Kernel:
    from treadle.simulator import run_inline_ptx  # large, and few kernels need it

    pack = op.attrs["pack"]
    constraints = [each for each in op.attrs["constraints"].split(",") if each and not each.startswith("~")]
    widths = [f"u{_REGISTER_BYTES.get(each[-1], 4)}" for each in constraints if not each.startswith("=")]
    size = next((value.type.size for value in (*op.results, *op.operands)), 1)
    lanes = -(-size // pack)

    def run(*tiles: Array) -> Array:
        inputs: list[Array] = []
        for value, tile in zip(op.operands, tiles, strict=True):
            inputs += list(np.resize(bits_of(tile), (lanes, pack)).view(_register_type(value, pack)).T)
        try:
            inputs = [x.astype(width) for x, width in zip(inputs, widths, strict=True)]
            outputs = iter(run_inline_ptx(op.attrs["text"], constraints, inputs, lanes))
        except SourceError as error:
            raise InterpreterError(f"this assembly cannot run on the CPU: {error.message}", op.span) from None
        results = []
        for value in op.results:
            type = _register_type(value, pack)
            registers = [next(outputs).astype(type) for _ in range(value.dtype.bytes * pack // type.itemsize)]
            results.append(
                np.stack(registers, -1).view(numpy_type(value.dtype)).ravel()[:size].reshape(value.shape)[()]
            )
        return results[0] if len(results) == 1 else results

    return run
