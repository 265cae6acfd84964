"""Blackwell's matrix product, which one thread starts, and whose sums lie in tensor memory.

Its shape and its types are in an instruction descriptor, of which the assembler checks nothing. Here every field is.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from treadle.simulator.clocks import ASYNC
from treadle.simulator.code import Array, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.faults import SimulationError
from treadle.simulator.ptx.accesses import shared_address, state_space
from treadle.simulator.ptx.barriers import mbarrier_at
from treadle.simulator.ptx.decoding import Decoding, plain
from treadle.simulator.ptx.descriptors import DEPTH_BYTES, operand_chunks, read_operand
from treadle.simulator.ptx.matrices import scaled, widener
from treadle.simulator.ptx.symbols import LANES
from treadle.simulator.ptx.syntax import Group, Name, Operand, width
from treadle.simulator.ptx.tensor_maps import CHUNK
from treadle.simulator.ptx.tensor_memory import TENSOR_LANES, Area, Port, TensorMemory, split_address
from treadle.simulator.queues import Operation
from treadle.simulator.uniformity import agreed_value
from treadle.simulator.warp import Run, Warp

_FP8 = {0: "e4m3", 1: "e5m2"}
# For each kind, the types that the codes of A and B stand for. Narrower floats that are padded to a byte are left out.
_INPUTS = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "f8f6f4": _FP8,
    "i8": {0: "u8", 1: "s8"},
    "mxf8f6f4": _FP8,
    "mxf4": {1: "e2m1x2"},
    "mxf4nvf4": {1: "e2m1x2"},
}
# The scales of each row that one instruction takes, by its kind and its last modifier.
_SCALE_COUNTS = {
    "mxf8f6f4": {"block32": 1, "scale_vec::1X": 1},
    "mxf4": {"block32": 2, "scale_vec::2X": 2},
    "mxf4nvf4": {"block32": 2, "scale_vec::2X": 2, "block16": 4, "scale_vec::4X": 4},
}
_SHARED_FIELDS = 0xC00E_3FFF_3FFF_3FFF  # of a shared memory descriptor: start, strides, base offset and swizzle
_SHARED_CONSTANT = 1 << 46


class Product(NamedTuple):
    """What an instruction descriptor says. Pairs are for A and B."""

    m: int
    n: int
    types: tuple[str, str]
    transposed: tuple[bool, bool]
    sums: str
    sign: int
    scale_type: str
    first_scales: tuple[int, int]  # their bytes within a column

    def rows(self, operand: int) -> int:
        return self.n if operand else self.m


@cache
def product_of(kind: str, scale_count: int, descriptor: int) -> Product:
    def field(first: int, bits: int) -> int:
        return descriptor >> first & (1 << bits) - 1

    def require(holds: object, rule: str) -> None:
        if not holds:
            raise SimulationError("undefined", f"the instruction descriptor {descriptor:#010x} of kind::{kind} {rule}")

    unused = 0x8000_004F if scale_count else 0xE080_004F  # reserved, or for sparsity, saturation and `.ws`
    require(not descriptor & unused, "sets bits that are reserved, or not simulated")
    m, n, transposed = field(24, 5) * 16, field(17, 6) * 8, (bool(field(15, 1)), bool(field(16, 1)))
    a, b = (_INPUTS[kind].get(field(first, 3), "") for first in (7, 10))
    require(a and b and (a == b or kind != "f16"), "has types that do not go with it, or are not simulated")
    require(not any(transposed) or a not in ("tf32", "e2m1x2"), "transposes an operand that cannot be")
    step = 16 if (transposed[1] and width(b) == 1) or (kind == "i8" and n > 32) else 8
    require(m in ((128,) if scale_count else (64, 128)) and 0 < n <= 256 and n % step == 0, f"has the shape {m}x{n}")
    sums, sign = "s32" if kind == "i8" else "f32", (-1) ** field(13, 2).bit_count()
    require(kind != "i8" or not field(13, 2), "negates integers")
    if not scale_count:
        require(field(4, 2) == {"f32": 1, "s32": 2}[sums], f"has other sums than {sums}")
        return Product(m, n, (a, b), transposed, sums, sign, "", (0, 0))
    first_scales = field(29, 2), field(4, 2)
    require(field(23, 1) or scale_count == 4, "has ue4m3 scales for 32 numbers")
    require(all(first % scale_count == 0 for first in first_scales), "starts its scales at a misaligned byte")
    return Product(m, n, (a, b), transposed, sums, sign, "ue8m0" if field(23, 1) else "ue4m3", first_scales)


def tensor_address(d: Decoding, operand: Operand) -> Callable[[Warp, Mask], int]:
    """Reads `[register + offset]`, on which all active lanes must agree."""
    if not isinstance(operand, Group) or operand.bracket != "[":
        raise Unknown("an address in tensor memory needs brackets")
    name = plain(operand.items[0])
    read, offset = d.value(Name(name.name), "u32"), int(name.offset)
    return lambda warp, mask: agreed_value(warp, warp.active(mask), "the address", read(warp)) + offset


def _rows_at(address: int, m: int, columns: int) -> Area:
    """128 rows take every lane. 64 take one half of each warp's lanes."""
    lane, column = split_address(address)
    if lane not in ((0, 16) if m == 64 else (0,)):
        raise SimulationError("misaligned", f"a matrix of {m} rows cannot start at tensor memory's lane {lane}")
    rows = np.arange(m)
    return Area(lane + (rows // 16 * LANES + rows % 16 if m == 64 else rows), column + np.arange(columns))


def _chunks(descriptor: int, product: Product, operand: int) -> Array:
    if descriptor & ~_SHARED_FIELDS != _SHARED_CONSTANT:
        message = (
            f"the shared memory descriptor {descriptor:#018x} has a wrong constant, or a mode that is not simulated"
        )
        raise SimulationError("undefined", message)
    return operand_chunks(descriptor, product.rows(operand), product.transposed[operand], width(product.types[operand]))


def _read_scales(memory: TensorMemory, area: Area, product: Product, operand: int, count: int) -> Array:
    """Row r's are in lane r % 32 of column r // 32, and each warp's lanes must have a copy."""
    copies = memory.words[area.words].reshape(-1, LANES, len(area.columns))
    words = copies.transpose(0, 2, 1).reshape(len(copies), -1)[:, : product.rows(operand)]
    first = product.first_scales[operand]
    scales = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, 4)[..., first : first + count]
    if (scales != scales[0]).any():
        raise SimulationError("undefined", f"the four copies of the scales of {'AB'[operand]} differ")
    return np.asarray(scales[0])


def multiply(d: Decoding) -> Run:
    kind = d.need(*(f"kind::{name}" for name in _INPUTS)).removeprefix("kind::")
    counts = _SCALE_COUNTS.get(kind)
    scale_count = counts[d.need(*counts)] if counts and d.need("block_scale") else 0
    if kind == "i8" and d.symbols.module.architecture == 103:
        raise Unknown("sm_103 has no products of integers in tensor memory")
    target, a, b, shape, *scales, keep = d.expect(7 if scale_count else 5)
    is_a_in_tensor_memory = isinstance(a, Group)
    a_of = tensor_address(d, a) if is_a_in_tensor_memory else d.uniform(a, "b64")
    target_of, b_of, shape_of = tensor_address(d, target), d.uniform(b, "b64"), d.uniform(shape, "b32")
    scales_of, keeps = (
        [tensor_address(d, each) for each in scales],
        d.uniform(keep, "pred" if plain(keep).name else "b32"),
    )

    def issue(warp: Warp, lane: int, mask: Mask) -> None:
        shared, memory, port = warp.block.shared, TensorMemory.of(warp.block), Port.of(warp)
        product, queue = product_of(kind, scale_count, shape_of(warp, mask)), port.products(lane)
        if is_a_in_tensor_memory and product.transposed[0]:
            raise SimulationError("undefined", "an operand in tensor memory cannot be transposed")
        address, accumulates = target_of(warp, mask), bool(keeps(warp, mask))
        sums = _rows_at(address, product.m, product.n)
        a_area = _rows_at(a_of(warp, mask), product.m, DEPTH_BYTES // 4) if is_a_in_tensor_memory else None
        if a_area and a_area.lanes[0] != sums.lanes[0]:
            raise SimulationError("misaligned", "A and the sums are in different halves of tensor memory's lanes")
        chunks = {1: _chunks(b_of(warp, mask), product, 1)}
        if not a_area:
            chunks[0] = _chunks(a_of(warp, mask), product, 0)
        scale_areas = [
            _rows_at(read(warp, mask), TENSOR_LANES, -(-rows // LANES))
            for read, rows in zip(scales_of, (product.m, product.n), strict=False)
        ]
        stamp = shared.touch(warp, "read", np.concatenate(list(chunks.values())), CHUNK, queue.agent)
        for area in filter(None, (a_area, *scale_areas)):
            memory.touch(port, "read", area, stamp)
        _write_sums(memory, port, sums, stamp, accumulates, (queue, address, product.m, product.n))

        def factor(operand: int) -> Array:
            type = product.types[operand]
            if operand in chunks:
                values = read_operand(shared, chunks[operand], type, product.rows(operand), product.transposed[operand])
            else:
                assert a_area is not None
                values = widener(type)(memory.words[a_area.words])
            if not scale_count:
                return values
            codes = _read_scales(memory, scale_areas[operand], product, operand, scale_count)
            return scaled(values, codes, product.scale_type)

        def land() -> None:
            total = (factor(0) * product.sign).dot(factor(1).T)
            if accumulates:
                total += widener(product.sums)(memory.words[sums.words])
            narrowed = total.astype(np.float32).view(np.uint32) if product.sums == "f32" else total.astype(np.int64)
            memory.words[sums.words] = narrowed

        queue.launch(Operation(stamp, land))

    return _by_each_thread(issue)


def _write_sums(memory: TensorMemory, port: Port, sums: Area, stamp: int, accumulates: bool, chain: object) -> None:
    """A product comes after the last of its `chain`: those of one thread, with one accumulator and one shape."""
    known, agent = port.clock.stamps[ASYNC], port.warp.block.timeline.author(stamp).index
    waited_for = int(known[agent])
    known[agent] = max(waited_for, port.chains.get(chain, 0))
    memory.touch(port, "written", sums, stamp, accumulates)
    known[agent], port.chains[chain] = waited_for, stamp


def commit(d: Decoding) -> Run:
    """Arrives at an mbarrier once all of the thread's earlier products are done."""
    d.need("mbarrier::arrive::one")
    d.need("b64")
    addresses_of = shared_address(d, d.expect(1)[0], state_space(d))

    def issue(warp: Warp, lane: int, mask: Mask) -> None:
        port, instruction = Port.of(warp), warp.instruction
        barrier, queue = mbarrier_at(warp, int(addresses_of(warp, mask)[0])), port.products(lane)
        stamp = warp.block.timeline.stamp(queue.agent, instruction)
        port.before_thread_sync()
        barrier.follow(warp, np.array([lane]))

        def arrive() -> None:
            barrier.vouch(queue.agent, stamp)
            barrier.arrive(instruction)

        queue.launch(Operation(stamp, arrive))

    return _by_each_thread(issue)


def _by_each_thread(issue: Callable[[Warp, int, Mask], None]) -> Run:
    def run(warp: Warp, mask: Mask) -> None:
        for lane in warp.active(mask).tolist():
            issue(warp, lane, warp.lanes == lane)

    return run
