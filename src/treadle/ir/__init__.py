"""The intermediate representation: typed SSA with structured control flow and a source span on every op."""

from treadle.ir.builder import Builder
from treadle.ir.core import Block, Decision, Function, Op, Span, Value
from treadle.ir.opcodes import OPCODES, Effect, effect_of
from treadle.ir.printer import format_function
from treadle.ir.types import DType, Shape, Type, tile
from treadle.ir.verifier import verify

__all__ = [
    "OPCODES", "Block", "Builder", "DType", "Decision", "Effect", "Function", "Op", "Shape", "Span", "Type", "Value",
    "effect_of", "format_function", "tile", "verify",
]  # fmt: skip
