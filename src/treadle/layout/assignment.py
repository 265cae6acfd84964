"""Gives a layout to every tile that lives in registers.

Dots, then global accesses, are anchors. Each one's layout spreads through the ops around it, both ways and through
loops, until it meets tiles that have one. `conversions` then bridges the places where two layouts met.

In `store(p, exp(dot(a, b)) + load(bias))`, the dot's layout spreads forward through `exp` to the sum, and from there
backward to the bias, which is loaded in it. It also reaches the store, which weighs it against a coalesced one.
"""

from __future__ import annotations

from collections import defaultdict

from treadle.analysis.instructions import instructions_of
from treadle.analysis.queries import ACCESSES, carried_values, index_tiles, is_arithmetic, users_in
from treadle.hardware.machine import Machine
from treadle.ir import Block, Op, Shape, Value
from treadle.ir.layouts import Layout, axis_bits, coalesced, log2, rank
from treadle.ir.matrix import OPERANDS
from treadle.ir.opcodes import CONTROL
from treadle.ir.records import VECTOR_BYTES
from treadle.layout.operands import loaded
from treadle.layout.rules import operand_layout, result_layout

_Offers = list[tuple[Value, Layout | None]]

_GLOBAL = (*ACCESSES, "ring_push")
_LINE_BYTES, _SECTOR_BYTES = 128, 32
_CONVERSION_LATENCY, _BARRIER_LATENCY = 12, 24  # in the unit of `_access_cost`
_PART_OF_A_WORD = 2  # which must be joined with others, and gets little out of a request
_FEW_INTEGERS = 4
_BITS_THAT_COALESCE = 5  # of a row's index: lanes keep to neighbours within so many
_BITS_OF_A_ROW_IN_A_THREAD = 4  # what is broadcast over the rows takes so many elements in each
_REPEATED_FOR_A_BROADCAST, _REPEATED_FOR_A_DOT = 64, 256  # instructions in a thread that cost more than a conversion
_SWAP_LOOP = 500  # at least two round trips to memory, and more when threads compete


def access_operands(op: Op) -> list[Value]:
    return op.operands if op.opcode == "atomic" else op.operands[:3]


def _vector(op: Op) -> int:
    return op.attrs["access"].vector


def _is_full_store(op: Op) -> bool:
    return op.opcode == "store" and _vector(op) * op.operands[2].dtype.bytes == VECTOR_BYTES


def _least_vector(op: Op) -> int:
    """Chips add 16-bit floats atomically only in pairs. One alone takes a loop of compare-and-swap on its word."""
    adds_halves = op.opcode == "atomic" and op.attrs["kind"] == "add" and op.result.dtype.bits == 16
    return min(2, _vector(op)) if adds_halves else 1


