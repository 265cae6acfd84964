"""The IR as text, at any level. Nothing is left out, so `parser.py` gives the same function back.

    layout0 = Layout(registers=(1, 2), lanes=(4, 8, 16, 32, 64), warps=(128, 256))
    kernel 'scale'(%x.0: *f32) {level='laid out'}
      %1: i32[512] = arange {start=0}
      ...
      %v.6: f32[512] layout0 = load %3, %4, %5 {access=access0, layout=layout0}

Each record is written once, in Python's notation, and has a name from then on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum

from treadle.ir.core import Block, Function, Op, Value


def format_function(function: Function, spans: bool = False) -> str:
    """Equal texts mean equal functions, up to source positions unless `spans` is set."""
    printer = _Printer(spans)
    settings: dict[str, object] = {"level": function.level.value}
    if function.ranges:
        settings["ranges"] = tuple(function.ranges.items())
    if spans and function.span:
        settings["span"] = function.span
    head = f"kernel {function.name!r}({printer.definitions(function.params)}){printer.attributes(settings)}"
    body = list(printer.lines(function.body, "  "))
    return "\n".join([*printer.records, head, *body]) + "\n"


class _Printer:
    def __init__(self, spans: bool) -> None:
        self.spans = spans
        self.records: list[str] = []
        self._numbers: dict[Value, int] = {}
        self._names: dict[tuple[type, object], str] = {}
        self._counts: Counter[type] = Counter()

    def lines(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            yield indent + self._op(op)
            for inner in op.blocks:
                yield f"{indent}  block({self.definitions(inner.args)})"
                yield from self.lines(inner, indent + "    ")

    def _op(self, op: Op) -> str:
        text = f"{self.definitions(op.results)} = {op.opcode}" if op.results else op.opcode
        if op.operands:
            text += " " + ", ".join(map(self._use, op.operands))
        return text + self.attributes({**op.attrs, "span": op.span} if self.spans and op.span else op.attrs)

    def _use(self, value: Value) -> str:
        number = self._numbers.setdefault(value, len(self._numbers))
        return f"%{value.name}.{number}" if value.name else f"%{number}"

    def definitions(self, values: list[Value]) -> str:
        return ", ".join(map(self._definition, values))

    def _definition(self, value: Value) -> str:
        text = f"{self._use(value)}: {value.type}"
        return f"{text} {self._literal(value.layout)}" if value.layout else text

    def attributes(self, attributes: Mapping[str, object]) -> str:
        return f" {{{self._keywords(attributes)}}}" if attributes else ""

    def _keywords(self, values: Mapping[str, object]) -> str:
        return ", ".join(f"{name}={self._literal(value)}" for name, value in values.items())

    def _literal(self, value: object) -> str:
        if type(value) is tuple:
            items = [self._literal(item) for item in value]
            return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, tuple) or is_dataclass(value):
            return self._name_of(value)
        return repr(value)

    def _name_of(self, record: object) -> str:
        kind = type(record)
        if (kind, record) not in self._names:
            names = [field.name for field in fields(kind)] if is_dataclass(kind) else vars(kind)["_fields"]
            contents = self._keywords({name: getattr(record, name) for name in names})
            name = self._names[kind, record] = f"{kind.__name__.lower()}{self._counts[kind]}"
            self._counts[kind] += 1
            self.records.append(f"{name} = {kind.__name__}({contents})")
        return self._names[kind, record]
