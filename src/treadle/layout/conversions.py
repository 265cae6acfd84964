"""Brings every operand into the layout that its user needs, at the cheapest cut.

To have `broadcast(x) * 2` in another layout, it converts the small `x`, and does the broadcast and the product again.

Afterwards, an op that takes tiles and gives none in the same layout says in its attribute `layout` how it reads them.
"""

from __future__ import annotations

from typing import Unpack

from treadle.analysis.instructions import instructions_of
from treadle.analysis.queries import behind, is_arithmetic
from treadle.hardware.machine import Machine
from treadle.ir import Attributes, Block, Builder, Function, Level, Op, Shape, Type, Value, tile
from treadle.ir.layouts import Layout, SharedLayout, axis_bits, coalesced, swizzled
from treadle.ir.matrix import OPERANDS, DotPlan
from treadle.ir.opcodes import CONTROL
from treadle.layout.assignment import Assignment, access_operands
from treadle.layout.movement import stays_in_thread
from treadle.layout.operands import loaded
from treadle.layout.reduction import plan_of, with_chains_in_threads
from treadle.layout.rules import operand_layout, result_layout

_MAX_KEPT_REGISTERS = 32  # of a dot's operand, across a loop; a larger one is read from shared memory each time
_MAX_REGISTERS_IN_PLACE = 64  # the same, for one that is made in the layout that the dot takes
_SHORTEST_TRANSPOSED_ROW = 16  # elements: the narrowest swizzle has 32 bytes
_DEEPEST_RECOMPUTATION = 8
_BYTES_LIKE_AN_INSTRUCTION = 16  # that go to shared memory and back while one warp issues one


def assign_layouts(function: Function, machine: Machine, warps: int, programs: int = 1) -> None:
    lay_out_block(function, function.body, machine, warps, programs)
    function.level = Level.LAID_OUT


def lay_out_block(function: Function, body: Block, machine: Machine, warps: int, programs: int = 1) -> None:
    assignment = Assignment(body, machine, warps, programs)
    assignment.run()
    _Converter(function, assignment).rewrite(body)


def _free(value: Value, layout: Layout) -> bool:
    return value.held is None or stays_in_thread(value.held, layout)


def _is_read_in_place(plan: DotPlan, index: int, operand: Value, invariant: bool) -> bool:
    """Whether an asynchronous dot takes the operand from shared memory."""
    if index != plan.instruction.left or plan.instruction.a_scales:
        return True
    if plan.m_order or plan.n_order:  # which only registers can hold
        return False
    passes_through = loaded(operand) or behind(operand, "permute", "reshape").made_by("convert")
    return invariant or (bool(passes_through) and not plan.transposes_left)


def _axis_with(bit: int, shape: Shape) -> int:
    return next((axis for axis, bits in enumerate(axis_bits(shape)) if bit in bits), len(shape) - 1)


def _adjacent_axis(value: Value) -> int:
    """The axis whose elements are neighbours in global memory, or else in a thread's registers."""
    if load := behind(value, "reshape").made_by("load"):
        along = axis_bits(load.result.shape)[load.attrs["access"].axis]
        return _axis_with(min(along, default=0), value.shape)
    bits = axis_bits(value.shape)
    return max(range(len(bits)), key=lambda axis: (value.held.vector(bits[axis][:2]) if value.held else 0, axis))


