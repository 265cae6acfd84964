"""The folds of the thread builder and the facts of the alignment analysis, against plain evaluation."""

import operator
import random
from itertools import product

import numpy as np
import pytest
from building import Built

import treadle
import treadle.language as tl
from treadle.ir import Block, Value
from treadle.ir.types import i1, i32, i64, u32, u64
from treadle.lower.builder import ThreadBuilder


def _quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


ORDERINGS = ["lt", "le", "gt", "ge"]
MEANINGS = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_, "or": operator.or_,
    "xor": operator.xor, "shl": operator.lshift, "shr": operator.rshift, "div": _quotient,
    "rem": lambda a, b: a - _quotient(a, b) * b, "lt": operator.lt, "ge": operator.ge, "cast": lambda a: a, "abs": abs,
    "select": lambda c, a, b: a if c else b, "min": min, "max": max, "gt": operator.gt, "le": operator.le,
}  # fmt: skip


def evaluate(value, known):
    if value not in known:
        op = value.op
        operands = [evaluate(operand, known) for operand in op.operands]
        if op.opcode == "const":
            number = op.attrs["value"]
        elif op.opcode == "mulhi":
            number = operands[0] * operands[1] >> value.dtype.bits
        else:
            number = MEANINGS[op.opcode](*operands)
        known[value] = value.dtype.wrap(int(number))
    return known[value]


@pytest.mark.parametrize("seed", range(20))
def test_folding_keeps_every_value(seed):
    chance = random.Random(seed)
    for _ in range(60):
        small, wild = Value(i32.scalar), Value(i32.scalar)
        builder = ThreadBuilder(Block([small, wild]))
        builder.assume_bits(small, 127)
        given = {
            small: chance.randrange(128),
            wild: chance.choice([-(2**31), 2**31 - 1, -1, chance.randrange(-999, 999)]),
        }
        pool = list(given.items())
        for _ in range(25):
            (value, number), opcode = chance.choice(pool[-4:] + pool[:2]), chance.choice(list(MEANINGS)[:13])
            if opcode == "cast":
                result = builder.cast(value, chance.choice([i32, u32, i64, u64]))
            else:
                literals = {"shl": [1, 3, 7], "shr": [1, 2, 5], "div": [2, 3, 7, 8, 641], "rem": [2, 5, 8, 1000]}
                literal = value.dtype.wrap(chance.choice(literals.get(opcode, [1, 4, 15, 128, 512, -8, 2**31 - 4])))
                others = [pair for pair in pool if pair[0].dtype is value.dtype and opcode not in literals]
                other, amount = chance.choice([(literal, literal)] * len(pool) + others)
                result, number = builder.apply(opcode, value, other), MEANINGS[opcode](number, amount)
            number = result.dtype.wrap(int(number))
            assert evaluate(result, dict(given)) == number
            assert not number & ~builder.bits(result) & (1 << result.dtype.bits) - 1
            if result.dtype.bits > 1:
                pool.append((result, number))


@pytest.mark.parametrize("dtype", [i32, i64])
@pytest.mark.parametrize("opcode", ORDERINGS)
def test_a_comparison_of_two_offsets_keeps_its_outcome_at_the_ends_of_their_type(dtype, opcode):
    least, most = dtype.limits
    ranges = [(least, most), (0, most - 64), (0, 1 << 20), (-(1 << 20), most - 64), (least + 64, 0)]
    for first, second, (left, right) in product(ranges, ranges, [(8, 0), (0, 8), (9, 1), (1, 9), (-3, 0)]):
        x, y = Value(dtype.scalar), Value(dtype.scalar)
        builder = ThreadBuilder(Block([x, y]))
        builder.assume_range(x, *first), builder.assume_range(y, *second)
        result = builder.emit(opcode, builder.apply("add", x, left), builder.apply("add", y, right))
        for a, b in product(
            *([low, high, *(n for n in (-9, -1, 0, 8) if low <= n <= high)] for low, high in (first, second))
        ):
            assert evaluate(result, {x: a, y: b}) == MEANINGS[opcode](dtype.wrap(a + left), dtype.wrap(b + right))


