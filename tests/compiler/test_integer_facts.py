"""Each fact that the integer analysis claims, against the values themselves, in random programs that wrap freely."""

import copy
import math
import random

import numpy as np
import pytest

from treadle.analysis.boxes import BoxAnalysis
from treadle.analysis.footprints import are_apart, footprint_of, meet_only_at_equal_indices
from treadle.analysis.index_reader import NotABox
from treadle.analysis.integers import bounds
from treadle.analysis.integers.alignment import Alignment
from treadle.analysis.integers.dataflow import BoundsAnalysis
from treadle.analysis.scalars import Scalars
from treadle.interpreter.machine import HANDLERS, Frame
from treadle.ir import Block, Builder, Function, Op, Value, tile
from treadle.ir.types import i1, i8, i16, i32, i64, pointer_to, u8, u32, u64
from treadle.lower.builder import ThreadBuilder
from treadle.support.numerics import numpy_type

TYPES = [i32, i32, i32, i64, u32, u64, i16, i8, u8]
ARITHMETIC = ["add"] * 6 + ["sub", "sub", "mul", "mul", "div", "rem", "rem", "min", "max", "and", "or", "xor"]
SHAPE = (4, 16)


def awkward_number(chance, dtype):
    low, high = dtype.limits
    near = chance.choice([0, 0, 0, 0, low, high + 1])
    return dtype.wrap(near + chance.choice([1, 1, 4, 16, 64]) * chance.randrange(-9, 10))


class Program:
    """Straight-line arithmetic on tiles of one shape, from four parameters and the indices."""

    def __init__(self, chance, opcodes=ARITHMETIC, others=0.35, length=14, shape=SHAPE):
        self.chance, self.shape = chance, shape
        self.builder = b = Builder(Block([Value(i32.scalar) for _ in range(4)]))
        self.arguments = [awkward_number(chance, i32) for _ in range(4)]
        self.pool = [b.broadcast(value, shape) for value in b.block.args]
        for extent, line in zip(shape, [(4, 1), (1, 16)], strict=False):
            index = b.emit("arange", type=tile(i32, (extent,)), start=chance.choice([0, 0, 16, -8, 3]))
            self.pool.append(b.broadcast(b.reshape(index, line), shape))
        for _ in range(length):
            self.pool.append(self.other() if chance.random() < others else self.binary(chance.choice(opcodes)))

    def recent(self):
        return self.chance.choice(self.pool[-2:] * 3 + self.pool[5:6] + self.pool)

    def like(self, value):
        if self.chance.random() < 0.4:
            number = self.chance.choice([awkward_number(self.chance, value.dtype)] * 3 + [2, 4, 7, 16])
            return self.builder.const(number, value.dtype, self.shape)
        return self.builder.cast(self.chance.choice(self.pool[:6] + self.pool), value.dtype)

    def binary(self, opcode):
        left = self.recent()
        right = self.like(left)
        if opcode in ("div", "rem"):  # the language leaves division by zero undefined
            zero, other = (self.builder.const(n, left.dtype, self.shape) for n in (0, 16))
            right = self.builder.emit("select", self.builder.emit("eq", right, zero), other, right)
        return self.builder.emit(opcode, left, right)

    def other(self):
        b, chance, value = self.builder, self.chance, self.recent()
        match chance.choice(["cast", "cast", "shift", "select", "select", "abs", "view" if self.shape else "either"]):
            case "cast":
                return b.cast(value, chance.choice(TYPES))
            case "shift":
                return b.emit(
                    chance.choice(["shl", "shr"]), value, b.const(chance.randrange(7), value.dtype, self.shape)
                )
            case "select":
                test = b.emit(chance.choice(["lt", "le", "gt", "ge", "eq", "ne"]), value, self.like(value))
                return b.emit("select", test, value, self.like(value))
            case "either":
                other, zero = self.like(value), b.const(0, value.dtype)
                pair = chance.choice([(value, other), (b.emit("sub", value, other), zero), (value, self.like(value))])
                test = b.emit("or", b.emit("eq", value, other), b.emit(chance.choice(["lt", "gt"]), *pair))
                return b.emit("select", test, value, self.like(value))
            case "abs":
                return b.emit("abs", value)
        folded = b.reshape(value, chance.choice([(16, 4), (8, 8), (2, 32)]))
        return b.reshape(b.emit("permute", folded, order=(1, 0)) if chance.random() < 0.5 else folded, SHAPE)

    def pointers(self, offsets):
        base = Value(pointer_to(i16).scalar)
        self.builder.block.args.append(base)
        self.arguments.append(1 << 40)
        return [self.builder.emit("addptr", self.builder.broadcast(base, SHAPE), offset) for offset in offsets]

    def run(self):
        """The function, and the elements of each value as Python's integers."""
        block, frame = self.builder.block, Frame(None, (0, 0, 0))
        frame.update(
            {p: numpy_type(p.dtype).type(number) for p, number in zip(block.args, self.arguments, strict=True)}
        )
        with np.errstate(all="ignore"):
            for op in block.ops:
                HANDLERS[op.opcode](op)(frame)
        self.builder.op("yield")
        exact = {v: np.asarray(x, "u1" if v.dtype is i1 else None).astype(object) for v, x in frame.items()}
        return Function("random", block), {v: x % 2**64 if v.dtype.pointee else x for v, x in exact.items()}


