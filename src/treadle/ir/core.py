"""The IR's data structures, shared by the tile level and the thread level.

A function is one block of ops in SSA form. Control flow is structured: `for`, `while` and `if` own blocks,
and every block ends in a `yield`. What an opcode means is a row of `opcodes.OPCODES`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from treadle.ir.attributes import Attributes
from treadle.ir.layouts import Layout, SharedLayout
from treadle.ir.source import Decision, Span
from treadle.ir.types import DType, Level, Shape, Type


class Value:
    """The result of an op, or (with `op` None) an argument of a block."""

    __slots__ = ("layout", "name", "op", "type")

    def __init__(self, type: Type, op: Op | None = None, name: str = "") -> None:
        self.type, self.op, self.name = type, op, name
        # None for a scalar, before layouts are assigned, and for a tile that its users compute from its coordinates.
        self.layout: Layout | SharedLayout | None = None

    @property
    def held(self) -> Layout | None:
        """Its layout, if it is held in registers."""
        return self.layout if isinstance(self.layout, Layout) else None

    @property
    def register_layout(self) -> Layout:
        assert isinstance(self.layout, Layout), f"{self} is not held in registers"
        return self.layout

    @property
    def memory_layout(self) -> SharedLayout:
        assert isinstance(self.layout, SharedLayout), f"{self} is not in memory"
        return self.layout

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def constant(self) -> Any:
        """The number in every element, if this is a `const`; otherwise None."""
        op = self.op
        return op.attrs["value"] if op is not None and op.opcode == "const" else None

    def made_by(self, *opcodes: str) -> Op | None:
        return self.op if self.op is not None and self.op.opcode in opcodes else None

    def like(self, op: Op | None = None) -> Value:
        """A new value with this one's type, name and layout."""
        twin = Value(self.type, op, self.name)
        twin.layout = self.layout
        return twin

    def __repr__(self) -> str:
        return f"<{self.name or (self.op.opcode if self.op else 'argument')}: {self.type}>"


class Op:
    __slots__ = ("attrs", "blocks", "opcode", "operands", "results", "span")

    def __init__(
        self,
        opcode: str,
        operands: Iterable[Value] = (),
        types: Iterable[Type] = (),
        attrs: Attributes | None = None,
        blocks: Sequence[Block] = (),
        span: Span | None = None,
    ) -> None:
        self.opcode = opcode
        self.operands = list(operands)
        self.results = [Value(type, self) for type in types]
        self.attrs: Attributes = {} if attrs is None else attrs
        self.blocks = blocks
        self.span = span

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def walk(self) -> Iterator[Op]:
        """This op, then every op nested in it, in source order."""
        yield self
        for block in self.blocks:
            yield from block.walk()

    def inputs(self) -> list[Value]:
        """The operands, and the values that nested blocks capture from outside."""
        if not self.blocks:
            return self.operands
        inner: set[Value] = set()
        used: dict[Value, None] = {}
        for op in self.walk():
            used.update(dict.fromkeys(op.operands))
            inner.update(op.results, *(block.args for block in op.blocks))
        return [value for value in used if value not in inner]

    def clone(self, mapping: dict[Value, Value]) -> Op:
        """A deep copy that reads its inputs through `mapping`, to which its own results are added."""
        twin = Op(self.opcode, [mapping.get(v, v) for v in self.operands], (), self.attrs.copy(), (), self.span)
        if self.blocks:
            twin.blocks = [block.clone(mapping) for block in self.blocks]
        twin.results = [value.like(twin) for value in self.results]
        mapping.update(zip(self.results, twin.results, strict=True))
        return twin

    def __repr__(self) -> str:
        return f"<{self.opcode} at {self.span}>"


class Block:
    __slots__ = ("args", "ops")

    def __init__(self, args: Iterable[Value] = (), ops: Iterable[Op] = ()) -> None:
        self.args, self.ops = list(args), list(ops)

    @property
    def yielded(self) -> list[Value]:
        return self.ops[-1].operands

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def clone(self, mapping: dict[Value, Value]) -> Block:
        args = [value.like() for value in self.args]
        mapping.update(zip(self.args, args, strict=True))
        return Block(args, [op.clone(mapping) for op in self.ops])

    def substitute(self, mapping: dict[Value, Value]) -> None:
        """Replace every use of a key of `mapping`, here and in nested blocks."""
        if mapping:
            for op in self.walk():
                op.operands = [mapping.get(value, value) for value in op.operands]


class Function:
    """A kernel. The arguments of `body` are its run-time parameters: named scalars and pointers."""

    __slots__ = ("body", "decisions", "level", "name", "ranges", "span")

    def __init__(self, name: str, body: Block, span: Span | None = None) -> None:
        self.name, self.body, self.span = name, body, span
        self.level = Level.TILE
        self.decisions: list[Decision] = []
        self.ranges: dict[int, tuple[int, int]] = {}  # what a variant may assume of parameters, by their positions

    @property
    def params(self) -> list[Value]:
        return self.body.args

    def walk(self) -> Iterator[Op]:
        return self.body.walk()

    def clone(self, mapping: dict[Value, Value] | None = None) -> Function:
        """A deep copy. `mapping` gets the copy of each value."""
        twin = Function(self.name, self.body.clone({} if mapping is None else mapping), self.span)
        twin.level, twin.decisions, twin.ranges = self.level, list(self.decisions), self.ranges
        return twin

    def decide(self, op: Op, topic: str, choice: str, reason: str = "", advice: str = "") -> None:
        """Record a pass's choice for `op`. It is kept by source position, so it outlives rewrites of the op."""
        self.decisions.append(Decision(op.span, topic, choice, reason, advice))
