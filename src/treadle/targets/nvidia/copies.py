"""Copies between global and shared memory: boxes by TMA, and vectors by threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

from treadle.abi.contract import TensorMapRecipe
from treadle.ir import Op, Shape, Value
from treadle.ir.layouts import Layout, SharedLayout, axis_bits, coalesced, coordinates, log2, span, union
from treadle.ir.records import LONGEST_BOX_SIDE, Box
from treadle.ir.types import u32, u64
from treadle.layout.movement import without
from treadle.lower import shared
from treadle.lower.accesses import vectors
from treadle.lower.bounded import split_constant
from treadle.lower.boxes import place_box
from treadle.lower.context import Handler, Point
from treadle.targets.nvidia import caching
from treadle.targets.nvidia.context import PtxLowering, register_list

_VECTORS_AT_ONCE = 2  # bits: of a copy that ordinary launches make, but seldom


class _Vector(NamedTuple):
    pointer: Value
    mask: Value
    address: Value  # in shared memory


def tensor_map_name(index: int) -> str:
    return f"tensor_map_{index}"


def tensor_map_prefetch(name: str) -> str:
    """The first copy would otherwise wait for its map, after all the set-up."""
    return (
        "{ .reg .b64 map; .reg .b32 thread; .reg .pred first; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;\n"
        f"mov.b64 map, {name}; cvta.param.u64 map, map; @first prefetch.tensormap [map]; }}"
    )


def _tensor_map(lowering: PtxLowering, op: Op, sides: Shape, layout: SharedLayout) -> Value:
    box = op.attrs["box"]
    lengths = (*(sides[axis] for axis in box.axes), 1)[: len(box.extents)]
    size = op.operands[2].dtype.bytes
    swizzle = layout.row_bytes if layout.swizzled else 0
    recipe = TensorMapRecipe(box.base, size, box.extents, box.strides, lengths, swizzle)
    if recipe not in lowering.tensor_maps:
        lowering.tensor_maps.append(recipe)
    name = tensor_map_name(lowering.tensor_maps.index(recipe))
    return lowering.builder.pure(f"mov.b64 $0, {name};\ncvta.param.u64 $0, $0;", u64)


def _shifted(lowering: PtxLowering, op: Op, corner: Sequence[Value], by: Sequence[Value | int]) -> list[Value]:
    moves = [by[axis] for axis in op.attrs["box"].axes] + [0]
    return [lowering.builder.apply("add", start, move) for start, move in zip(corner, moves, strict=False)]


def load_boxes(lowering: PtxLowering, op: Op, corner: list[Value], slot: Value, barrier: Value) -> None:
    """For one thread to run."""
    layout = op.attrs["slot"]
    shape, rank = op.operands[0].shape, len(corner)
    sides = tuple(
        layout.row_bytes // op.operands[2].dtype.bytes if axis == layout.axis else min(n, LONGEST_BOX_SIDE)
        for axis, n in enumerate(shape)
    )
    tensor_map, hint = _tensor_map(lowering, op, sides, layout), caching.of_second_level(op.attrs)
    # For sm120, ptxas turns a copy to a cluster's memory into a call, and then drops `setmaxnreg`.
    space = "shared::cta" if lowering.capability >= 100 else "shared::cluster"
    for start in product(*(range(0, extent, side) for extent, side in zip(shape, sides, strict=True))):
        index = sum(at * bits[0] for at, bits in zip(start, axis_bits(shape), strict=True) if at)
        lowering.builder.effect(
            f"cp.async.bulk.tensor.{rank}d.{space}.global.mbarrier::complete_tx::bytes{hint.qualifiers} "
            f"[$0+{layout.offset(index)}], [$1, {register_list(3, rank)}], [$2]{hint.operand};",
            slot,
            tensor_map,
            barrier,
            *_shifted(lowering, op, corner, start),
        )


def _in_vectors(shape: Shape, axis: int, vector: int, warps: int) -> Layout:
    """A layout of the first element of each vector."""
    inner = axis_bits(shape)[axis][: log2(vector)]
    starts = tuple(n // vector if own == axis else n for own, n in enumerate(shape))
    bits = sorted(bit for own in axis_bits(shape) for bit in own if bit not in inner)
    return coalesced(starts, axis, 1, 32, warps).through(tuple(bits))


def _each_vector(
    lowering: PtxLowering,
    op: Op,
    shape: Shape,
    origin: Point,
    place: tuple[Value, SharedLayout],
    warps: int,
    unrolled: int,
    visit: Callable[[list[_Vector]], None],
) -> None:
    """Call `visit` for this thread's vectors of a block of the tile, in a loop that takes 2**`unrolled` a trip."""
    builder, access = lowering.builder, op.attrs["access"]
    layout = _in_vectors(shape, access.axis, access.copied, warps)
    steps = layout.registers

    def copy() -> None:
        with lowering.rolled(1 << len(steps[unrolled:])) as counter:
            by_axis = ([coordinates(shape, bit)[axis] for bit in steps[unrolled:]] for axis in range(len(shape)))
            start = tuple(
                builder.emit("add", at, builder.linear(counter, own)) for at, own in zip(origin, by_axis, strict=True)
            )
            points, evaluate = lowering.points(shape, layout.threads, start), lowering.evaluator()
            address = shared.addresses(lowering, *place, layout.threads, (counter, steps[unrolled:]))
            pointers, masks = op.operands[:2]
            starts = span(steps[:unrolled])
            visit([_Vector(evaluate(pointers, points(at)), evaluate(masks, points(at)), address(at)) for at in starts])

    builder.branch(lowering.is_first_copy(layout.threads), copy)


