"""The state of lowering one role, and how ops get at the elements of their operands."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from treadle.abi.contract import Guards
from treadle.abi.options import Options
from treadle.abi.plan import Plan
from treadle.hardware.machine import Machine
from treadle.ir import Attributes, Block, DType, Function, Op, OpId, Shape, Space, Value
from treadle.ir.layouts import Columns, Layout, axis_bits, coordinates, log2, union
from treadle.ir.matrix import MatrixInstruction
from treadle.ir.records import Ring
from treadle.ir.types import i32, u32, u64
from treadle.layout.movement import Transfer
from treadle.lower.builder import ThreadBuilder
from treadle.lower.uniformity import Uniform
from treadle.memory.buffers import Buffers

Tile = dict[int, Value]
"""One thread's elements, by the index that each has in thread 0."""
Point = tuple[Value, ...]
Reader = Callable[[int], Value]
Handler = Callable[[Any, Op], None]


class Scheduled(NamedTuple):
    """A kernel that has all that a target needs to lower it."""

    function: Function
    plan: Plan[OpId]
    buffers: Buffers
    options: Options
    waived: Guards  # that the code may not rely on


def thread_type(dtype: DType) -> DType:
    return u64 if dtype.pointee else dtype


class Lowering(ABC):
    """A target subclasses this, and adds `handlers` for the ops that only it has."""

    handlers: ClassVar[dict[str, Handler]] = {}

    def __init__(self, builder: ThreadBuilder, machine: Machine, kernel: Scheduled) -> None:
        self.builder, self.machine, self.kernel = builder, machine, kernel
        self.plan, self.buffers, self.options = kernel.plan, kernel.buffers, kernel.options
        self.scalars: dict[Value, Value] = {}  # a tile in shared memory stands here too, as its address
        self.tiles: dict[Value, Tile] = {}
        self.store_numbers = itertools.count()  # these tell the simulator which instructions make up one store
        self.must_agree: dict[Op, list[tuple[Value, str]]] = {}  # see `uniformity.py`
        self.role = self.plan.roles[0]
        thread_bits = (self.plan.warps * machine.lanes - 1).bit_length()
        self.thread = builder.assume_bits(builder.emit("thread_id"), (1 << thread_bits) - 1)
        self.warp = self.uniform(builder.apply("shr", self.thread, log2(machine.lanes)))
        self.shared = self.shared_base()

    # What a target says.

    @abstractmethod
    def uniform(self, value: Value) -> Value:
        """`value`, which is the same in all lanes, in a form that lets the assembler know that."""

    @abstractmethod
    def shuffle_word(self, word: Value, mask: int) -> Value:
        """The u32 of the lane whose number differs from this one's by `mask`."""

    def reduce_lanes(self, opcode: str, value: Value) -> Value | None:
        """All lanes' values, combined by one instruction; or None if there is none."""
        return None

    @abstractmethod
    def shared_base(self) -> Value: ...

    @abstractmethod
    def compute(self, opcode: str, operands: Sequence[Value], dtype: DType, attrs: Attributes) -> Value:
        """One element of an arithmetic op, in ops that the target can print. See `arithmetic.portable`."""

    @abstractmethod
    def multiply(self, instruction: MatrixInstruction, a: list[Value], b: list[Value], c: list[Value]) -> list[Value]:
        """One matrix instruction or packed dot, on elements in the order of its fragments."""

    def multiply_scaled(
        self, instruction: MatrixInstruction, a: list[Value], b: list[Value], c: list[Value], scales: list[Value]
    ) -> list[Value]:
        """The same with this lane's scales of a and then of b, if the machine has such instructions."""
        raise NotImplementedError

    def move_matrices(self, transfer: Transfer, address: Value, words: Sequence[Value] = ()) -> list[Value]:
        """Store `words`, or with none load some. Only for machines with matrix moves."""
        raise NotImplementedError

    def add_vector(self, wanted: Value, address: Value, values: list[Value], scope: str, unused: bool) -> list[Value]:
        """A relaxed atomic addition to adjacent floats. Returns the old ones, unless they are `unused`.

        Only for machines with vector atomics.
        """
        raise NotImplementedError

    def fence(self, scope: str) -> None:
        """Order this thread's earlier accesses of global memory with its later ones."""
        raise NotImplementedError

    def begin(self) -> None:  # noqa: B027
        """Run by all warps, before they part into roles."""

    def begin_role(self) -> None:  # noqa: B027
        """Run by all of a role's reserved warps."""

    def end_role(self) -> None:  # noqa: B027
        """Run by its working warps."""

    def end_arm(self, branch: Op) -> None:  # noqa: B027
        """Run by all of a role's threads at the end of each arm of the kernel's own `if`."""

    # What handlers use.

    def lower(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if op.results and op.results[0].shape and op.results[0].layout is None:
                continue  # an index tile, which its users compute
            self.builder.span = op.span
            self.handlers[op.opcode](self, op)
            for value, role in self.must_agree.get(op, ()):
                self._note_uniform(value, role)

    def _note_uniform(self, value: Value, role: str) -> None:
        registers = self.tiles[value].values() if value.shape else [self.scalars[value]]
        if copies := self._copy_bits(value.register_layout.threads if value.shape else None):
            for register in registers:
                if register.constant is None:
                    self.builder.alike.setdefault(register, Uniform(role, copies))

    def call(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        """Inline a block over scalars."""
        span = self.builder.span
        self.scalars.update(zip(block.args, arguments, strict=True))
        self.lower(block.ops[:-1])
        self.builder.span = span
        return [self.scalars[value] for value in block.yielded]

    def scratch(self, owner: Op | Ring) -> Value:
        return self.builder.apply("add", self.shared, self.buffers.of[owner].offset)

    def sync(self, fences: tuple[Space, ...] = ()) -> None:
        number, threads = self.plan.roles.index(self.role), self.role.warps * self.machine.lanes
        self.builder.op("sync", role=number, threads=threads, fences=fences)

    def thread_part(self, columns: Columns) -> Value:
        """What this thread adds to an index, given a column for each bit of its lane and warp numbers."""
        lanes = log2(self.machine.lanes)
        if any(columns[:lanes]):
            return self.builder.linear(self.thread, columns)
        return self.builder.linear(self.warp, columns[lanes:])

    def is_first_copy(self, columns: Columns | None = None) -> Value:
        """Whether this thread is the first of those that hold the same elements; by default, of the whole role."""
        return self.builder.apply("eq", self.builder.apply("and", self.thread, self._copy_bits(columns)), 0)

    def _copy_bits(self, columns: Columns | None) -> int:
        if columns is None:
            return self.role.warps * self.machine.lanes - 1
        return union(1 << position for position, column in enumerate(columns) if not column)

    def points(self, shape: Shape, columns: Columns, origin: Point = ()) -> Callable[[int], Point]:
        """From the offset of a register to the coordinates of its element, in this thread."""
        builder, by_axis = self.builder, zip(*(coordinates(shape, column) for column in columns), strict=True)
        bases = [self.thread_part(own) for own in by_axis]
        if origin:
            bases = [builder.emit("add", base, start) for base, start in zip(bases, origin, strict=True)]
        return lambda offset: tuple(
            builder.apply("add", b, c) for b, c in zip(bases, coordinates(shape, offset), strict=True)
        )

    def reader(self, value: Value, layout: Layout | None) -> Reader:
        """The elements of `value`, which is a scalar, an index tile, or held by the same threads as `layout`."""
        if not value.shape:
            scalar = self.scalars[value]
            return lambda _: scalar
        if value.layout is not None:
            assert layout is not None and value.register_layout.holds_like(layout), f"{value} is in the wrong layout"
            return self.tiles[value].__getitem__
        assert layout is not None
        if value.constant is not None:
            number = self.builder.const(value.constant, thread_type(value.dtype))
            return lambda _: number
        points, evaluate = self.points(value.shape, layout.threads), self.evaluator()
        return lambda offset: evaluate(value, points(offset))

    def define(self, value: Value, element: Reader) -> None:
        if value.shape:
            self.tiles[value] = {offset: element(offset) for offset in value.register_layout.offsets}
        else:
            self.scalars[value] = element(0)

    def evaluator(self) -> Callable[[Value, Point], Value]:
        """Computes elements of index tiles. It remembers them, so it must not outlive the block being built."""
        builder = self.builder
        known: dict[tuple[Value, Point], Value] = {}

        def evaluate(value: Value, point: Point) -> Value:
            if not value.shape:
                return self.scalars[value]
            found = known.get((value, point))
            if found is None:
                assert value.op is not None
                found = known[value, point] = derive(value.op, point)
            return found

        def derive(op: Op, point: Point) -> Value:
            if op.opcode == "const":
                return builder.const(op.attrs["value"], thread_type(op.result.dtype))
            if op.opcode == "arange":
                return builder.apply("add", point[0], op.attrs["start"])
            if op.opcode in ("broadcast", "permute", "sample", "reshape"):
                return evaluate(op.operands[0], self._source(op, point))
            return self.arithmetic(op, [evaluate(value, point) for value in op.operands])

        return evaluate

    def _source(self, view: Op, point: Point) -> Point:
        """Where an op that only rearranges takes the element at `point` from."""
        builder, attrs, shape = self.builder, view.attrs, view.operands[0].shape
        if view.opcode == "broadcast":
            return tuple(at if extent > 1 else builder.index(0) for at, extent in zip(point, shape, strict=False))
        if view.opcode == "permute":
            return tuple(point[attrs["order"].index(axis)] for axis in range(len(point)))
        if view.opcode == "sample":
            axis = attrs["axis"]
            return (*point[:axis], builder.apply("mul", point[axis], attrs["step"]), *point[axis + 1 :])
        return self._reshaped(point, view.result.shape, shape)

    def _reshaped(self, point: Point, shape: Shape, into: Shape) -> Point:
        """Each new coordinate is made of the pieces of the old ones with which it shares index bits."""
        builder, moved = self.builder, []
        for own in axis_bits(into):
            total = builder.index(0)
            for at, bits in zip(point, axis_bits(shape), strict=True):
                if shared := [bit for bit in bits if bit in own]:
                    piece = builder.apply("shr", at, bits.index(shared[0]))
                    if shared[-1] != bits[-1]:
                        piece = builder.apply("and", piece, (1 << len(shared)) - 1)
                    total = builder.emit("add", total, builder.apply("mul", piece, shared[0] // own[0]))
            moved.append(total)
        return tuple(moved)

    def arithmetic(self, op: Op, operands: Sequence[Value]) -> Value:
        builder, dtype = self.builder, op.results[0].dtype
        if op.opcode == "addptr":
            assert dtype.pointee is not None
            offset = self.compute("cast", operands[1:], u64, {})
            return builder.emit("add", operands[0], builder.apply("mul", offset, dtype.pointee.bytes))
        if op.opcode == "hint":
            return operands[0]
        if op.opcode == "in_range":
            return builder.loop_index(*operands)
        if op.attrs.get("unsigned"):  # the `and` changes nothing, and shows the sign
            dividend = self.compute("and", [operands[0], builder.const(dtype.limits[1], dtype)], dtype, {})
            return self.compute(op.opcode, [dividend, operands[1]], dtype, {})
        return self.compute(op.opcode, operands, thread_type(dtype), op.attrs)

    def shuffle(self, value: Value, mask: int) -> Value:
        builder = self.builder
        words = builder.to_words([value])
        moved = [self.shuffle_word(builder.cast(word, u32), mask) for word in words]
        return builder.from_words([builder.cast(word, words[0].dtype) for word in moved], value.dtype)[0]

    def thread_bit(self, position: int) -> Value:
        return self.builder.apply("ne", self.builder.apply("and", self.thread, 1 << position), 0)

    @contextmanager
    def rolled(self, trips: int) -> Iterator[Value]:
        """A loop that stays one, for code that seldom runs and so should be short."""
        builder = self.builder
        if trips == 1:
            yield builder.index(0)
            return
        counter = builder.assume_bits(Value(i32.scalar), trips - 1)
        with builder.inside(Block([counter]), hoist=True) as body:
            yield counter
            builder.op("yield")
        builder.op("for", list(map(builder.index, (0, trips, 1))), blocks=[body], rolled=True)
