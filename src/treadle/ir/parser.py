"""Reads the text that `printer.py` writes. It builds records and numbers, and runs nothing."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from treadle.ir import layouts, matrix, records
from treadle.ir.core import Block, Function, Op, Value
from treadle.ir.source import Span
from treadle.ir.types import NUMBERS, Level, Space, dtype_named, tile

_RECORDS = [Span, layouts.Layout, layouts.SharedLayout, matrix.Fragment, matrix.MatrixInstruction, matrix.DotPlan]
_RECORDS += [records.Access, records.Condition, records.Box, records.Pieces, records.Conversion, records.Role]
_RECORDS += [records.Ring]
_KNOWN_NAMES: dict[str, Any] = {
    **{kind.__name__: kind for kind in _RECORDS},
    **{dtype.name: dtype for dtype in NUMBERS},
    **Space.__members__,
    "inf": math.inf,
    "nan": math.nan,
}

_RECORD = re.compile(r"(\w+) = (.*)")
_HEAD = re.compile(r"""kernel ('.*?'|".*?")\(([^{]*)\)(?: \{(.*)\})?""")
_BLOCK = re.compile(r"block\((.*)\)")
_OP = re.compile(r"(?:(%[^={]*) = )?(\w+)([^{]*)(?:\{(.*)\})?")
_DEFINITION = re.compile(r"(%\S+): (?:(shared|tensor) )?([*\w]+)(?:\[([\d, ]+)\])?(?: (\w+))?")


class ParseError(ValueError):
    pass


def parse_function(text: str) -> Function:
    parser = _Parser(text)
    try:
        return parser.function()
    except (KeyError, TypeError, SyntaxError, StopIteration) as error:
        raise ParseError(f"cannot read `{parser.current.strip()}`: {error!r}") from None


@cache
def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Parser:
    def __init__(self, text: str) -> None:
        self.lines: Iterator[str] = (line.rstrip() for line in text.split("\n") if line.strip())
        self.current = ""
        self.names, self.values = dict(_KNOWN_NAMES), dict[str, Value]()

    def _advance(self) -> None:
        self.current = next(self.lines, "")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if found := pattern.fullmatch(self.current.strip()):
            return found
        raise SyntaxError("it has no known form")

    def function(self) -> Function:
        self._advance()
        while found := _RECORD.fullmatch(self.current.strip()):
            self.names[found[1]] = self._evaluate(_expression(found[2]))
            self._advance()
        name, parameters, written = self._match(_HEAD).groups()
        settings = self._keywords(written)
        function = Function(ast.literal_eval(name), self._block(parameters), settings.get("span"))
        function.level, function.ranges = Level(settings.get("level", "tile")), dict(settings.get("ranges", ()))
        return function

    def _block(self, arguments: str) -> Block:
        """Called at the line that opens it. It goes on to its `yield`."""
        block = Block(self._definitions(arguments))
        self._advance()
        while not block.ops or block.ops[-1].opcode != "yield":
            block.ops.append(self._op())
        return block

    def _op(self) -> Op:
        results, opcode, uses, written = self._match(_OP).groups()
        attributes: Any = self._keywords(written)
        operands = [self.values[use.strip()] for use in uses.split(", ") if use.strip()]
        op = Op(opcode, operands, span=attributes.pop("span", None), attrs=attributes)
        op.results = self._definitions(results or "", op)
        self._advance()
        blocks = []
        while opcode != "yield" and (found := _BLOCK.fullmatch(self.current.strip())):
            blocks.append(self._block(found[1]))
        op.blocks = blocks
        return op

    def _definitions(self, text: str, op: Op | None = None) -> list[Value]:
        defined = []
        for use, space, dtype, extents, layout in _DEFINITION.findall(text):
            shape = tuple(map(int, extents.split(","))) if extents else ()
            type = tile(dtype_named(dtype), shape, Space(space or Space.REGISTERS.value))
            value = self.values[use] = Value(type, op, use[1:].rpartition(".")[0])
            value.layout = self.names[layout] if layout else None
            defined.append(value)
        return defined

    def _keywords(self, text: str | None) -> dict[str, Any]:
        call = _expression(f"dict({text or ''})")
        assert isinstance(call, ast.Call)
        return self._arguments(call)

    def _arguments(self, call: ast.Call) -> dict[str, Any]:
        return {str(keyword.arg): self._evaluate(keyword.value) for keyword in call.keywords}

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.names[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -self._evaluate(operand)
            case ast.Tuple(items):
                return tuple(map(self._evaluate, items))
            case ast.Call(ast.Name(name), []):
                return self.names[name](**self._arguments(node))
        raise SyntaxError(f"`{ast.unparse(node)}` is no number, text, tuple or record")