def assert_within(known, elements, dtype):
    assert all(
        known.low <= x <= known.high and not x % 2**dtype.bits & ~known.bits for x in np.array(elements, object).flat
    )


def assert_runs(facts, elements, dtype):
    flat, indices = np.array(elements, object).reshape(-1), np.arange(np.size(elements))
    for bit in facts.strides.known:
        clear = indices[indices >> bit & 1 == 0]
        assert not ((flat[clear + (1 << bit)] - flat[clear] - facts.strides.by_bit[bit]) % 2**dtype.bits).any()
    assert not (flat[indices & sum(1 << bit for bit in facts.strides.known) == 0] % facts.strides.divisor).any()
    for axis in range(len(facts.shape)):
        contiguity, constancy = facts.contiguity(axis), facts.constancy(axis)
        lines = np.moveaxis(elements, axis, -1)
        runs, groups = lines.reshape(-1, contiguity), lines.reshape(-1, constancy)
        assert not ((runs - runs[:, :1] - np.arange(contiguity) * facts.unit) % 2**dtype.bits).any()
        assert not (runs[:, 0] % facts.divisibility(axis, contiguity)).any()
        assert (groups == groups[:, :1]).all()
        aligned = lines.reshape(-1, facts.aligned_run(axis))
        assert (np.diff(aligned) == facts.unit).all()


@pytest.mark.parametrize("seed", range(12))
def test_every_range_divisor_and_run_is_true(seed):
    chance, longest = random.Random(seed), 0
    for _ in range(60):
        program = Program(chance)
        program.pointers(program.pool[-4:])
        function, elements = program.run()
        given = {p: bounds.exactly(p.dtype, n) for p, n in zip(function.params, program.arguments, strict=True)}
        launch = BoundsAnalysis(function.body, given)
        divisors = [min(bounds.lowest_bit(number), 16) for number in program.arguments]
        alignment = Alignment(function, divisors, lambda c, launch=launch: c.need.is_met(c.value, launch[c.value]))
        for value, found in elements.items():
            assert_within(launch[value], found, value.dtype)
            assert_within(alignment[value].bounds, found, value.dtype)
            assert_runs(alignment[value], found, value.dtype)
        longest += any(alignment[value].contiguity(1) > 1 for value in program.pool[10:])
    assert longest > 10


@pytest.mark.parametrize("seed", range(4))
def test_footprints_that_are_said_not_to_meet_do_not(seed):
    chance, proofs = random.Random(seed), 0
    for _ in range(150):
        program = Program(chance, ["add", "add", "sub", "mul"], others=0.05, length=2)
        b, (first, second, _, _, rows, columns) = program.builder, program.pool[:6]

        def times(value, numbers, b=b):
            return b.emit("mul", value, b.const(chance.choice(numbers), i32, SHAPE))

        place = b.emit("add", times(rows, [16, 16, 32, 8, -16, 0]), times(columns, [1, 1, 1, -1, 2]))
        start = b.emit("add", place, times(b.cast(program.pool[-1], i32), [0, 0, 1]))
        moves = [b.emit("add", times(value, [0, 64, 128, 96]), times(b.const(1, i32, SHAPE), [0, 0, 1, 64, -70]))
                 for value in (first, second)]  # fmt: skip
        pointers = program.pointers([b.emit("add", start, move) for move in moves])
        function, elements = program.run()
        footprints = [footprint_of(pointer, Scalars(function.body)) for pointer in pointers]
        if None in footprints:
            continue
        shared = elements[pointers[0]].reshape(-1, 1) == elements[pointers[1]].reshape(1, -1)
        if are_apart(*footprints):
            assert not shared.any()
        elif meet_only_at_equal_indices(*footprints):
            assert not (shared & ~np.eye(len(shared), dtype=bool)).any()
        else:
            continue
        proofs += 1
    assert proofs > 10


def evaluate(formula, numbers):
    return sum(coefficient * math.prod(numbers[at] for at in positions) for coefficient, positions in formula)


def is_exact(box, inputs):
    """As the kernel tests it, in 64 bits."""

    def wrapped(formula):
        return i64.wrap(evaluate(formula, inputs))

    margins = (wrapped(least) + sum(min(wrapped(slope), 0) for slope in slopes) for least, slopes, _ in box.conditions)
    return all(i64.wrap(margin) >= 0 for margin in margins)


