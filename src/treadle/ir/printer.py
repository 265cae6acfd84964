"""The IR as text, at either level."""

from __future__ import annotations

from collections.abc import Iterator

from treadle.ir.core import Block, Function, Value


def format_function(function: Function, spans: bool = False) -> str:
    """Equal texts mean equal functions, up to source positions unless `spans` is set."""
    numbers: dict[Value, int] = {}

    def use(value: Value) -> str:
        return f"%{value.name}{'.' * bool(value.name)}{numbers.setdefault(value, len(numbers))}"

    def define(values: list[Value]) -> str:
        return ", ".join(f"{use(v)}: {v.type}{f' {v.layout}' if v.layout else ''}" for v in values)

    def lines(block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            results = f"{define(op.results)} = " if op.results else ""
            operands = [*map(use, op.operands), *(f"{key}={value!r}" for key, value in op.attrs.items())]
            where = f"  # {tuple(op.span)}" if spans and op.span else ""
            yield f"{indent}{results}{op.opcode} {', '.join(operands)}".rstrip() + where
            for inner in op.blocks:
                yield f"{indent}  block({define(inner.args)}):"
                yield from lines(inner, indent + "    ")

    return "\n".join([f"kernel {function.name}({define(function.params)}):", *lines(function.body, "  ")]) + "\n"
