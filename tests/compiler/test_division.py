"""Integer division is exact, and is made as seldom and as narrow as it can be."""

import re

import numpy as np
import pytest
from building import Built, aligned, choices

import treadle
import treadle.language as tl
from treadle.ir.folding import truncated_quotient

TYPES = [np.int16, np.int32, np.uint32, np.int64, np.uint64]


def divisions(compiled):
    return re.findall(r"\b(?:div|rem)\.[su]\d+", compiled.asm["ptx"])


def dividends(dtype, divisor):
    """The ends of the type, the multiples of the divisor nearest to them and to zero, and their neighbours."""
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    centres = [0, least, most, most // 2, divisor, -divisor]
    centres += [truncated_quotient(centre, divisor) * divisor for centre in centres]
    edges = [centre + step for centre in centres for step in (-1, 0, 1) if least <= centre + step <= most]
    others = np.random.default_rng(0).integers(least, most, 64 - len(edges), dtype)
    return np.concatenate([np.array(edges, dtype), others])


def expected(x, y):
    quotients = [truncated_quotient(a, b) for a, b in zip(x, y, strict=True)]
    return quotients + [a - quotient * b for a, b, quotient in zip(x, y, quotients, strict=True)]


@treadle.jit
def by_constants(x, out, DIVISORS: tl.constexpr, SHIFT: tl.constexpr):
    for row in tl.static_range(len(DIVISORS)):
        at = row * 64 + tl.arange(0, 64)
        value = tl.load(x + at)
        if SHIFT:
            value = (value.to(tl.uint64) >> SHIFT).to(value.dtype)
        divisor = tl.full((), DIVISORS[row], value.dtype)
        tl.store(out + at, value // divisor)
        tl.store(out + len(DIVISORS) * 64 + at, value % divisor)


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.parametrize(
    ("dtype", "shift"), [*((dtype, 0) for dtype in TYPES), (np.int64, 1), (np.int64, 32), (np.uint64, 33)]
)
def test_a_constant_divisor_takes_no_division(dtype, shift, target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    divisors = (3, 7, 8, 641, most // 2 + 2, most, *((-7, -8, least) if least else ()))
    x = np.concatenate([dividends(dtype, divisor) for divisor in divisors])
    out = np.zeros(2 * len(x), dtype)
    compiled = by_constants[(1,)](x, out, divisors, shift)
    values = x.astype(np.uint64) >> shift if shift else x
    assert out.tolist() == expected(values.tolist(), [divisor for divisor in divisors for _ in range(64)])
    assert target != "sm90" or not divisions(compiled)


@treadle.jit
def both(x, y, out, n, TYPE: tl.constexpr):
    at = tl.arange(0, 64)
    a, b = tl.load(x + at).to(TYPE), tl.load(y + at).to(TYPE)
    tl.store(out + 64 + at, a % b)
    tl.store(out + at, a // b)
    if n > 0:
        tl.store(out + 64 + at, a % b)


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.parametrize(
    ("stored", "computed", "division"),
    [
        (np.int32, "int32", "div.s32"),
        (np.int64, "int64", "div.s64"),
        (np.uint64, "uint64", "div.u64"),
        (np.int16, "int64", "div.s32"),
        (np.uint32, "int64", "div.u32"),
        (np.int32, "int64", "div.s64"),  # -2**31 // -1 needs 33 bits
    ],
)
def test_a_quotient_and_its_remainder_share_the_narrowest_division(stored, computed, division, target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    x = dividends(stored, 7)
    y = np.roll(x, 5) | 1
    y[x == np.iinfo(stored).min] = 3 if np.dtype(computed) == stored or not np.iinfo(stored).min else -1
    out = np.zeros(128, computed)
    compiled = both[(1,)](x, y, out, 2, getattr(tl, computed))
    assert out.tolist() == expected(x.tolist(), y.tolist())
    assert target != "sm90" or divisions(compiled) == [division]


@treadle.jit
def walk(x, out, across, n, TRIPS: tl.constexpr):
    for trip in range(TRIPS if TRIPS else n):
        at = (trip // across + trip % across * 4) * 128 + tl.arange(0, 128)
        tl.store(out + at, tl.load(x + at) + 1)


@pytest.mark.parametrize(("trips", "choice"), [(0, "none"), (4, "none"), (16, "1 iteration ahead, in registers")])
def test_only_a_long_loop_divides_for_the_next_trip(trips, choice):
    x = aligned(np.arange(16 * 128, dtype=np.int32))
    built = Built(walk, x, x * 0, 4, 16, TRIPS=trips)
    binary = built.binary()
    assert choices(binary, "prefetch") == [choice]
    assert choice != "none" or len(re.findall(r"\b(?:div|rem)\.", binary.assembly)) == 1
    assert built.run(binary) == built.run(built.source)


@treadle.jit
def coordinates(quotients, remainders, STRIDE: tl.constexpr, DIVISOR: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * STRIDE + tl.arange(0, BLOCK)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(quotients + at, index // DIVISOR)
    tl.store(remainders + at, index % DIVISOR)


def checked_coordinates(programs, stride, divisor, block):
    quotients, remainders = (aligned(np.zeros(programs * block, np.int32)) for _ in range(2))
    compiled = coordinates[(programs,)](quotients, remainders, stride, divisor, block, num_warps=1)
    indices = np.add.outer(np.arange(programs) * stride, np.arange(block)).astype(np.int32).ravel()
    assert [*quotients, *remainders] == expected(indices.tolist(), [divisor] * len(indices))
    return compiled


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.parametrize(("divisor", "quotients"), [(200, 1), (198, 2), (197, 4)])
def test_a_vectors_elements_share_a_quotient_where_they_have_the_same(divisor, quotients, target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    compiled = checked_coordinates(5, 128, divisor, 128)
    assert (
        target != "sm90"
        or len(re.findall(r"\bmul\.(?:hi|wide)\.u32 [^;]*, (?:0x\w{7,}|\d{8,})", compiled.asm["ptx"])) == quotients
    )


@pytest.mark.parametrize(("programs", "is_unsigned"), [(4, True), (1024, True), (1026, False)])
def test_an_index_that_wraps_in_a_huge_grid_keeps_its_sign(programs, is_unsigned, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    assert bool(checked_coordinates(programs, 2**21, 200, 8).widths.unsigned) == is_unsigned