def _access_cost(op: Op, layout: Layout) -> int:
    """About the cycles for which one warp's part of the access occupies the first-level cache."""
    access = op.attrs["access"]
    size, bits = op.operands[2].dtype.bytes, axis_bits(op.operands[0].shape)[access.axis]
    vector = min(_vector(op), layout.vector(bits))
    near = bits[: log2(_LINE_BYTES // size)] if access.contiguity > 1 else ()
    lines = 1 << rank(bit for bit in layout.lanes if bit not in near)
    sector = bits[log2(vector) : log2(_SECTOR_BYTES // size)]
    partial = sum(bit not in layout.lanes for bit in sector) if op.opcode != "load" and near else 0
    swapping = _SWAP_LOOP if vector < _least_vector(op) else 0
    narrow = _PART_OF_A_WORD if vector * size < 4 else 0
    return (len(layout.offsets) // vector) * (1 + (lines << partial) + swapping + narrow)


class Assignment:
    """After `run`, tiles have `layout`, and accesses have the attribute `layout`, which their operands must be in."""

    def __init__(self, body: Block, machine: Machine, warps: int, programs: int = 1) -> None:
        """With several `programs`, a tile's first axis may run over those."""
        self.body, self.machine, self.warps, self.programs = body, machine, warps, programs
        self.indices, self.users = index_tiles(body), users_in(body)
        self.accesses = [op for op in body.walk() if op.opcode in _GLOBAL and op.operands[0].shape]
        self.reductions = [op for op in body.walk() if op.opcode == "reduce"]
        self.scanned = {op.operands[0].shape: op.attrs["axis"] for op in body.walk() if op.opcode == "scan"}
        self.twins: dict[Value, list[Value]] = {}  # a loop's argument and its result, which are the same registers
        self.same: dict[Value, list[Value]] = defaultdict(list)  # joined by control flow
        for op in body.walk():
            for index in range(len(op.results) if op.opcode in CONTROL else 0):
                members, sources = carried_values(op, index)
                for member in members:
                    self.twins[member] = members
                    self.same[member] += sources
                for source in sources:
                    self.same[source].append(members[0])

    def in_registers(self, value: Value) -> bool:
        return bool(value.shape) and not value.type.in_memory and value not in self.indices

    def default(self, shape: Shape) -> Layout:
        return self._coalesced(shape, len(shape) - 1, 4)

    def _coalesced(self, shape: Shape, axis: int, vector: int, least: int = 1) -> Layout:
        """For a scan, warps split other axes, or else take one stretch each: they then exchange the fewest totals."""
        if shape[0] == self.programs > 1:
            return self._by_program(shape, axis, vector, least)
        layout = coalesced(shape, axis, vector, self.machine.lanes, self.warps, least)
        if shape not in self.scanned or 0 in layout.warps:
            return self._with_fewer_threads_to_a_row(layout, shape, axis)
        along, held = axis_bits(shape)[self.scanned[shape]], axis_bits(shape)[axis][: log2(vector)]
        free = [bit for bit in (*layout.registers, *layout.warps) if bit not in held or bit in layout.warps]
        warps = sorted(sorted(free, key=lambda bit: (bit in along, -bit))[: len(layout.warps)])
        return coalesced(shape, axis, vector, self.machine.lanes, tuple(warps), least) if warps else layout

    def _with_fewer_threads_to_a_row(self, layout: Layout, shape: Shape, axis: int) -> Layout:
        """If rows are reduced and a thread has parts of several, it trades those for more of one, and shuffles less."""
        alike = [op for op in self.reductions if op.operands[0].shape == shape]
        if not alike or any(op.attrs["axis"] != axis for op in alike):
            return layout
        along, registers, threads = axis_bits(shape)[axis], list(layout.registers), list(layout.threads)
        rows = [bit for bit in registers if bit not in along]
        room = _BITS_OF_A_ROW_IN_A_THREAD - (len(registers) - len(rows))
        sharing = [bit for bit in reversed(along[_BITS_THAT_COALESCE:]) if bit in threads]
        for row, part in list(zip(rows, sharing, strict=False))[: max(room, 0)]:
            threads[threads.index(part)], registers[registers.index(row)] = row, part
        lanes = len(layout.lanes)
        return Layout(tuple(registers), tuple(threads[:lanes]), tuple(threads[lanes:]))

    def _by_program(self, shape: Shape, axis: int, vector: int, least: int) -> Layout:
        """A program has the same threads in every tile, so its scalars are wherever its tiles are."""
        lanes, threads = self.machine.lanes, self.machine.lanes * self.warps // self.programs
        own_lanes, own_warps = min(threads, lanes), max(threads // lanes, 1)
        own = coalesced(shape[1:] or (1,), max(axis - 1, 0), vector, own_lanes, own_warps, least)
        columns = own.threads + axis_bits(shape)[0]
        return Layout(own.registers, columns[: log2(lanes)], columns[log2(lanes) :])

    def run(self) -> None:
        self._spread_from_dots([op for op in self.body.walk() if op.opcode == "dot"])
        values = [v for op in self.body.walk() for v in (*op.operands, *op.results) if self.in_registers(v)]
        starts: list[tuple[Value, Op | None]] = [(access.operands[0], access) for access in self.accesses]
        starts += [(value, None) for value in values]
        # Larger tiles go first, since a small one's layout says nothing of the tile that it is broadcast to.
        for value, access in sorted(starts, key=lambda start: -start[0].type.size):
            if access is not None:
                self._spread(self._settle(access, None))
            elif value.layout is None:
                self._spread([(value, self._unanchored(value.shape))])

    def _spread_from_dots(self, dots: list[Op]) -> None:
        """All results go before any operand."""
        for op in dots:
            op.result.layout = op.attrs["dot"].layout("c")
        for op in dots:
            self._spread([(op.result, op.result.held), (op.operands[2], op.result.held)], again=op.result)
        for op in dots:
            plan = op.attrs["dot"]
            left = plan.instruction.left
            if not plan.instruction.asynchronous and not plan.scalar:
                factors = (pair for pair in zip(op.operands, OPERANDS, strict=False) if pair[1] != "c")
                offers = [(value, plan.layout(name)) for value, name in factors]
                self._spread([offer for offer in offers if not self._would_repeat_much(*offer, _REPEATED_FOR_A_DOT)])
            elif plan.instruction.a_scales:
                self._spread([(op.operands[at], plan.layout(OPERANDS[at])) for at in (3, 4)])
            elif plan.instruction.asynchronous and (plan.transposes_left or not loaded(op.operands[left])):
                self._spread([(op.operands[left], plan.layout("ab"[left]))])

    def _would_repeat_much(self, tile: Value, layout: Layout | None, most: int) -> bool:
        """Whether threads with copies would spend over so many instructions on it, beyond their even share."""
        if layout is None or tile.layout is not None or not self.in_registers(tile):
            return False
        share = max(tile.type.size // (self.machine.lanes * self.warps), 1)
        surplus, makers, work = len(layout.offsets) - share, set(), [tile]
        for value in work if surplus > 0 else ():
            is_open = self.in_registers(value) and value.layout is None and value.type.size == tile.type.size
            if is_open and value.op and value.op not in makers and is_arithmetic(value.op):
                makers.add(value.op)
                work += value.op.operands
        return surplus * sum(map(instructions_of, makers)) > most

    def _unanchored(self, shape: Shape) -> Layout:
        """If tiles of this shape are reduced to something large, each thread keeps the reduced axis to itself."""
        for op in self.reductions:
            kept = op.results[0]
            if op.operands[0].shape == shape and kept.type.size >= self.machine.lanes * self.warps:
                reduced = axis_bits(shape)[op.attrs["axis"]]
                others = sorted(bit for bits in axis_bits(shape) for bit in bits if bit not in reduced)
                layout = (kept.held or self.default(kept.shape)).through(tuple(others))
                return layout._replace(registers=layout.registers + reduced)
        return self.default(shape)

    def _spread(self, work: _Offers, again: Value | None = None) -> None:
        """A tile takes the first layout that is offered. `again` has one already, and passes it on all the same."""
        for value, layout in work:  # breadth first: the list grows as we go
            if layout is None or not self.in_registers(value) or (value.layout is not None and value is not again):
                continue
            if value is again:
                again = None
            value.layout = layout
            for twin in self.twins.get(value, ()):
                if twin.layout is None:
                    twin.layout = layout
                    work += [(other, layout) for other in self.same[twin]]
                    self._reach_users(twin, layout, work)
            work += [(other, layout) for other in self.same.get(value, ())]
            if value.op is not None:
                self._reach_maker(value.op, layout, work)
            self._reach_users(value, layout, work)

    def _reach_maker(self, op: Op, layout: Layout, work: _Offers) -> None:
        if op.opcode in _GLOBAL:
            work += self._settle(op, layout)
        elif op.opcode not in (*CONTROL, "dot"):
            work += [(other, layout) for other in op.results]
            sources = op.operands[1:] if op.opcode == "gather" else op.operands
            needed = operand_layout(op, layout)
            if op.opcode != "broadcast" or not self._would_repeat_much(sources[0], needed, _REPEATED_FOR_A_BROADCAST):
                work += [(source, needed) for source in sources]

    def _reach_users(self, value: Value, layout: Layout, work: _Offers) -> None:
        for user in self.users[value]:
            if user.opcode in _GLOBAL:
                work += self._settle(user, layout)
            elif user.opcode not in (*CONTROL, "dot") and (user.opcode != "gather" or value is user.operands[1]):
                work += [(result, result_layout(user, layout)) for result in user.results]
                work += [(other, layout) for other in user.operands if user.opcode == "reduce"]

    def _settle(self, op: Op, offered: Layout | None) -> _Offers:
        """An access takes the layout that reaches it, unless converting to a better one is cheaper."""
        if "layout" in op.attrs:
            return []
        layout = self._cheapest(op, offered) if offered else self._own_choice(op)
        op.attrs["layout"] = self._in_every_thread(op) or layout  # its users still get the one that suits them
        return [(value, layout) for value in (*op.results, *access_operands(op))]

    def _in_every_thread(self, op: Op) -> Layout | None:
        """A few integers, such as the pages of a tile, are loaded by all. They then serve any layout for nothing."""
        tile = op.operands[2].type
        are_few = tile.dtype.is_integer and tile.size <= _FEW_INTEGERS and tile.bytes < VECTOR_BYTES
        if op.opcode != "load" or not are_few or self.programs > 1 or any(map(self.in_registers, op.operands)):
            return None
        registers = tuple(1 << bit for bit in range(log2(tile.size)))
        return Layout(registers, (0,) * log2(self.machine.lanes), (0,) * log2(self.warps))

    def _own_choice(self, op: Op) -> Layout:
        """Loaded tiles may meet in arithmetic and so should agree. They take the longest vector among their like.

        It is no longer than one that fills a store's instruction: that store would write each sector in two halves.
        """
        shape, axis = op.operands[0].shape, op.attrs["access"].axis
        alike = [
            other for other in self.accesses if (other.operands[0].shape, other.attrs["access"].axis) == (shape, axis)
        ]
        full = [_vector(other) for other in alike if _is_full_store(other)]
        common = self._coalesced(shape, axis, min([max(map(_vector, alike)), *full]))
        best = self._coalesced(shape, axis, _vector(op), _least_vector(op))
        return common if op.opcode == "load" and _access_cost(op, common) <= 2 * _access_cost(op, best) else best

    def _cheapest(self, op: Op, offered: Layout) -> Layout:
        shape, axis, lanes = op.operands[0].shape, op.attrs["access"].axis, self.machine.lanes
        warps_bytes = len(offered.offsets) * lanes * op.operands[2].dtype.bytes
        converting = 2 * warps_bytes // _LINE_BYTES + _CONVERSION_LATENCY  # a write and a read
        vector, least = _vector(op), _least_vector(op)
        options = [(offered, 0), (self._coalesced(shape, axis, vector, least), converting + _BARRIER_LATENCY)]
        if offered.warps:  # with the same warps, a conversion needs no barrier
            options.append((coalesced(shape, axis, vector, lanes, offered.warps, least), converting))
        return min(options, key=lambda option: _access_cost(op, option[0]) + option[1])[0]