class _Converter:
    def __init__(self, function: Function, assignment: Assignment) -> None:
        self.function, self.assignment = function, assignment
        self.homes: dict[Value, Builder] = {}  # where each value was defined: its conversions go there too
        self.made: dict[tuple[Value, object], Value] = {}
        self.renamed: dict[Value, Value] = {}

    def rewrite(self, block: Block) -> None:
        builder = Builder(Block())
        self.homes.update(dict.fromkeys(block.args, builder))
        for op in block.ops:
            op.operands = [self.renamed.get(value, value) for value in op.operands]
            self.builder, self.user = builder, op
            self._convert_operands(op)
            for index, inner in enumerate(op.blocks):
                self.rewrite(inner)
                if op.opcode in CONTROL and (op.opcode != "while" or index):
                    self.builder, self.user = Builder(Block()), op
                    self._convert_yield(inner, op)
            builder.block.ops.append(op)
            self.homes.update(dict.fromkeys(op.results, builder))
            self.builder, self.user = builder, op
            self._convert_results(op)
        block.ops = builder.block.ops
        builder.block = block

    def _convert_yield(self, block: Block, owner: Op) -> None:
        end = block.ops.pop()
        self.builder = Builder(block)
        end.operands = [self._as(v, result.held) for v, result in zip(end.operands, owner.results, strict=True)]
        block.ops.append(end)

    def _own_layout(self, values: list[Value]) -> Layout:
        held = next((value.held for value in values if value.held), None)
        return held or self.assignment.default(values[0].shape)

    def _convert_operands(self, op: Op) -> None:
        operands, opcode = op.operands, op.opcode
        tiles = [value for value in operands if value.shape]
        if not tiles or opcode == "yield" or (op.results and op.results[0] in self.assignment.indices):
            return
        if opcode in CONTROL:
            fixed = len(operands) - len(op.results)
            operands[fixed:] = [self._as(v, r.held) for v, r in zip(operands[fixed:], op.results, strict=True)]
        elif opcode == "dot":
            self._convert_dot(op)
        elif "access" in op.attrs:
            taken = access_operands(op)
            operands[: len(taken)] = [self._as(value, op.attrs["layout"]) for value in taken]
        elif opcode == "gather":
            shared = swizzled(operands[0].shape, op.attrs["axis"], operands[0].dtype.bytes)
            operands[:] = [self._in_shared(operands[0], shared), self._as(operands[1], op.result.held)]
        elif opcode == "print":
            op.attrs["layouts"] = tuple(self._own_layout([value]) if value.shape else None for value in operands)
        else:
            self._convert_alike(op, tiles)

    def _convert_alike(self, op: Op, tiles: list[Value]) -> None:
        """All operands go to one layout: that which gives the result's, or else one of their own."""
        wanted = op.results[0].held if op.results else None
        if wanted is None and op.opcode == "split":  # into scalars, which every thread holds
            wanted = self.assignment.default((1,))
        layout = operand_layout(op, wanted) if wanted else None
        if layout is None:
            layout = op.attrs["layout"] = self._own_layout(tiles)
        if op.attrs.get("products"):
            layout = with_chains_in_threads(op, layout)
        op.operands[:] = [self._as(value, layout) for value in op.operands]
        if op.opcode in ("reduce", "scan", "split"):
            op.attrs["layout"] = layout
        if op.opcode in ("reduce", "scan"):
            self.function.decide(op, "reduction", str(plan_of(op)))

    def _convert_results(self, op: Op) -> None:
        """Accesses and reductions give their results in a layout of their own, which may not be the one assigned."""
        layout = op.attrs.get("layout")
        gives_tiles = layout and op.opcode != "to_shared" and op.results and op.results[0].shape
        given = result_layout(op, layout) if layout and gives_tiles else None
        for value in op.results if given else ():
            wanted, value.layout = value.held, given
            self.renamed[value] = self._as(value, wanted)
            self.made[self.renamed[value], given] = value

    def _convert_dot(self, op: Op) -> None:
        plan = op.attrs["dot"]
        for position in range(2, len(op.operands)):  # the sums, and any scales
            op.operands[position] = self._as(op.operands[position], plan.layout(OPERANDS[position]))
        size = sum(value.type.bytes for value in op.operands[:2])
        # Whole rows and columns would not fit in a thread, so plain multiply-adds read theirs as they go.
        streams = plan.scalar and 2 * size <= self.assignment.machine.shared_per_block
        staged = {}
        for index, name in enumerate("ab"):
            value, k_axis, layout = op.operands[index], len(op.result.shape) - 1 - index, plan.layout(name)
            invariant = self.homes.get(value) is not self.builder and value.layout is not None
            registers = len(layout.offsets) * value.dtype.bytes // 4
            large = registers > (_MAX_REGISTERS_IN_PLACE if _free(value, layout) else _MAX_KEPT_REGISTERS)
            if plan.instruction.asynchronous and _is_read_in_place(plan, index, value, invariant):
                op.operands[index] = self._staged(value, k_axis, any_order=value.dtype.bytes == 2)
            elif streams and not _free(value, layout) and (large or not invariant):
                staged[index] = self._staged(value, k_axis, any_order=plan.instruction.k == 1)
            elif invariant and large:
                source = behind(value, "convert")
                staged[index] = self._in_shared(source, swizzled(value.shape, k_axis, value.dtype.bytes))
            else:
                op.operands[index] = self._as(value, layout)
        for index, view in staged.items():
            op.operands[index] = self._add(self.builder, "from_shared", view, plan.layout("ab"[index]))

    def _staged(self, value: Value, k_axis: int, any_order: bool) -> Value:
        """`value` in shared memory: with k adjacent, or with `any_order` as it comes."""
        if (op := value.made_by("permute")) and op.operands[0].layout is not None:
            order = op.attrs["order"]
            source = self._staged(op.operands[0], order[k_axis], any_order)
            permuted = source.memory_layout.permuted(source.shape, order)
            return self._add(self.homes[source], "permute", source, permuted, order=order)
        value = behind(value, "convert")
        axis = _adjacent_axis(value)
        as_held = any_order and axis >= len(value.shape) - 2 and value.shape[axis] >= _SHORTEST_TRANSPOSED_ROW
        return self._in_shared(value, swizzled(value.shape, axis if as_held else k_axis, value.dtype.bytes))

    def _in_shared(self, value: Value, shared: SharedLayout) -> Value:
        if value.layout is None:
            layout = coalesced(value.shape, shared.axis, 8, self.assignment.machine.lanes, self.assignment.warps)
            return self._add(self.builder, "to_shared", value, shared, layout=layout)
        if (value, shared) not in self.made:
            self.made[value, shared] = self._written(value, shared)
        return self.made[value, shared]

    def _written(self, value: Value, shared: SharedLayout) -> Value:
        """A reshape comes after the write, which a copy straight from global memory may then replace."""
        reshape = value.made_by("reshape")
        if reshape is None or reshape.operands[0].layout is None:
            return self._add(self.homes[value], "to_shared", value, shared, layout=value.register_layout)
        source = behind(reshape.operands[0], "convert")
        axis = _axis_with(min(axis_bits(value.shape)[shared.axis], default=0), source.shape)
        view = self._in_shared(source, shared._replace(axis=axis))
        return self._add(self.homes[value], "reshape", view, shared, tile(value.dtype, value.shape, view.type.space))

    def _add(
        self,
        builder: Builder,
        opcode: str,
        source: Value,
        given: Layout | SharedLayout,
        type: Type | None = None,
        **attrs: Unpack[Attributes],
    ) -> Value:
        builder.span = self.user.span
        value = builder.emit(opcode, source, type=type, **attrs)
        value.layout, value.name, self.homes[value] = given, source.name, builder
        return value

    def _cost(self, value: Value, layout: Layout | None, depth: int) -> tuple[int, bool]:
        """The bytes that must move between threads to have `value` in `layout`, and whether that is by recomputing."""
        if layout is None or _free(value, layout) or (value, layout) in self.made:
            return 0, False
        direct, op = value.type.bytes, value.op
        if op is not None and depth and op.opcode == "convert":
            return self._cost(op.operands[0], layout, depth - 1)[0], True
        if op is not None and depth and is_arithmetic(op) and op.opcode != "extern":
            needed = operand_layout(op, layout)
            again = sum(self._cost(source, needed, depth - 1)[0] for source in set(op.operands))
            surplus = max(len(layout.offsets) - len(value.register_layout.offsets), 0)
            again += surplus * instructions_of(op) * self.assignment.warps * _BYTES_LIKE_AN_INSTRUCTION
            if again < direct or (again == direct and op.opcode in ("permute", "reshape")):
                return again, True
        return direct, False

    def _as(self, value: Value, layout: Layout | None, depth: int = _DEEPEST_RECOMPUTATION) -> Value:
        if layout is None or value.held is None or value.held.holds_like(layout):
            return value
        if (value, layout) not in self.made:
            home, op = self.homes[value], value.op
            if op is None or not self._cost(value, layout, depth)[1]:
                result = self._add(home, "convert", value, layout)
            elif op.opcode == "convert":
                result = self._as(op.operands[0], layout, depth - 1)
            else:
                needed = operand_layout(op, layout)
                twin = op.clone({source: self._as(source, needed, depth - 1) for source in op.operands})
                home.block.ops.append(twin)
                result = twin.result
                result.layout, self.homes[result] = layout, home
            self.made[value, layout] = result
        return self.made[value, layout]
