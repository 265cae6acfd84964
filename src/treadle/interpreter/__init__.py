"""Runs tile IR on the CPU with NumPy. It is the reference for what a kernel means."""

# Importing these fills the table of handlers.
from treadle.interpreter import assembly, control, elementwise, library, memory, output, scheduled, tiles  # noqa: F401
from treadle.interpreter.launch import Interpreter, Settings, interpret

__all__ = ["Interpreter", "Settings", "interpret"]
