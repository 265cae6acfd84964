"""The intermediate representation: typed SSA with structured control flow and a source span on every op."""

from treadle.ir.attributes import Attributes, OpId
from treadle.ir.builder import Builder
from treadle.ir.core import Block, Function, Op, Value
from treadle.ir.opcodes import OPCODES, Effect, effect_of
from treadle.ir.printer import format_function
from treadle.ir.source import Decision, Span
from treadle.ir.types import DType, Level, Shape, Space, Type, tile
from treadle.ir.verifier import verify

__all__ = [
    "OPCODES",
    "Attributes",
    "Block",
    "Builder",
    "DType",
    "Decision",
    "Effect",
    "Function",
    "Level",
    "Op",
    "OpId",
    "Shape",
    "Space",
    "Span",
    "Type",
    "Value",
    "effect_of",
    "format_function",
    "tile",
    "verify",
]
