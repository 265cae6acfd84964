"""The table of opcodes: each one's typing rule and effect, with its meaning beside it.

The IR has no implicit conversion or broadcasting: the front end makes both explicit. Once a kernel is prepared,
every extent of a tile is a power of two. Integer arithmetic wraps. Floats round to nearest even unless a row says
otherwise.

A row lists its ops' attributes, whose types are in `attributes.py`. One with `?` is optional, and one with `!` is
needed by an op on tiles once those have layouts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import NamedTuple

from treadle.ir.attributes import Attributes
from treadle.ir.core import Op
from treadle.ir.matrix import scale_group
from treadle.ir.types import Level, Space, Type, i1, i32, tile

Rule = Callable[[Sequence[Type], Attributes], Sequence[Type]]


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
    levels: frozenset[Level] = frozenset(Level)
    attributes: frozenset[str] = frozenset()  # all that it may have
    required: frozenset[str] = frozenset()
    once_laid_out: frozenset[str] = frozenset()


def _alike(types: Sequence[Type]) -> Type:
    if any(other is not types[0] for other in types):
        raise TypeError(f"operands differ: {types}")
    return types[0]


def _shaped(types: Sequence[Type]) -> tuple[int, ...]:
    if any(other.shape != types[0].shape for other in types):
        raise TypeError(f"shapes differ: {types}")
    return types[0].shape


def _same(types: Sequence[Type], _: Attributes) -> Sequence[Type]:
    return [_alike(types)]


def _compare(types: Sequence[Type], _: Attributes) -> Sequence[Type]:
    return [tile(i1, _alike(types).shape)]


def _select(types: Sequence[Type], _: Attributes) -> Sequence[Type]:
    _alike([types[0], tile(i1, _shaped(types))])
    return [_alike(types[1:])]


def _addptr(types: Sequence[Type], _: Attributes) -> Sequence[Type]:
    if types[0].dtype.pointee is None or not types[1].dtype.is_integer:
        raise TypeError(f"expected a pointer and an integer: {types}")
    return [tile(types[0].dtype, _shaped(types))]


def _access(types: Sequence[Type], _: Attributes) -> Sequence[Type]:
    pointer, mask, *values = types
    if pointer.dtype.pointee is None or mask.dtype is not i1:
        raise TypeError(f"expected a pointer and a mask: {types}")
    return [_alike([tile(pointer.dtype.pointee, _shaped(types)), *values])]


def _copy_in(types: Sequence[Type], attrs: Attributes) -> Sequence[Type]:
    return _in(Space.SHARED)(_access(types[:3], attrs), attrs)


def _store(types: Sequence[Type], attrs: Attributes) -> Sequence[Type]:
    _access(types, attrs)
    return []


def _permute(types: Sequence[Type], attrs: Attributes) -> Sequence[Type]:
    (source,) = types
    return [tile(source.dtype, tuple(source.shape[axis] for axis in attrs["order"]), source.space)]


def _dot(types: Sequence[Type], _: Attributes) -> Sequence[Type]:
    a, b, acc, *scales = (type.shape for type in types)
    if a[-1] != b[-2] or a[:-2] != b[:-2] or acc != (*a[:-1], b[-1]):
        raise TypeError(f"not a matrix product: {types}")
    groups = a[-1] // max(scale_group(factor.dtype, types[-1].dtype) for factor in types[:2])
    if scales not in ([], [(*a[:-1], groups), (*a[:-2], b[-1], groups)]):
        raise TypeError(f"not the scales of this product: {types}")
    return [types[2]]


def _reduce(types: Sequence[Type], attrs: Attributes) -> Sequence[Type]:
    shape, axis = _shaped(types), attrs["axis"]
    terms = [_alike(types)] if attrs.get("products") else types
    return [tile(type.dtype, shape[:axis] + shape[axis + 1 :]) for type in terms]


def _nothing(types: Sequence[Type], _: Attributes) -> Sequence[Type]:
    return []


def _index(types: Sequence[Type], _: Attributes) -> Sequence[Type]:
    return [i32.scalar]


def _first(types: Sequence[Type], _: Attributes) -> Sequence[Type]:
    return types[:1]


def _each(types: Sequence[Type], _: Attributes) -> Sequence[Type]:
    return list(types)


def _in(space: Space) -> Rule:
    return lambda types, _: [tile(types[0].dtype, types[0].shape, space)]


def _rows(
    names: str, rule: Rule | None, attributes: str = "", effect: Effect = Effect.NONE, each: bool = False
) -> dict[str, Opcode]:
    words = attributes.split()
    row = Opcode(
        rule,
        effect,
        each,
        attributes=frozenset(word.rstrip("?!") for word in words),
        required=frozenset(word for word in words if word[-1] not in "?!"),
        once_laid_out=frozenset(word[:-1] for word in words if word[-1] == "!"),
    )
    return dict.fromkeys(names.split(), row)


# {cache}, {eviction} and {volatile} are in Triton's spelling. {roots} are the parameters that it may point into, and
# are left out if it may point anywhere. Its operands are in the {layout}.
_OF_ACCESSES = "cache? eviction? volatile? access! layout! id? roots?"
# With a {symbol}, an op stands for that function of the device library, and may be as inexact as that.
_OF_ARITHMETIC = "symbol? approx?"
_OF_DOTS = "precision? imprecise? merged? live_k? live_n? dot! id? level?"
_OF_STAGING = "operand? read_ahead?"  # which of a loop's operands it moves, and whether that is for the next iteration

_AT_EVERY_LEVEL: dict[str, Opcode] = {
    # {value} is an int (0 or 1 for i1) or a float, already exact in the type, in every element.
    **_rows("const", None, "value"),
    **_rows("program_id num_programs", _index, "axis"),
    # The position of a resident block, and their number, in a persistent grid.
    **_rows("block_id num_blocks", _index),
    # Integer `div` truncates, and `rem` has the dividend's sign (floats too). `shr` follows the type's sign.
    # f32 `div` is approximate and `div_rn` exact; with {approx}, it may give 0 for a divisor above 2**126.
    # `min` and `max` ignore a NaN; the `_nan` forms return it. `mulhi` is the high half of the unsigned product.
    # No arithmetic is done in fp8.
    # The dividend of an {unsigned} division is not negative, in any program that the launch has.
    **_rows("add sub mul div_rn mulhi and or xor shl shr", _same, _OF_ARITHMETIC, each=True),
    **_rows("div rem", _same, f"{_OF_ARITHMETIC} unsigned?", each=True),
    **_rows("min max min_nan max_nan fma abs", _same, _OF_ARITHMETIC, each=True),
    # On f32 and f64. All but `sqrt_rn`, `floor` and `ceil` may be approximate.
    **_rows("exp exp2 log log2 sin cos erf sqrt sqrt_rn rsqrt floor ceil", _same, _OF_ARITHMETIC, each=True),
    # False for a NaN, except `ne`.
    **_rows("lt le gt ge eq ne", _compare, each=True),
    **_rows("select", _select, each=True),
    # `cast` converts a number; the {rounding} "rtz" narrows a float toward zero. Floats truncate to integers and
    # saturate in fp8. It never gives i1: that is `ne`. `bitcast` keeps the bits, of a pointer too.
    **_rows("cast bitcast", None, "rounding?", each=True),
    # The author's wish for the order of instructions. It never changes a result.
    **_rows("directive", _nothing, "kind mask? size? pipeline?", Effect.LOCAL),
    # (lower, upper, step, *initial) with the block (index, *carried), run as Python's `range`. The step may be signed
    # where the index is not. A loop that counts its trips keeps the size of the author's constant {step}, and
    # the {max_trips} that the author's bounds allow. One trip of it may be so many of the author's, {merged}.
    # One that {breaks} ends as soon as its last carried value is true. Only the front end makes those.
    **_rows(
        "for",
        lambda types, _: list(types[3:]),
        "num_stages? breaks? step? max_trips? merged? id? over_programs? recipe? batch? rolled? label?",
    ),
    # (*initial) with two blocks over the carried values: one yields the condition, the other the next values.
    **_rows("while", _each, "rolled?"),
    # (condition) with a block for each arm. One that {skips} has the rest of a loop's body in its second arm.
    **_rows("if", None, "skips?"),
    **_rows("yield", _nothing),
    # A barrier among the warps of a role. Asynchronous readers then see what was written to the spaces {fences}.
    **_rows("sync", _nothing, "fences role? threads?", Effect.LOCAL),
}

_ON_TILES: dict[str, Opcode] = {
    # i32[n] counting from {start}.
    **_rows("arange", None, "start"),
    # (pointer, offset): the offset counts elements, and is widened by its own sign.
    **_rows("addptr", _addptr, each=True),
    # The author's promise about the operand, which it returns: a number for each axis, or one for a scalar.
    # A pointer's multiple is in bytes.
    **_rows("hint", _same, "multiple_of? contiguous? constancy?", each=True),
    # (index, lower, upper, step): the index, which is one of those that a loop with these bounds takes.
    **_rows("in_range", _first, each=True),
    # A function of the vendor's device library, by its libdevice name, such as "__nv_tanhf".
    **_rows("extern", None, "symbol", each=True),
    # Operands and results share one shape. Impure assembly is a fence. With a {symbol}, the text calls that function
    # of the option `extern_libs`.
    **_rows("inline_asm", None, "text constraints pack pure symbol? layout?", each=True),
    # The block takes {pack} scalars of each operand in turn, and yields as many of each result.
    **_rows("map", None, "pack", each=True),
    # `broadcast` stretches a scalar, or the axes of extent 1 of a tile of the same rank. `reshape` keeps the
    # row-major order, and may go to or from a scalar.
    **_rows("broadcast reshape", None, "layout?"),
    # Axis i of the result is axis {order}[i] of the operand.
    **_rows("permute", _permute, "order"),
    # Every {step}-th element of a tile that follows from its coordinates.
    **_rows("sample", None, "axis step"),
    # The elements {start}, {start} + {step} and so on, as many as the result has. Only the front end makes it.
    **_rows("slice", None, "axis start step"),
    # `join` stacks two tiles on a new last axis, and `split` undoes that.
    **_rows("join", lambda types, _: [tile(_alike(types).dtype, (*types[0].shape, 2))]),
    **_rows("split", lambda types, _: [tile(types[0].dtype, types[0].shape[:-1])] * 2, "layout!"),
    # (source, indices)
    **_rows("gather", lambda types, _: [tile(types[0].dtype, types[1].shape)], "axis"),
    # (values, mask) -> i32[bins]. Values outside the bins are dropped.
    **_rows("histogram", None, "layout!"),
    # (*tiles). The block combines (*left, *right) scalars. A {tree} has the bits of a position along the axis, in the
    # order in which pairs that differ in them are combined. With none, that follows the layout.
    # A sum of {products} multiplies its two operands. The tree's first {chained} bits are a chain of multiply-adds.
    **_rows("reduce", _reduce, "axis tree? products? chained? layout!"),
    **_rows("scan", _each, "axis reverse? layout!"),
    # (a, b, acc), 2-D or with a leading batch. The {precision} "tf32" or "ieee" only matters for f32. {imprecise} is
    # how many fp8 products may be added coarsely, and {level} counts the dots in a row that feed a or b.
    # It stands for {merged} dots, one after the other along k. From {live_k} on, a and b are zero, and from the column
    # {live_n} on, the result may be anything. Two more operands are scales: for each row of a and each column of b,
    # an e8m0 exponent for every 32 numbers along k, or an e4m3 for every 16. With those, a and b are fp8, or u8 that
    # hold two e2m1 each. Beside fp8, each such u8 is followed along k by one that is ignored, to keep k alike.
    **_rows("dot", _dot, _OF_DOTS),
    # (pointer, mask, other) and (pointer, mask, value). A {repeated} load gives another's result in a second layout.
    **_rows("load", _access, f"{_OF_ACCESSES} operand? repeated?", Effect.READ),
    **_rows("store", _store, _OF_ACCESSES, Effect.WRITE),
    # (pointer, mask, value), or (pointer, mask, expected, value) for the {kind} "cas". The other kinds are add, and,
    # or, xor, xchg, and min and max of integers. Gives the old value, or 0 where masked.
    **_rows("atomic", _access, f"kind sem scope {_OF_ACCESSES}", Effect.READ | Effect.WRITE),
    **_rows("barrier", _nothing, "", Effect.FENCE),
    # (*values), and (condition)
    **_rows("print", _nothing, "prefix hex threads layouts?", Effect.LOCAL),
    **_rows("assert", _nothing, "message layout!", Effect.LOCAL),
}

_WITH_LAYOUTS: dict[str, Opcode] = {
    # The same tile in another layout; in a buffer of shared memory; and back in registers. Writes with one {buffer}
    # share their bytes. A {speculative} write or read may run for an iteration that its loop does not have. A read with
    # a second operand takes from it the elements whose index lacks the bit {rest}. A read's {second_half} is the bit
    # at which it could be split so.
    **_rows("convert", _same, "conversion? operand?"),
    **_rows("to_shared", _in(Space.SHARED), "layout buffer? level? speculative? operand?"),
    **_rows("from_shared", _in(Space.REGISTERS), f"rest? second_half? speculative? {_OF_STAGING}"),
    # The same for tensor memory, where a dot updates its sums in place. A second operand of a write is the view that
    # it overwrites. Sums that are {zeros} need not really be written. A read with a second operand finds zeros
    # unless that is true.
    **_rows("to_tensor", _in(Space.TENSOR), "layout zeros buffer?"),
    **_rows("from_tensor", _in(Space.REGISTERS)),
    # An asynchronous `dot`. Only another `dot_start` may take its result, as the accumulator, until the `dot_wait`
    # with the same {id} has returned that. Dots finish in order, and the wait leaves the last {pending} running.
    **_rows("dot_start", _dot, f"{_OF_DOTS} id", Effect.LOCAL),
    **_rows("dot_wait", _each, "id pending", Effect.LOCAL),
}

_FROM_A_PLAN: dict[str, Opcode] = {
    # `ring_push` takes a load's operands, and starts to fill the next free slot of the {ring} in the layout {slot}.
    # `ring_wait` gives the next full one, and `ring_release` frees the oldest. With a {box}, the operands go on with
    # its inputs, and TMA is used where the box is exact. A push with {fence} follows reads of its slot by threads.
    # A wait with {fence} fences what threads copied; given the {box} and its inputs, only for tiles at an edge.
    **_rows("ring_push", _nothing, f"ring slot box? fence? {_OF_ACCESSES}", Effect.READ | Effect.LOCAL),
    **_rows("ring_wait", None, "ring box? fence?", Effect.LOCAL),
    **_rows("ring_release", _nothing, "ring", Effect.LOCAL),
    # In place of a push, where dots fill the slots: gives the next free one; and says that it is full once the dots
    # that have started are done.
    **_rows("ring_reserve", None, "ring", Effect.LOCAL),
    **_rows("ring_publish", _nothing, "ring", Effect.LOCAL),
    # (pointer, mask, other, trip): starts a load straight into the {buffer}, whose {slots} the trips take in turn.
    # The tile that it gives may be read only through a `copy_wait`.
    **_rows("copy_in", _copy_in, f"buffer slots operand {_OF_ACCESSES}", Effect.READ),
    **_rows("copy_wait", _same, "level operand"),
    # (pointer, mask, value, *inputs): a store by TMA, of whose {pieces} each warp may have {staging} on their way.
    # It is {ordered} if it must wait for itself of the iteration before.
    **_rows("copy_out", _nothing, f"box pieces staging buffer ordered {_OF_ACCESSES}", Effect.WRITE),
    # A load's operands: a hint to bring that memory into the cache, in launches of at most {max_warps_per_sm}.
    **_rows("prefetch", _nothing, f"max_warps_per_sm {_OF_ACCESSES}", Effect.LOCAL),
    # Each block runs on the warps of one of the {roles}, all at once.
    **_rows("roles", _nothing, "roles"),
    # Ping-pong: warpgroups run what is between these two in rotation.
    **_rows("turn_take turn_give", _nothing, "", Effect.LOCAL),
}

# A global address is a u64, a shared one an i32. Accesses move `words`: one value of 8 or 16 bits, or up to four u32.
# They are predicated on their first operand, and may have a constant {offset}.
_OF_WORDS = f"cache? eviction? volatile? offset? base? {_OF_STAGING}"
_OF_INSTRUCTIONS = (
    "text? tied? gives? mfma? of_dot? crossbar? uniform? free? hold? wait? assembly? operand_registers? clobbers?"
)
_OF_ONE_THREAD: dict[str, Opcode] = {
    **_rows("thread_id", _index),
    # The same number as a new value, of which more may be known.
    **_rows("copy", _same, "limits?"),
    # Joins values into an unsigned integer, the first in the low bits; and gives its {index}-th part.
    **_rows("pack", None),
    **_rows("unpack", None, "index"),
    # (low, high, bits): the low word of the pair, shifted right by less than 32 bits.
    **_rows("funnel", _same),
    # (predicate, address, *other) and (predicate, address, *words). A {partial} load may take bytes beside the wanted
    # ones. The parts of one tile's store share a {store} number. With a {base}, the address counts from that parameter.
    **_rows("load_global", lambda types, _: list(types[2:]), f"partial? {_OF_WORDS}", Effect.READ),
    **_rows("store_global", _nothing, f"store? {_OF_WORDS}", Effect.WRITE),
    # (address, offset, length): each lane copies the vector at its offset from the {base}, or zeros from `length` on.
    # The first lane's goes to that address of shared memory, and the others' follow it.
    **_rows("copy_global", _nothing, _OF_WORDS, Effect.LOCAL),
    # (predicate, address, *values). {packed} is the type of a u32's two halves, and {unused} says that nothing reads
    # the result.
    **_rows("atomic_global", lambda types, _: [types[2]], "kind sem scope packed? unused", Effect.READ | Effect.WRITE),
    # (address); (predicate, address, *words); (predicate, address, addend). A load that {transposes} elements of so
    # many bytes gives each lane a column of what 16 lanes have read.
    **_rows("load_shared", None, f"transposes? {_OF_WORDS}", Effect.READ),
    **_rows("store_shared add_shared", _nothing, _OF_WORDS, Effect.LOCAL),
    **_rows("warp_sync", _nothing, "", Effect.LOCAL),
    # A mutable i32, known by its name.
    **_rows("get", _index, "variable", Effect.READ),
    **_rows("set", _nothing, "variable", Effect.LOCAL),
    # An instruction of the target, described by its attributes: one that only computes, one that must stay where
    # it is, and one that must also be kept.
    **_rows("native", None, _OF_INSTRUCTIONS),
    **_rows("native_read", None, _OF_INSTRUCTIONS, Effect.READ),
    **_rows("native_effect", None, _OF_INSTRUCTIONS, Effect.LOCAL),
}


def _at(rows: dict[str, Opcode], *levels: Level) -> dict[str, Opcode]:
    return {name: row._replace(levels=frozenset(levels)) for name, row in rows.items()}


OPCODES: dict[str, Opcode] = {
    **_AT_EVERY_LEVEL,
    **_at(_ON_TILES, Level.TILE, Level.LAID_OUT, Level.SCHEDULED),
    **_at(_WITH_LAYOUTS, Level.LAID_OUT, Level.SCHEDULED),
    **_at(_FROM_A_PLAN, Level.SCHEDULED),
    **_at(_OF_ONE_THREAD, Level.THREAD),
}

CONTROL = ("for", "while", "if")
LOOPS = ("for", "while")
MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}  # the same comparison, with its operands swapped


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
