"""The operations that take a function of scalars: `reduce`, `associative_scan` and `map_elementwise`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from treadle import ir
from treadle.errors import CompilationError
from treadle.ir import Attributes
from treadle.ir.types import padded
from treadle.language import checks
from treadle.language.conversion import as_tensor, reshaped, together
from treadle.language.dtypes import dtype
from treadle.language.shapes import expand_dims
from treadle.language.trace import current, method, operation
from treadle.language.values import tensor


def _scalar_block(function: Any, types: Sequence[dtype]) -> tuple[ir.Block, list[dtype], bool]:
    """`function` as a block over scalars of `types`; the types that it yields; and whether it returns a tuple."""
    trace = current()
    block = ir.Block(ir.Value(type.ir.scalar) for type in types)
    with trace.inside(block):
        returned = trace.call(function, list(map(tensor, block.args, types)), {})
        results = [as_tensor(value) for value in checks.sequence(returned)]
        if tiles := [x for x in results if x.shape]:
            raise checks.expected("what the function returns", "a scalar", tiles[0])
        trace.op("yield", [x.handle for x in results])
    return block, [x.dtype for x in results], isinstance(returned, tuple)


def _operands(input: Any) -> list[tensor]:
    tiles = [as_tensor(value) for value in checks.sequence(input)]
    if len({x.shape for x in tiles}) != 1:
        raise CompilationError(f"expected tiles of one shape, but got {tiles}")
    return tiles


def _signless(type: dtype) -> object:
    """As in Triton, a combining function may change an integer's signedness."""
    return type.primitive_bitwidth if type.is_int() else type


def _combine(opcode: str, tiles: list[tensor], function: Any, **attrs: Unpack[Attributes]) -> list[tensor]:
    trace, types = current(), [x.dtype for x in tiles]
    # The compiler chooses the order of combining, and a partial result may wrap where the whole does not.
    options = trace.options
    trace.options = replace(options, sanitize_overflow=False)
    block, returned, _ = _scalar_block(function, types * 2)
    trace.options = options
    if list(map(_signless, returned)) != list(map(_signless, types)):
        wanted, found = ", ".join(map(str, types)), ", ".join(map(str, returned))
        raise CompilationError(f"the combining function must return ({wanted}), but returns ({found})")
    end = block.ops.pop()
    with trace.inside(block):
        results = [trace.cast(value, type.ir) for value, type in zip(end.operands, types, strict=True)]
        trace.op("yield", results)
    op = trace.op(opcode, [x.handle for x in tiles], None, [block], **attrs)
    return list(map(tensor, op.results, types))


@method
def reduce(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    """Fold `axis`, or with None every axis, of a tile or a tuple of tiles with an associative function."""
    tiles = _operands(input)
    rank = len(tiles[0].shape)
    if axis is None and tiles[0].shape != padded(tiles[0].shape):  # to flatten such a tile would move its elements
        axes, results = tuple(range(rank)), tiles
        for each in reversed(axes):
            results = _combine("reduce", results, combine_fn, axis=each)
    elif axis is None:
        axes = tuple(range(rank))
        results = _combine("reduce", [reshaped(x, (x.numel,)) for x in tiles], combine_fn, axis=0)
    else:
        axes = (checks.axis(axis, rank),)
        results = _combine("reduce", tiles, combine_fn, axis=axes[0])
    if checks.flag(keep_dims, "`keep_dims`"):
        results = [expand_dims(x, axes) for x in results]
    return tuple(results) if isinstance(input, tuple) else results[0]


@method
def associative_scan(input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
    """Every prefix of `axis` (with `reverse`, every suffix), folded with an associative function."""
    tiles = _operands(input)
    axis = checks.axis(axis, len(tiles[0].shape))
    results = _combine("scan", tiles, combine_fn, axis=axis, reverse=checks.flag(reverse, "`reverse`"))
    return tuple(results) if isinstance(input, tuple) else results[0]


@operation
def map_elementwise(scalar_fn: Any, *args: Any, pack: int = 1) -> Any:
    """Apply a function of scalars, which may branch, to each element; or to `pack` elements at a time."""
    tiles = together(args)
    if not tiles or checks.integer(pack, "`pack`") < 1 or tiles[0].numel % pack:
        raise CompilationError(f"tl.map_elementwise needs at least one tile, whose size `pack` ({pack}) divides")
    block, returned, several = _scalar_block(scalar_fn, [x.dtype for x in tiles for _ in range(pack)])
    types = returned[::pack]
    if not types or returned != [type for type in types for _ in range(pack)]:
        raise CompilationError(f"the function must return {pack} scalars of one type for each result")
    results = [ir.tile(type.ir, tiles[0].shape) for type in types]
    op = current().op("map", [x.handle for x in tiles], results, [block], pack=pack)
    return tuple(map(tensor, op.results, types)) if several else tensor(op.result, types[0])
