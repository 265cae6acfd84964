"""Instructions through which the lanes of a warp talk to each other."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, reduce

import numpy as np

from treadle.simulator.code import Array, Mask
from treadle.simulator.faults import SimulationError
from treadle.simulator.ptx.decoding import Decoding, decodes, integers, listed, plain
from treadle.simulator.ptx.floats import extremum
from treadle.simulator.ptx.symbols import LANES
from treadle.simulator.ptx.syntax import Operand
from treadle.simulator.rounding import F32
from treadle.simulator.warp import Run, Warp

_LANE = np.arange(LANES, dtype=np.uint32)


def ballot(lanes: Array) -> Array:
    """A word with one bit for each lane, in every lane."""
    return np.packbits(lanes, bitorder="little").view("<u4").repeat(LANES)


def aligned(d: Decoding, run: Run) -> Run:
    """`run`, once all living lanes of the warp have come."""
    d.need("sync")
    d.need("aligned")
    return lambda warp, mask: warp.converge(warp.everyone, mask) or run(warp, mask)


def among_members(d: Decoding, operand: Operand, run: Run) -> Run:
    """`run` for each set of lanes that `operand` names, once those have come."""
    d.need("sync")
    if not plain(operand).name and d.immediate(operand) % 2**32 == 2**32 - 1:
        return lambda warp, mask: warp.converge(warp.everyone, mask) or run(warp, mask)
    read = d.value(operand, "b32")

    def grouped(warp: Warp, mask: Mask) -> bool:
        words, active = read(warp), warp.everyone if mask is None else mask
        if (active & (words >> _LANE & 1 == 0)).any():
            raise SimulationError("undefined", "a lane is not in its own member mask")
        groups = [np.uint32(word) >> _LANE & 1 == 1 for word in set(words[active].tolist())]
        if warp.converge(np.any(groups, axis=0), mask):
            return True
        for members in groups:
            run(warp, members & active)
        return False

    return grouped


@lru_cache(maxsize=1024)
def _shuffle_sources(mode: str, offsets: bytes, controls: bytes) -> tuple[Array, Array]:
    """For each lane: the lane that it reads, and whether that was in range."""
    lane, b, c = _LANE.astype(np.int32), np.frombuffer(offsets, np.int32) & 31, np.frombuffer(controls, np.int32)
    segment = c >> 8 & 31
    bound = lane & segment | c & 31 & ~segment
    source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
    valid = source >= bound if mode == "up" else source <= bound
    return np.where(valid, source, lane).astype(np.intp), valid


@decodes("shfl")
def _shuffle(d: Decoding) -> Run:
    mode, type = d.need("up", "down", "bfly", "idx"), d.need("b32")
    first, *rest, members = d.expect(5)
    writers = [d.result(*pair) for pair in zip(listed(first), (type, "pred"), strict=False)]
    value, offset, control = (d.value(operand, type) for operand in rest)

    def run(warp: Warp, mask: Mask) -> None:
        sources, valid = _shuffle_sources(mode, offset(warp).tobytes(), control(warp).tobytes())
        for write, result in zip(writers, (value(warp).take(sources), valid), strict=False):
            write(warp, result, mask)

    return among_members(d, members, run)


def _collective(d: Decoding, result: str, type: str, function: Callable[[Array, Array], Array]) -> Run:
    """`function` takes the operand and the lanes that take part."""
    target, source, members = d.expect(3)
    write, read = d.result(target, result), d.value(source, type)
    return among_members(
        d, members, lambda warp, mask: write(warp, function(read(warp), warp.everyone if mask is None else mask), mask)
    )


@decodes("vote")
def _vote(d: Decoding) -> Run:
    mode = d.need("all", "any", "uni", "ballot")
    if mode == "ballot":
        return _collective(d, d.need("b32"), "pred", lambda holds, lanes: ballot(holds & lanes))
    outcomes = {"all": [{True}], "any": [{True}, {True, False}], "uni": [{True}, {False}]}[mode]
    return _collective(
        d, d.need("pred"), "pred", lambda holds, lanes: np.full(LANES, set(holds[lanes].tolist()) in outcomes)
    )


@decodes("redux")
def _reduce(d: Decoding) -> Run:
    operation, type = d.need("add", "min", "max", "and", "or", "xor"), d.need("s32", "u32", "b32", "f32")
    if type == "f32" and operation in ("min", "max"):
        d.require_architecture(100)
        choose = extremum(F32, operation == "max", d.flag("NaN"))
        return _collective(d, type, type, lambda a, lanes: reduce(choose, a[lanes, None]).repeat(LANES))
    function = getattr(np, {"add": "add", "min": "minimum", "max": "maximum"}.get(operation, f"bitwise_{operation}"))
    values = integers(type)
    return _collective(
        d, type, type, lambda a, lanes: function.reduce(a.view(values)[lanes]).repeat(LANES).astype(np.uint32)
    )


@decodes("match")
def _match(d: Decoding) -> Run:
    d.need("any")

    def peers(a: Array, lanes: Array) -> Array:
        return np.packbits((a[:, None] == a) & lanes, axis=1, bitorder="little").view("<u4")[:, 0]

    return _collective(d, "b32", d.need("b32", "b64"), peers)


@decodes("activemask")
def _active_mask(d: Decoding) -> Run:
    write = d.result(d.expect(1)[0], d.need("b32"))
    return lambda warp, mask: write(warp, ballot(warp.everyone if mask is None else mask), mask)


@decodes("elect")
def _elect(d: Decoding) -> Run:
    d.require_architecture(90)
    targets, members = d.expect(2)
    write_lane, write_chosen = (d.result(*pair) for pair in zip(listed(targets), ("b32", "pred"), strict=True))

    def run(warp: Warp, mask: Mask) -> None:
        leader = int(warp.active(mask)[0])
        write_lane(warp, np.full(LANES, leader, np.uint32), mask)
        write_chosen(warp, warp.lanes == leader, mask)

    return among_members(d, members, run)
