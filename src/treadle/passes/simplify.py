"""Folds constants, shares equal ops, hoists invariants out of innermost loops, and removes dead code."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.queries import is_innermost_loop
from treadle.ir import OPCODES, Attributes, Block, Effect, Function, Op, Type, Value, effect_of
from treadle.ir.folding import FoldingBuilder
from treadle.passes.dead_code import remove_dead_code


def uniform_part(builder: FoldingBuilder, value: Value) -> Value | None:
    """The scalar that every element of `value` plainly equals."""
    if not value.shape:
        return value
    if value.constant is not None:
        return builder.const(value.constant, value.dtype)
    spread = value.made_by("broadcast", "reshape")
    return uniform_part(builder, spread.operands[0]) if spread else None


def _few_trips(lower: int | None, upper: int | None, step: int | None) -> int | None:
    """0 or 1, for a loop that is none."""
    if lower is None or upper is None or not step:
        return None
    trips = len(range(lower, upper, step)[:2])
    return trips if trips < 2 else None


class _TileBuilder(FoldingBuilder):
    def fold(self, opcode: str, operands: Sequence[Value], type: Type, attrs: Attributes) -> Value | None:
        folded = super().fold(opcode, operands, type, attrs)
        if folded is not None or not type.shape or not OPCODES[opcode].elementwise or opcode in ("hint", "inline_asm"):
            return folded
        scalars = [part for value in operands if (part := uniform_part(self, value)) is not None]
        if len(scalars) < len(operands):
            return None
        return self.broadcast(self.emit(opcode, *scalars, type=type.dtype.scalar, **attrs), type.shape)


class _Simplifier:
    def __init__(self, body: Block) -> None:
        self.builder = _TileBuilder(Block(body.args))
        self.new: dict[Value, Value] = {}

    def copy(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.builder.span = op.span
            self.new.update(zip(op.results, self._rebuilt(op), strict=True))

    def _rebuilt(self, op: Op) -> Sequence[Value]:
        builder = self.builder
        operands = [self.new.get(value, value) for value in op.operands]
        if op.opcode == "const":
            return [builder.const(op.attrs["value"], op.result.dtype, op.result.shape)]
        if op.opcode == "if" and operands[0].constant is not None:
            arm = op.blocks[0 if operands[0].constant else 1]
            self.copy(arm.ops[:-1])
            return [self.new.get(value, value) for value in arm.yielded]
        if op.opcode == "for" and (trips := _few_trips(*(value.constant for value in operands[:3]))) is not None:
            if not trips:
                return operands[3:]
            self.new.update(zip(op.blocks[0].args, [operands[0], *operands[3:]], strict=True))
            self.copy(op.blocks[0].ops[:-1])
            return [self.new.get(value, value) for value in op.blocks[0].yielded]
        if len(op.results) == 1 and not op.blocks and effect_of(op) is Effect.NONE:
            result = builder.emit(op.opcode, *operands, type=op.result.type, **op.attrs)
            result.name = result.name or op.result.name
            return [result]
        unchanged = self._unchanged(op, operands)
        blocks = []
        for block in op.blocks:
            # Out of an outer loop, an invariant would hold registers all through the inner one.
            with builder.inside(Block(block.args), hoist=is_innermost_loop(op)) as rebuilt:
                self.copy(block.ops)
            blocks.append(rebuilt)
        twin = builder.op(op.opcode, operands, [value.type for value in op.results], blocks, **op.attrs)
        for old, new in zip(op.results, twin.results, strict=True):
            new.name = old.name
        return [unchanged.get(index, value) for index, value in enumerate(twin.results)]

    def _unchanged(self, op: Op, operands: list[Value]) -> dict[int, Value]:
        """The carried values that a `for` passes on as they are, by position. They become its initial values."""
        if op.opcode != "for":
            return {}
        (body,) = op.blocks
        same = {index: operands[3 + index] for index, value in enumerate(body.yielded) if value is body.args[1 + index]}
        self.new.update({body.args[1 + index]: value for index, value in same.items()})
        return same


def simplify(function: Function) -> None:
    """For IR that has no layouts yet.

    Safe because only integers are folded, as they wrap, and only pure ops move. None traps, not even a division.
    """
    simplifier = _Simplifier(function.body)
    simplifier.copy(function.body.ops)
    function.body = simplifier.builder.block
    remove_dead_code(function)
