"""Runs tile IR on the CPU with NumPy. It is the reference for what a kernel means."""

from treadle.interpreter import assembly, control, elementwise, library, memory, output, scheduled, tiles  # noqa: F401
from treadle.interpreter.launch import interpret
from treadle.interpreter.machine import HANDLERS, Frame, Step, compile_block, computes, handles

__all__ = ["HANDLERS", "Frame", "Step", "compile_block", "computes", "handles", "interpret"]