@pytest.mark.parametrize("opcode", ORDERINGS)
def test_the_elements_of_an_aligned_vector_share_their_mask(opcode):
    x, y = Value(i32.scalar), Value(i32.scalar)
    builder = ThreadBuilder(Block([x, y]))
    start, end = (builder.apply("mul", builder.assume_range(value, -99, 99), 4) for value in (x, y))
    for bound, meaning in (end, lambda b: 4 * b), (builder.const(8, i32), lambda _: 8):
        masks = {at: builder.emit(opcode, builder.apply("add", start, at), bound) for at in range(-5, 6)}
        assert masks[0] is masks[3 if opcode in ("lt", "ge") else -3]
        for at, a, b in product(masks, range(-4, 5), range(-4, 5)):
            assert evaluate(masks[at], {x: a, y: b}) == MEANINGS[opcode](4 * a + at, meaning(b))


@pytest.mark.parametrize("opcode", ORDERINGS)
def test_booleans_are_compared_by_logic(opcode):
    p, q = Value(i1.scalar), Value(i1.scalar)
    builder = ThreadBuilder(Block([p, q]))
    numbers = (builder.emit("select", truth, builder.const(1, i32), builder.const(0, i32)) for truth in (p, q))
    result = builder.emit(opcode, *numbers)
    assert result.made_by("and", "or")
    for a, b in product((0, 1), repeat=2):
        assert evaluate(result, {p: a, q: b}) == MEANINGS[opcode](a, b)


@pytest.mark.parametrize("opcode", ORDERINGS)
def test_a_widened_index_is_compared_in_32_bits_where_its_bound_fits(opcode):
    x = Value(i32.scalar)
    builder = ThreadBuilder(Block([x]))
    assert builder.apply(opcode, builder.cast(x, i64), 112).op.operands[0] is x
    for bound, a in product((-(2**31) - 1, -(2**31), 112, 2**31 - 1, 2**31), (-(2**31), -1, 112, 2**31 - 1)):
        assert evaluate(builder.apply(opcode, builder.cast(x, i64), bound), {x: a}) == MEANINGS[opcode](a, bound)


@pytest.mark.parametrize("divisor", [3, 64])
def test_a_multiple_of_the_divisor_leaves_the_remainder_of_an_index_of_either_sign(divisor):
    program, thread = Value(i32.scalar), Value(i32.scalar)
    builder = ThreadBuilder(Block([program, thread]))
    first = builder.emit("add", builder.apply("mul", program, 2048), builder.assume_range(thread, 0, 511))
    second = builder.apply("add", first, 1536)
    assert builder.apply("rem", second, divisor) is builder.apply("rem", first, divisor)
    for opcode, a, b in product(("div", "rem"), (-(2**20), -1, 0, 1, 2**20 - 1, 2**20), (0, 1, 64, 510, 511)):
        found = evaluate(builder.apply(opcode, second, divisor), {program: a, thread: b})
        assert found == MEANINGS[opcode](i32.wrap(a * 2048 + b + 1536), divisor)


@treadle.jit
def gathered(x, out, n, shift, INDEX: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    index = at + shift
    if INDEX == "wrapped":
        index = (at + shift) % n
    elif INDEX == "wrapped from below":
        index = (at - 64) % n + n
    elif INDEX == "rows":
        index = at // 64 * n + at % 64
    elif INDEX == "promised":
        index = at + tl.multiple_of(shift, 8)
    tl.store(out + at, tl.load(x + index, mask=at < 5008))


@pytest.mark.parametrize(
    "index, n, shift, aligned",
    [
        ("plain", 0, 24, 8), ("plain", 0, 4, 2), ("plain", 0, 3, 1), ("wrapped", 40, 8, 8), ("wrapped", 41, 8, 1),
        ("wrapped from below", 40, 0, 1), ("rows", 72, 0, 8), ("rows", 66, 0, 2),
    ],
)  # fmt: skip
def test_the_width_that_an_address_allows(index, n, shift, aligned):
    x = np.arange(2048).astype(np.float16)
    built = Built(gathered, x, x[:1024], n, shift, INDEX=index)
    assert built.widths.accesses[0].aligned == aligned
    assert built.run(built.binary()) == built.run(built.source)


def test_a_promise_stands_in_for_what_the_launch_cannot_show():
    x = np.zeros(8, np.float16)
    assert Built(gathered, x, x, 0, 1, INDEX="promised").widths.accesses[0].aligned == 8