def _unrolled_bits(box: Box | None) -> int:
    """A copy that stands in for TMA runs seldom, and so should be short."""
    if box is None:
        return 32
    return _VECTORS_AT_ONCE if box.has_edges else 0


def load_vectors(lowering: PtxLowering, op: Op, slot: Value) -> None:
    """Start to fill `slot` by threads. What the mask drops becomes zero."""
    builder, in_slot, data, width = lowering.builder, op.attrs["slot"], op.operands[2], op.attrs["access"].copied
    if op.operands[0].layout is None and op.operands[1].layout is None:
        origin, unrolled = (builder.index(0),) * len(data.shape), _unrolled_bits(op.attrs.get("box"))
        copy = partial(_copy_in, lowering, op, width)
        _each_vector(lowering, op, data.shape, origin, (slot, in_slot), lowering.role.warps, unrolled, copy)
        return
    layout = op.attrs["layout"]

    def copy_held() -> None:
        pointer, mask = (lowering.reader(value, layout) for value in op.operands[:2])
        address, held = shared.addresses(lowering, slot, in_slot, layout.threads), vectors(op, layout, width)
        _copy_in(lowering, op, len(held[0]), [_Vector(pointer(at), mask(at), address(at)) for at, *_ in held])

    builder.branch(lowering.is_first_copy(layout.threads), copy_held)


def _copy_in(lowering: PtxLowering, op: Op, width: int, wanted: list[_Vector]) -> None:
    builder, size = lowering.builder, width * op.operands[2].dtype.bytes

    def at_once() -> None:
        for vector in wanted:
            _copy_asynchronously(lowering, op, size, vector)

    if size < 4:
        _copy_through_registers(lowering, op, size, wanted)
    elif op.attrs["access"].hoped:
        low_bits = reduce(
            partial(builder.emit, "or"), (builder.cast(split_constant(v.pointer)[0], u32) for v in wanted)
        )
        low_bits = builder.apply("or", low_bits, union(split_constant(vector.pointer)[1] for vector in wanted))
        is_aligned = builder.apply("eq", builder.apply("and", low_bits, size - 1), 0)
        in_pieces = partial(_copy_through_registers, lowering, op, size, wanted)
        builder.branch(is_aligned, at_once, in_pieces, keeps=(False, True))
    else:
        at_once()


def _copy_asynchronously(lowering: PtxLowering, op: Op, size: int, vector: _Vector) -> None:
    builder, hint = lowering.builder, caching.of_copy(op.attrs, size)
    (target, near), (source, far) = split_constant(vector.address), split_constant(vector.pointer)
    if far >= 2**31:
        source, far = vector.pointer, 0
    text = f"cp.async{hint.qualifiers} [$0+{near}], [$1+{far}], {size}"
    if vector.mask.constant:
        builder.effect(f"{text}{hint.operand};", target, source)
    else:
        wanted_bytes = builder.emit("select", vector.mask, builder.index(size), builder.index(0))
        builder.effect(f"{text}, $2{hint.operand};", target, source, wanted_bytes)


