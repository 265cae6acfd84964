"""Draws code that means the same to Python and NumPy, and a law that it gives what they give.

The interpreter shares the front end with the compiler, and so how jumps and lists become IR. This shares nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from treadle.fuzz.builder import Builder
from treadle.fuzz.extensions import draw_slice, spelled
from treadle.fuzz.extremes import law_store
from treadle.fuzz.kernel import Buffer, Feature

_NUMPY = SimpleNamespace(arange=np.arange, sum=np.sum, max=np.max, cumsum=np.cumsum, static_range=range)
_ITEMS = 3
_DEEPEST = 2


def python_twin(b: Builder) -> None:
    b.features.add(Feature.PYTHON)
    twin = _Twin(b)
    kept, index, extent = twin.kept, b.name("t"), twin.extent
    lines = [
        f"{kept} = []",
        f"for {index} in tl.static_range({_ITEMS}):",
        f"    {kept}.append((tl.arange(0, {extent}) * {b.pick(7, 11, 29)} + {index}) & 255)",
        *twin.loop(_DEEPEST),
    ]
    text, result = "\n".join(lines), f"{kept}[0] + ({kept}[1] << 8) + ({kept}[2] << 16)"
    variables: dict[str, Any] = {"tl": _NUMPY, **b.arguments}
    exec(text, variables)
    expected = b.argument("x", Buffer("int32", extent, 0, contents=tuple(eval(result, variables).tolist())))
    b.emit_lines(text, law_store(b, f"{result} == tl.load({expected} + tl.arange(0, {extent}))", (extent,)))


class _Twin:
    """Statements on a list of vectors, whose elements stay below 256."""

    def __init__(self, b: Builder) -> None:
        self.b, self.kept, self.extent = b, b.name("t"), b.pick(3, 8, 24, 96, 100, 256)

    def item(self) -> str:
        return f"{self.kept}[{self.b.random.randrange(-_ITEMS, _ITEMS)}]"

    def scalar(self) -> str:
        b, item = self.b, self.item()
        part = f"{item}[{spelled(draw_slice(b, self.extent))}]"
        return b.pick(f"{item}[{b.random.randrange(self.extent)}]", f"tl.sum({part})", f"tl.max({part})")

    def loop(self, depth: int) -> Iterator[str]:
        b, index, trips = self.b, self.b.name("t"), self.b.pick(2, 3, 4)
        match b.pick("range", "range", "unrolled", "while"):
            case "range":
                yield f"for {index} in range({b.number(trips)}):"
            case "unrolled":
                yield f"for {index} in tl.static_range(2):"
            case "while":
                yield from (f"{index} = 0", f"while {index} < {b.number(trips)}:", f"    {index} += 1")
        yield from self.block(depth - 1, index)

    def block(self, depth: int, index: str) -> Iterator[str]:
        for _ in range(self.b.pick(2, 3)):
            yield from (f"    {line}" for line in self.statement(depth, index))

    def statement(self, depth: int, index: str) -> Iterator[str]:
        b = self.b
        kind = b.pick("update", "update", "jump", *["loop", "branch"] * (depth > 0))
        if kind == "loop":
            yield from self.loop(depth)
            return
        if kind == "update":
            term = b.pick(self.scalar(), f"{self.item()}[::-1]", f"tl.cumsum({self.item()}, 0)")
            yield f"{self.item()} = ({self.item()} * 3 + {term} + {index}) & 255"
            return
        yield f"if ({self.scalar()} + {index}) % 3 == 0:"
        yield from self.block(depth - 1, index) if kind == "branch" else ()
        yield f"    {b.pick('break', 'continue', *['pass'] * (kind == 'branch'))}"