def random_access(chance):
    """A load of rows and columns that start anywhere, may wrap, and may be masked at either end."""
    program = Program(chance, length=0)
    b, (first, second, size, stride, *indices) = program.builder, program.pool
    program.arguments[2:] = chance.choice([3, 16, 40, 2**31 - 1]), chance.choice([16, 64, 2**30])
    places, mask = [], b.const(1, i1, SHAPE)
    for start, index in zip((first, second), indices, strict=True):
        computed = b.emit("xor", start.op.operands[0], b.const(0, i32))  # so that it is no parameter
        place = b.emit("add", b.broadcast(computed, SHAPE), index)
        if chance.random() < 0.5:
            place = b.emit("sub", place, b.const(chance.choice([1, 40]), i32, SHAPE))
        for opcode, bound in ("lt", size), ("ge", b.const(0, i32, SHAPE)):
            mask = b.emit("and", mask, b.emit(opcode, place, bound)) if chance.random() < 0.4 else mask
        places.append(b.emit(chance.choice(["rem", "min"]), place, size) if chance.random() < 0.2 else place)
    wide = chance.choice([i32, i64])
    rows, columns, stride = (b.cast(value, wide) for value in (*places, stride))
    (pointer,) = program.pointers([b.emit("add", b.emit("mul", rows, stride), columns)])
    zeros = b.const(0, i16, SHAPE)
    function, elements = program.run()
    load = Op("load", [pointer, mask, zeros], [zeros.type])
    function.body.ops[-1:-1] = [load, Op("print", load.results)]
    return program.arguments, function, load, elements


@pytest.mark.parametrize("seed", range(4))
def test_a_box_whose_conditions_hold_has_the_tiles_addresses_and_its_mask(seed):
    chance, exact = random.Random(seed), 0
    for _ in range(400):
        arguments, function, load, elements = random_access(chance)
        try:
            box, inputs = BoxAnalysis(function.body).box(load, 1, 2)
        except NotABox:
            continue
        numbers = [int(elements[value]) for value in inputs]
        extents = [evaluate(extent, arguments) for extent in box.extents]
        if not is_exact(box, numbers) or not all(0 < extent < 2**31 for extent in extents):
            continue
        exact += 1
        corner = [i32.wrap(evaluate(start, numbers)) for start in box.coordinates]
        strides = [2, *(evaluate(stride, arguments) for stride in box.strides)]
        for row, column in np.ndindex(SHAPE):
            point = [start + step for start, step in zip(corner, (column, row, 0), strict=False)]
            inside = all(0 <= at < extent for at, extent in zip(point, extents, strict=True))
            assert inside == elements[load.operands[1]][row, column]
            offset = sum(at * stride for at, stride in zip(point, strides, strict=True))
            assert not inside or arguments[box.base] + offset == elements[load.operands[0]][row, column]
    assert exact > 40


@pytest.mark.parametrize("seed", range(6))
def test_folded_arithmetic_gives_the_same_numbers(seed):
    """A thread's builder rebuilds a program whose parameters are said to lie near their values."""
    chance, folds = random.Random(seed), 0
    for _ in range(150):
        program = Program(chance, [*ARITHMETIC, "and", "and"], shape=())
        function, elements = program.run()
        twin = copy.copy(program)
        twin.builder, new = ThreadBuilder(Block(function.params)), {}
        for parameter, number in zip(function.params, program.arguments, strict=True):
            low, high = number - chance.choice([0, 3, 2**33]), number + chance.choice([0, 3, 2**33])
            twin.builder.assume_range(parameter, max(low, -(2**31)), min(high, 2**31 - 1))
        for op in function.body.ops[:-1]:
            if op.opcode == "const":
                new[op.result] = twin.builder.const(op.result.constant, op.result.dtype)
            else:
                operands = [new.get(value, value) for value in op.operands]
                new[op.result] = twin.builder.emit(op.opcode, *operands, type=op.result.type, **op.attrs)
                folds += not new[op.result].made_by(op.opcode)
        _, folded = twin.run()
        for old, value in new.items():
            assert folded[value] == elements[old]
            assert_within(twin.builder.known[value], elements[old], value.dtype)
    assert folds > 300


def test_no_range_is_longer_than_its_bounds_allow():
    chance = random.Random(0)
    for _ in range(2000):
        ends = [sorted(chance.randrange(-9, 10) for _ in range(2)) for _ in range(3)]
        start, stop, step = (chance.randint(*pair) for pair in ends)
        assert not step or len(range(start, stop, step)) <= bounds.max_trips(*(bounds.bounded(i8, *e) for e in ends))
