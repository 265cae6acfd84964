"""`cvt`, between any two types."""

from __future__ import annotations

import numpy as np

from treadle.simulator.code import Array, Lanewise
from treadle.simulator.decoding import Unknown
from treadle.simulator.ptx.bits import interleave
from treadle.simulator.ptx.decoding import Decoding, decodes, integers, is_float
from treadle.simulator.ptx.floats import DIRECTIONS, canonical_nan, clamping, flush_bits, format_of
from treadle.simulator.ptx.symbols import storage
from treadle.simulator.rounding import BF16, F16, F32, F64, TF32, TO_INTEGER, odd_integer
from treadle.simulator.warp import Run

_TO_WHOLE = ("rni", "rzi", "rmi", "rpi")


@decodes("cvt")
def _convert(d: Decoding) -> Run:
    target, source = d.type(), d.type()
    if not is_float(target):
        convert = _float_to_integer(d, target, source) if is_float(source) else _between_integers(d, target, source)
        return d.lanewise(convert, target, source)
    if "e" in (target[0], source[0]):
        d.require_architecture(89)
    convert, whole = _to_float(d, target, source), storage(target)
    if source.endswith("x2"):
        half = format_of(source).bits
        return d.lanewise(lambda a: convert(a.view(half)).view(whole), target, source)
    if target.endswith("x2"):
        return d.lanewise(
            lambda high, low: convert(interleave([low, high]).ravel()).view(whole), target, source, source
        )
    return d.lanewise(convert, target, source)


def _between_integers(d: Decoding, target: str, source: str) -> Lanewise:
    values, bits = integers(source), storage(target)
    if not d.flag("sat"):
        return lambda a: a.view(values).astype(bits)
    ours, theirs = np.iinfo(values), np.iinfo(integers(target))
    return lambda a: a.view(values).clip(max(ours.min, theirs.min), min(ours.max, theirs.max)).astype(bits)


def _float_to_integer(d: Decoding, target: str, source: str) -> Lanewise:
    format, to_whole, flushes = format_of(source), TO_INTEGER[DIRECTIONS[d.need(*_TO_WHOLE)[:-1]]], d.flag("ftz")
    d.flag("sat")  # it saturates anyway
    limits, values = np.iinfo(integers(target)), integers(target)
    for_nan = np.array(1 << limits.bits - 1 if format is F64 or limits.bits == 64 else 0, storage(target)).view(values)

    def convert(a: Array) -> Array:
        whole = to_whole(format.flush(format.widen(a)) if flushes else format.widen(a))
        inside = np.maximum(whole, limits.min).astype(values)
        result = np.where(
            whole >= float(limits.max), values.type(limits.max), np.where(np.isnan(whole), for_nan, inside)
        )
        return result.view(storage(target))

    return convert


def _to_float(d: Decoding, target: str, source: str) -> Lanewise:
    format, origin = format_of(target), format_of(source) if is_float(source) else None
    rounding, whole = d.take(*DIRECTIONS), d.take(*_TO_WHOLE)
    flushes, clamp, saturates = d.flag("ftz"), clamping(d), d.flag("satfinite")
    direction, nan = DIRECTIONS[rounding or "rn"], canonical_nan(format) & (-1 << 13 if format is TF32 else -1)
    optional = origin is F16 and format is BF16  # this rounds to nearest by default
    if not (rounding or optional) and (origin is None or format.fraction_bits < origin.fraction_bits):
        raise Unknown("it needs a rounding mode")
    if origin is F32 and format in (F16, BF16) and direction == "even" and not (flushes or clamp or saturates):

        def narrow(a: Array) -> Array:
            values = a.view(np.float32)
            return np.where(np.isnan(values), nan, values.astype(format.dtype).view(np.uint16))

        return narrow
    if origin is BF16 and format is F32 and not (flushes or clamp):
        return lambda a: a.astype(np.uint32) << 16

    def convert(a: Array) -> Array:
        if origin is None:
            integer = a.view(integers(source))
            values = _integer_to_double(integer, direction) if format is F64 else odd_integer(integer)
        else:
            values = F32.flush(origin.widen(a)) if flushes and origin is F32 else origin.widen(a)
        if whole:
            values = TO_INTEGER[DIRECTIONS[whole[:-1]]](values)
        values = clamp(values) if clamp else values
        if format is F64:
            return values.view(np.uint64)
        bits = np.where(np.isnan(values), nan, format.round(values, direction, saturates))
        return flush_bits(F32, bits) if flushes and format is F32 else bits

    return convert


def _integer_to_double(integer: Array, direction: str) -> Array:
    nearest = integer.astype(np.float64)
    if direction == "even":
        return nearest
    error = np.array([float(exact - int(near)) for exact, near in zip(integer.tolist(), nearest.tolist(), strict=True)])
    toward = {"down": -1.0, "up": 1.0}.get(direction, -np.sign(nearest))
    return np.where(error * toward > 0, np.nextafter(nearest, toward * np.inf), nearest)