def _copy_through_registers(lowering: PtxLowering, op: Op, size: int, wanted: list[_Vector]) -> None:
    """Vectors of `size` bytes, an element or a word at a time."""
    builder, piece = lowering.builder, min(op.operands[2].dtype.bytes, 4)
    zero = builder.const(0, shared.word_types(piece)[0].dtype)
    with lowering.rolled(size // piece) as counter:
        offset = builder.apply("mul", counter, piece)
        for pointer, mask, address in wanted:
            source = builder.emit("add", pointer, builder.cast(offset, u64))
            loaded = builder.op("load_global", [mask, source, zero], **caching.attributes(op.attrs)).result
            builder.op("store_shared", [builder.true, builder.emit("add", address, offset), loaded])


def _copy_out(lowering: PtxLowering, op: Op) -> None:
    """Each warp stages its own boxes and sends them off, so no warp waits for another."""
    builder, layout, value, count = lowering.builder, op.attrs["layout"], op.operands[2], op.attrs["staging"]
    pieces = op.attrs["pieces"]
    element, (_, exact, corner) = lowering.reader(value, layout), place_box(lowering, op)
    staging = builder.emit("add", lowering.scratch(op), builder.apply("mul", lowering.warp, pieces.bytes * count))
    origins = lowering.points(value.shape, (0,) * len(layout.lanes) + layout.warps)
    tensor_map, rank = _tensor_map(lowering, op, pieces.shape, pieces.shared), len(corner)
    own = SharedLayout(tuple(filter(None, pieces.shared.offsets)))
    store_number = next(lowering.store_numbers)

    def store(wanted: list[_Vector]) -> None:
        ((pointer, mask, address),) = wanted
        words = builder.op("load_shared", [address], shared.word_types(16)).results
        builder.op("store_global", [mask, pointer, *words], **caching.attributes(op.attrs) | {"store": store_number})

    def send(start: int, buffer: Value) -> None:
        hint = caching.of_second_level(op.attrs)
        builder.effect(
            f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group{hint.qualifiers} "
            f"[$1, {register_list(2, rank)}], [$0]{hint.operand}; // store {store_number}",
            buffer,
            tensor_map,
            *_shifted(lowering, op, corner, origins(start)),
            when=lowering.leader(),
        )

    def by_threads(start: int, buffer: Value) -> None:
        _each_vector(lowering, op, pieces.shape, origins(start), (buffer, own), 1, 0, store)
        if op.attrs["ordered"]:
            builder.effect("fence.proxy.async.global;")

    if op.attrs["ordered"]:  # any warp's part of this store, from the iteration before, may be for the same addresses
        builder.effect("cp.async.bulk.wait_group 0;")
        lowering.sync()
    for number, start in enumerate(span(pieces.bits)):
        buffer = builder.apply("add", staging, number % count * pieces.bytes)
        builder.effect(f"cp.async.bulk.wait_group.read {count - 1};")
        builder.op("warp_sync")
        held = without(layout, pieces.bits + layout.warps)
        shared.write(lowering, shared.beyond(element, start), held, pieces.shared, buffer, every_warp=True)
        builder.effect("fence.proxy.async.shared::cta;")
        builder.op("warp_sync")
        builder.branch(exact, partial(send, start, buffer), partial(by_threads, start, buffer), keeps=(False, True))
        builder.effect("cp.async.bulk.commit_group;")


def _is_small_launch(lowering: PtxLowering, max_warps_per_sm: int) -> Value:
    """Whether the grid leaves the SMs short of warps to switch to while one waits for memory."""
    builder = lowering.builder
    warps = builder.const(lowering.plan.warps, u64)
    for axis in range(3):
        warps = builder.emit("mul", warps, builder.cast(builder.emit("num_programs", axis=axis), u64))
    sms = builder.cast(builder.pure("mov.u32 $0, %nsmid;", u32), u64)
    return builder.emit("le", warps, builder.apply("mul", sms, max_warps_per_sm))


def _prefetch(lowering: PtxLowering, op: Op) -> None:
    """One hint for each 64 bytes, which is what the cache fetches at once. In a busy launch they only add traffic."""
    builder, access, shape = lowering.builder, op.attrs["access"], op.operands[0].shape
    vector = 64 // op.operands[2].dtype.bytes
    layout = _in_vectors(shape, access.axis, min(vector, shape[access.axis]), lowering.role.warps)

    def hint() -> None:
        pointer, mask = (lowering.reader(value, layout) for value in op.operands[:2])
        for offset in layout.offsets:
            wanted = builder.emit("and", mask(offset), lowering.is_first_copy(layout.threads))
            builder.effect("prefetch.global.L2 [$0];", pointer(offset), when=wanted)

    builder.branch(_is_small_launch(lowering, op.attrs["max_warps_per_sm"]), hint, keeps=(True, False))


HANDLERS: dict[str, Handler] = {"copy_out": _copy_out, "prefetch": _prefetch}
