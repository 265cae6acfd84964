"""The table of opcodes: each one's typing rule and effect, with its meaning beside it.

The IR has no implicit conversion or broadcasting: the front end makes both explicit. Every extent of a tile
is a power of two. Integer arithmetic wraps. Floats round to nearest even unless a row says otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

from treadle.ir.core import Op
from treadle.ir.types import Type, i1, i32, tile

Attrs = dict[str, Any]
Rule = Callable[[Sequence[Type], Attrs], Sequence[Type]]


class Effect(Flag):
    NONE = 0
    READ = auto()  # of global memory
    WRITE = auto()
    FENCE = auto()  # no access may be moved across it
    LOCAL = auto()  # on the program's own state (shared memory, rings, output): kept, and kept in order


class Opcode(NamedTuple):
    rule: Rule | None  # result types from operand types; None where whoever builds the op states them
    effect: Effect = Effect.NONE
    elementwise: bool = False


def _alike(types: Sequence[Type]) -> Type:
    if any(other is not types[0] for other in types):
        raise TypeError(f"operands differ: {types}")
    return types[0]


def _shaped(types: Sequence[Type]) -> tuple[int, ...]:
    if any(other.shape != types[0].shape for other in types):
        raise TypeError(f"shapes differ: {types}")
    return types[0].shape


def _same(types: Sequence[Type], _: Attrs) -> Sequence[Type]:
    return [_alike(types)]


def _compare(types: Sequence[Type], _: Attrs) -> Sequence[Type]:
    return [tile(i1, _alike(types).shape)]


def _select(types: Sequence[Type], _: Attrs) -> Sequence[Type]:
    _alike([types[0], tile(i1, _shaped(types))])
    return [_alike(types[1:])]


def _addptr(types: Sequence[Type], _: Attrs) -> Sequence[Type]:
    if types[0].dtype.pointee is None or not types[1].dtype.is_integer:
        raise TypeError(f"expected a pointer and an integer: {types}")
    return [tile(types[0].dtype, _shaped(types))]


def _access(types: Sequence[Type], _: Attrs) -> Sequence[Type]:
    pointer, mask, *values = types
    if pointer.dtype.pointee is None or mask.dtype is not i1:
        raise TypeError(f"expected a pointer and a mask: {types}")
    return [_alike([tile(pointer.dtype.pointee, _shaped(types)), *values])]


def _store(types: Sequence[Type], attrs: Attrs) -> Sequence[Type]:
    _access(types, attrs)
    return []


def _permute(types: Sequence[Type], attrs: Attrs) -> Sequence[Type]:
    (source,) = types
    return [tile(source.dtype, tuple(source.shape[axis] for axis in attrs["order"]), source.shared)]


def _dot(types: Sequence[Type], _: Attrs) -> Sequence[Type]:
    a, b, acc = (type.shape for type in types)
    if a[-1] != b[-2] or a[:-2] != b[:-2] or acc != (*a[:-1], b[-1]):
        raise TypeError(f"not a matrix product: {types}")
    return [types[2]]


def _reduce(types: Sequence[Type], attrs: Attrs) -> Sequence[Type]:
    shape, axis = _shaped(types), attrs["axis"]
    return [tile(type.dtype, shape[:axis] + shape[axis + 1 :]) for type in types]


def _nothing(types: Sequence[Type], _: Attrs) -> Sequence[Type]:
    return []


def _rows(names: str, rule: Rule | None, effect: Effect = Effect.NONE, each: bool = False) -> dict[str, Opcode]:
    return dict.fromkeys(names.split(), Opcode(rule, effect, each))


OPCODES: dict[str, Opcode] = {
    # {value}: an int (0 or 1 for i1) or a float, already exact in the type, in every element.
    **_rows("const", None),
    # {start}: i32[n] counting from `start`.
    **_rows("arange", None),
    # {axis}
    **_rows("program_id num_programs", lambda *_: [i32.scalar]),
    # Integer `div` truncates, and `rem` has the dividend's sign (floats too). `shr` follows the type's sign.
    # f32 `div` is approximate and `div_rn` exact. `min` and `max` ignore a NaN; the `_nan` forms return it.
    # A `div` with {approx} may give 0 for a divisor above 2**126.
    # `mulhi` is the high half of the unsigned product. No arithmetic is done in fp8.
    **_rows("add sub mul div div_rn rem mulhi and or xor shl shr min max min_nan max_nan fma abs", _same, each=True),
    # On f32 and f64. All but `sqrt_rn`, `floor` and `ceil` may be approximate.
    **_rows("exp exp2 log log2 sin cos erf sqrt sqrt_rn rsqrt floor ceil", _same, each=True),
    # False for a NaN, except `ne`.
    **_rows("lt le gt ge eq ne", _compare, each=True),
    **_rows("select", _select, each=True),
    # `cast` converts a number ({rounding}: "rtz" narrows a float toward zero). Floats truncate to integers and
    # saturate in fp8. It never gives i1: that is `ne`. `bitcast` keeps the bits, of a pointer too.
    **_rows("cast bitcast", None, each=True),
    # (pointer, offset): the offset counts elements, and is widened by its own sign.
    **_rows("addptr", _addptr, each=True),
    # {multiple_of, contiguous, constancy}, each optional, a number per axis (one for a scalar): the author's
    # promise about the operand, which it returns. A pointer's multiple is in bytes.
    **_rows("hint", _same, each=True),
    # {symbol}: a function of the vendor's device library, by its libdevice name, such as "__nv_tanhf". Another
    # op has a {symbol} if it stands for such a function, and may be as inexact as that.
    **_rows("extern", None, each=True),
    # {text, constraints, pack, pure}. Operands and results share one shape. Impure assembly is a fence.
    # With a {symbol}, the text calls that function of the option `extern_libs`.
    **_rows("inline_asm", None, each=True),
    # {pack}: the block takes `pack` scalars of each operand in turn, and yields `pack` of each result.
    **_rows("map", None, each=True),
    # `broadcast` stretches a scalar, or the axes of extent 1 of a tile of the same rank. `reshape` keeps the
    # row-major order, and may go to or from a scalar.
    **_rows("broadcast reshape", None),
    # {order}: result axis i is operand axis order[i].
    **_rows("permute", _permute),
    # `join` stacks two tiles on a new last axis, and `split` undoes that.
    **_rows("join", lambda types, _: [tile(_alike(types).dtype, (*types[0].shape, 2))]),
    **_rows("split", lambda types, _: [tile(types[0].dtype, types[0].shape[:-1])] * 2),
    # (source, indices) {axis}
    **_rows("gather", lambda types, _: [tile(types[0].dtype, types[1].shape)]),
    # (values, mask) -> i32[bins]. Values outside the bins are dropped.
    **_rows("histogram", None),
    # (*tiles) {axis}, and {reverse} for a scan. The block combines (*left, *right) scalars.
    **_rows("reduce", _reduce),
    **_rows("scan", lambda types, _: list(types)),
    # (a, b, acc) {precision}: "tf32" or "ieee", which only matters for f32. 2-D, or 3-D with a leading batch.
    **_rows("dot", _dot),
    # (pointer, mask, other) {cache, eviction, volatile}, each optional, in Triton's spelling.
    **_rows("load", _access, Effect.READ),
    # (pointer, mask, value) {cache, eviction}
    **_rows("store", _store, Effect.WRITE),
    # (pointer, mask, value) {kind, sem, scope}, or (pointer, mask, expected, value) for the kind "cas". The other
    # kinds are add, and, or, xor, xchg, and min and max of integers. Gives the old value, or 0 where masked.
    **_rows("atomic", _access, Effect.READ | Effect.WRITE),
    **_rows("barrier", _nothing, Effect.FENCE),
    # {kind, mask, size, pipeline}: the author's wish for the order of instructions. It never changes a result.
    **_rows("directive", _nothing, Effect.LOCAL),
    # (*values) {prefix, hex}; (condition) {message}
    **_rows("print assert", _nothing, Effect.LOCAL),
    # (lower, upper, step, *initial) with the block (index, *carried), run as Python's `range`. The step may
    # be signed where the index is not. {num_stages} is optional. A loop that counts its trips keeps the size of the
    # author's constant {step}.
    **_rows("for", lambda types, _: list(types[3:])),
    # (*initial) with two blocks over the carried values: one yields the condition, the other the next values.
    **_rows("while", lambda types, _: list(types)),
    # (condition) with a block for each arm.
    **_rows("if", None),
    **_rows("yield", _nothing),
}

# What the passes after the front end add, still on whole tiles.
OPCODES |= {
    # (index, lower, upper, step): the index, which is one of those that a loop with these bounds takes.
    **_rows("in_range", lambda types, _: [types[0]], each=True),
    # {axis, step}: every step-th element of an index tile.
    **_rows("sample", None),
    # The same tile in another layout; in a buffer of shared memory; and back in registers. Writes with one
    # {buffer} number share their bytes. A {speculative} write or read may run for an iteration that its loop does not
    # have. A read with a second operand takes from it the elements whose index lacks the bit {rest}.
    **_rows("convert", _same),
    **_rows("to_shared", lambda types, _: [tile(types[0].dtype, types[0].shape, True)]),
    **_rows("from_shared", lambda types, _: [tile(types[0].dtype, types[0].shape)]),
    # An asynchronous `dot`. Only another `dot_start` may take its result, as the accumulator, until the `dot_wait`
    # with the same {tag} has returned that. Dots finish in order, and the wait leaves the last {pending} running.
    **_rows("dot_start", _dot, Effect.LOCAL),
    **_rows("dot_wait", lambda types, _: list(types), Effect.LOCAL),
    # A {ring} is a queue of slots in shared memory. `ring_push` takes a load's operands, and starts to fill the
    # next free one in the layout {slot}; `ring_wait` gives the next full one; `ring_release` frees the oldest.
    # With a {box}, the operands go on with its inputs, and the copy engine is used where the box is exact.
    # A wait with {publish} fences what threads copied; given the {box} and its inputs, only for tiles at an edge.
    **_rows("ring_push", _nothing, Effect.READ | Effect.LOCAL),
    **_rows("ring_wait", None, Effect.LOCAL),
    **_rows("ring_release", _nothing, Effect.LOCAL),
    # (pointer, mask, value, *inputs) {box}: a store by the copy engine.
    **_rows("copy_out", _nothing, Effect.WRITE),
    # A load's operands: a hint to bring that memory into the cache.
    **_rows("prefetch", _nothing, Effect.LOCAL),
    # {roles}: each block runs on its own warps, all at once.
    **_rows("roles", _nothing),
    # Groups of warps run what is between these two in rotation.
    **_rows("turn_take turn_give", _nothing, Effect.LOCAL),
    # The position of a resident block, and their number, in a persistent grid.
    **_rows("block_id num_blocks", lambda *_: [i32.scalar]),
    # A barrier among the warps of a role. Asynchronous readers then see what was written to the spaces {fences}.
    **_rows("sync", _nothing, Effect.LOCAL),
}

# The thread level, where every value is a scalar. It also has the arithmetic and the control flow from above.
# A global address is a u64, a shared one an i32. Accesses move `words`:
# one value of 8 or 16 bits, or up to four u32. They are predicated on their first operand.
OPCODES |= {
    **_rows("thread_id", lambda *_: [i32.scalar]),
    # The same number as a new value, of which more may be known.
    **_rows("copy", _same),
    # Joins values into an unsigned integer, the first in the low bits; and gives its {index}-th part.
    **_rows("pack unpack", None),
    # (low, high, bits): the low word of the pair, shifted right by less than 32 bits.
    **_rows("funnel", _same),
    # (predicate, address, *other) and (predicate, address, *words), with the attributes of `load` and `store`.
    # A {partial} load may take bytes beside the wanted ones. The parts of one tile's store share a {store} number.
    **_rows("load_global", lambda types, _: list(types[2:]), Effect.READ),
    **_rows("store_global", _nothing, Effect.WRITE),
    # (predicate, address, *values), with the attributes of `atomic`. {packed} is the type of a u32's two halves,
    # and {unused} says that nothing reads the result.
    **_rows("atomic_global", lambda types, _: [types[2]], Effect.READ | Effect.WRITE),
    # (address); (predicate, address, *words); (predicate, address, addend)
    **_rows("load_shared", None, Effect.READ),
    **_rows("store_shared add_shared", _nothing, Effect.LOCAL),
    **_rows("warp_sync", _nothing, Effect.LOCAL),
    # The mutable {variable}, an i32 known by its name.
    **_rows("get", lambda *_: [i32.scalar], Effect.READ),
    **_rows("set", _nothing, Effect.LOCAL),
    # An instruction of the target, described by its attributes: one that only computes, one that must stay where
    # it is, and one that must also be kept.
    **_rows("native", None),
    **_rows("native_read", None, Effect.READ),
    **_rows("native_effect", None, Effect.LOCAL),
}

CONTROL = ("for", "while", "if")
LOOPS = ("for", "while")


def effect_of(op: Op) -> Effect:
    """Everything that `op` and the ops inside it do, beyond giving results."""
    effect = OPCODES[op.opcode].effect
    attrs = op.attrs
    if attrs and (attrs.get("volatile") or attrs.get("pure") is False or attrs.get("sem") in ("acquire", "acq_rel")):
        effect |= Effect.FENCE
    for block in op.blocks:
        for inner in block.ops:
            effect |= effect_of(inner)
    return effect
