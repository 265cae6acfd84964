"""Rounds every extent up to a power of two, which is what layouts are made of.

Each element keeps its coordinates, and the padding beyond them may hold anything. Safe because the ops by which it
could be seen are told where it starts:

    accesses, histograms, assertions      a mask leaves it out
    dots                                  it is zero along k, in both operands
    reductions, scans, functions          it is the identity, or a flag keeps the function from it
    reshapes                              the elements are moved, unless they lie where they should

A head of 96 so becomes what its author would have written with a mask, and `skip_padding` drops the same work.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from treadle.analysis.padding import Padding, in_steps
from treadle.analysis.queries import ACCESSES, index_tiles
from treadle.errors import CompilationError
from treadle.ir import Block, Builder, DType, Function, Op, Shape, Value, tile
from treadle.ir.opcodes import LOOPS
from treadle.ir.types import i1, i32, is_power_of_two, padded
from treadle.passes.dead_code import has_effect
from treadle.passes.reindexing import Reindexer, along, arange
from treadle.passes.rewriting import rewrite_in_order, stand_for


def pad_extents(function: Function) -> None:
    values = [value for op in function.walk() for value in (*op.results, *(a for b in op.blocks for a in b.args))]
    shapes = {value: value.shape for value in values if value.shape != padded(value.shape)}
    if not shapes:
        return
    for value, shape in shapes.items():
        value.type = tile(value.dtype, padded(shape))
    padder = _Padder(function.body, shapes)
    for step in (padder.move_elements, padder.hide_padding, padder.zero_factors):
        padder.known = Padding(function.body)  # each step reads what the last has built
        rewrite_in_order(function.body, step)


class _Padder:
    known: Padding

    def __init__(self, body: Block, shapes: dict[Value, Shape]) -> None:
        self.shapes = shapes  # the author's, of the tiles that are padded
        self.indices = index_tiles(body)

    def _padded_axes(self, value: Value) -> list[int]:
        return [axis for axis, extent in enumerate(self.shapes.get(value, ())) if extent < value.shape[axis]]

    def _inside(self, builder: Builder, like: Value, axes: Iterable[int]) -> Value:
        """A mask that is false in the padding of `like` along these axes."""
        mask = builder.const(1, i1, like.shape)
        for axis in axes:
            extent, length = like.shape[axis], self.shapes[like][axis]
            is_inside = builder.emit("lt", arange(builder, extent), builder.const(length, i32, (extent,)))
            mask = builder.emit("and", mask, along(builder, is_inside, axis, like.shape))
        return mask

    def _filled(self, builder: Builder, value: Value, axes: Iterable[int], number: float) -> Value:
        filler = builder.const(number, value.dtype, value.shape)
        return builder.emit("select", self._inside(builder, value, axes), value, filler)

    def move_elements(self, builder: Builder, op: Op) -> None:
        """Three rows of five, say, have gaps that a vector of 15 has not."""
        if op.opcode != "reshape" or op.result not in self.shapes:
            return
        source, old, new = op.operands[0], self.shapes[op.operands[0]], self.shapes[op.result]
        if _gaps(old) == _gaps(new):
            return
        reindexer = Reindexer(builder, op.result.shape)
        index = reindexer.flattened(reindexer.own, new)
        quotients = (reindexer.apply("div", index, math.prod(old[axis + 1 :])) for axis in range(len(old)))
        point = tuple(reindexer.apply("rem", at, extent) for at, extent in zip(quotients, old, strict=True))
        if source in self.indices:
            stand_for(op, reindexer.elements(source, point))
        else:
            positions = builder.reshape(reindexer.flattened(point, source.shape), (op.result.type.size,))
            stand_for(op, builder.emit("gather", builder.reshape(source, (source.type.size,)), positions, axis=0))

    def hide_padding(self, builder: Builder, op: Op) -> None:
        if not any(value in self.shapes for value in op.operands):
            return
        if op.opcode in (*ACCESSES, "histogram"):
            mask = op.operands[1]  # a second test of one bound would keep TMA from the access
            axes = [
                at for at in self._padded_axes(mask) if not self.known.is_false_from(mask, at, self.shapes[mask][at])
            ]
            op.operands[1] = builder.emit("and", mask, self._inside(builder, mask, axes))
        elif op.opcode == "assert":
            (holds,) = op.operands
            op.operands = [self._filled(builder, holds, self._padded_axes(holds), 1)]
        elif op.opcode in ("reduce", "scan"):
            self._hide_from_combiner(builder, op)
        elif op.opcode == "map" and not _is_harmless(op.blocks[0]):
            self._hide_from_function(builder, op)
        elif op.opcode == "print":
            raise self._refusal(op, "a GPU prints a tile")
        elif op.opcode == "inline_asm" and (has_effect(op) or any(map(_may_be_address, op.operands))):
            raise self._refusal(op, "assembly that is impure, or that may take an address, runs on a tile")

    def _refusal(self, op: Op, what: str) -> CompilationError:
        shape = next(self.shapes[value] for value in op.operands if value in self.shapes)
        return CompilationError(f"{what} only if each extent is a power of 2, but the shape is {list(shape)}", op.span)

    def _hide_from_combiner(self, builder: Builder, op: Op) -> None:
        first, (block,), axis = op.operands[0], op.blocks, op.attrs["axis"]
        axes = self._padded_axes(first)
        if _is_harmless(block):
            if axis not in axes or (
                op.opcode == "scan" and not op.attrs.get("reverse")
            ):  # padding reaches only padding
                return
            axes = [axis]
        if (identity := _identity(block)) is not None:
            op.operands = [self._filled(builder, first, axes, identity)]
            return
        op.operands.append(self._inside(builder, first, axes))
        op.results.append(Value(tile(i1, op.results[0].shape), op))
        op.blocks = [_with_flags(block, op)]

    def _hide_from_function(self, builder: Builder, op: Op) -> None:
        if op.attrs["pack"] > 1:
            raise self._refusal(op, "a function with a loop or an effect takes a `pack` of a tile")
        first, (block,) = op.operands[0], op.blocks
        op.operands.append(self._inside(builder, first, self._padded_axes(first)))
        guarded = Builder(Block([*block.args, Value(i1.scalar)]), op.span)
        zeros = [guarded.const(0, value.dtype) for value in block.yielded]
        guarded.op("yield", _run_if(guarded, guarded.block.args[-1], block, zeros))
        op.blocks = [guarded.block]

    def zero_factors(self, builder: Builder, op: Op) -> None:
        if op.opcode != "dot":
            return
        last = len(op.result.shape) - 1
        for position, axis in enumerate((last, last - 1)):
            factor = op.operands[position]
            if axis in self._padded_axes(factor) and not self.known.is_zero_from(
                factor, axis, self.shapes[factor][axis]
            ):
                op.operands[position] = self._filled(builder, factor, [axis], 0)
        if last in self._padded_axes(op.result):
            op.attrs["live_n"] = in_steps(self.shapes[op.result][last])


def _gaps(shape: Shape) -> list[int]:
    """After how many elements each run of padding starts, innermost last. Shapes that agree in this lie alike."""
    return [math.prod(shape[axis:]) for axis, extent in enumerate(shape) if not is_power_of_two(extent)]


def _may_be_address(value: Value) -> bool:
    return value.dtype.bits == 64 and not value.dtype.is_float


def _is_harmless(function: Block) -> bool:
    """Whether a function of scalars may run on any numbers."""
    return not any(has_effect(op) or op.opcode in (*LOOPS, "load", "inline_asm") for op in function.walk())


def _identity(combiner: Block) -> float | None:
    """The number that changes no bit of any other, if the combiner is one op that has such."""
    op = combiner.ops[0]
    if len(combiner.ops) != 2 or set(op.operands) != set(combiner.args) or combiner.yielded != op.results:
        return None
    return _identities(op.result.dtype).get(op.opcode)


def _identities(dtype: DType) -> dict[str, float]:
    if dtype.is_float:
        return {"add": -0.0, "mul": 1, "max": math.nan, "min": math.nan, "max_nan": -math.inf, "min_nan": math.inf}
    least, greatest = dtype.limits
    return {"add": 0, "mul": 1, "and": -1, "or": 0, "xor": 0, "max": least, "min": greatest}


def _with_flags(combiner: Block, op: Op) -> Block:
    """A combiner whose two sides each end in a flag. A side whose flag is false is padding, and gives way."""
    count = len(combiner.args) // 2
    left, right = combiner.args[:count], combiner.args[count:]
    has_left, has_right = Value(i1.scalar), Value(i1.scalar)
    builder = Builder(Block([*left, has_left, *right, has_right]), op.span)
    either = [builder.emit("select", has_left, a, b) for a, b in zip(left, right, strict=True)]
    results = _run_if(builder, builder.emit("and", has_left, has_right), combiner, either)
    builder.op("yield", [*results, builder.emit("or", has_left, has_right)])
    return builder.block


def _run_if(builder: Builder, condition: Value, function: Block, otherwise: Sequence[Value]) -> list[Value]:
    """The function's results where `condition` holds. Its arguments must be those of the builder's block."""
    if _is_harmless(function):
        builder.block.ops += function.ops[:-1]
        return [builder.emit("select", condition, a, b) for a, b in zip(function.yielded, otherwise, strict=True)]
    arms = [Block(ops=function.ops), Block(ops=[Op("yield", otherwise, span=builder.span)])]
    return builder.op("if", [condition], [value.type for value in otherwise], arms).results
