"""Chooses each loop's recipe, and sends the operands of its dots through the LDS, in steps that a policy can place.

A load that feeds a dot becomes a load, a `to_shared`, and a `from_shared` for each layout that needs it. Where only
a part of K is prefetched, there are two reads: the second takes the first one's result, and adds the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count

from treadle.analysis.queries import Flow, is_arithmetic, is_innermost_loop, users_in
from treadle.ir import Block, Builder, Effect, Function, Op, Value, effect_of
from treadle.ir.layouts import Layout, axis_bits, log2
from treadle.layout import banks as lds
from treadle.layout.mfma import MfmaPlan, feeding_dots
from treadle.layout.movement import stays_in_thread
from treadle.layout.rules import operand_layout, registers_of
from treadle.passes.dead_code import remove_dead_code
from treadle.schedule.kernel import Plan

_FOR_ADDRESSES = 40  # registers, with those that the fragments of two iterations overlap by


def _set_levels(ops: Sequence[Op]) -> list[Op]:
    """The dots among `ops`, each with the {level} that counts the dots in a row which feed its a or b."""
    feeding, dots = feeding_dots(ops), [op for op in ops if op.opcode == "dot"]
    for dot in dots:
        above = (other.attrs["level"] + (at < 2) for at, v in enumerate(dot.operands) for other in feeding.get(v, ()))
        dot.attrs["level"] = max(above, default=0)
    return dots


def _choose_recipe(hints: Sequence[str], dots: Sequence[Op], overlap: bool) -> tuple[str, str]:
    if all(dot.attrs["plan"].scalar for dot in dots):
        return "none", "the loop has no MFMA"
    chained = any(dot.attrs["level"] for dot in dots)
    for hint in hints:
        if hint == "auto" and not overlap:
            return "none", "overlap is switched off, or there are no registers for it"
        if hint == "auto":
            return ("attention", "one dot feeds another") if chained else ("local-prefetch", "no dot feeds another")
        if hint != "attention" or chained:
            return hint, "schedule_hint asks for it"
    return "none", "`attention` is for loops in which one dot feeds another"


class Stager:
    def __init__(self, function: Function, plan: Plan, hints: Sequence[str], banks: int, registers: int) -> None:
        """`registers` is the most that a thread may have."""
        self.function, self.plan, self.hints, self.banks, self.registers = function, plan, hints, banks, registers
        self.numbers = count()

    def run(self) -> None:
        for loop in [op for op in self.function.walk() if op.opcode == "for" and is_innermost_loop(op)]:
            if dots := _set_levels(loop.blocks[0].ops):
                self._stage_loop(loop, dots)
        remove_dead_code(self.function.body)

    def _stage_loop(self, loop: Op, dots: list[Op]) -> None:
        (body,) = loop.blocks
        recipe, reason = _choose_recipe(self.hints, dots, self.plan.overlap)
        if any(op.opcode == "directive" for op in body.ops):
            recipe, reason = "none", "the loop has directives of its own"
        pipelined = min(self.plan.depth, loop.attrs.get("num_stages") or self.plan.depth) > 1
        reads = self._through_lds(body, dots) if pipelined else {}
        if not reads and recipe in ("local-prefetch", "attention"):
            recipe, reason = "none", "no operand is staged in the LDS" if pipelined else "the loop has only one stage"
        loop.attrs.update(recipe=recipe, pipelined=pipelined)
        if recipe == "local-prefetch" and self.plan.prefetch:
            loads = (op for op in body.ops if op.opcode == "load")
            needed = sum(map(registers_of, (*body.args, *(op.result for op in (*reads, *loads))))) + _FOR_ADDRESSES
            whole = recipe in self.hints and needed <= self.registers
            reason += f"; {'all' if whole else 'the first half'} of K is prefetched"
            for read, rest in reads.items():
                read.attrs["prefetch"] = "tight" if needed > self.registers else "roomy"
                if rest and not whole:
                    _read_rest_later(body, read, rest)
        self.function.decide(loop, "recipe", recipe, reason)

    def _through_lds(self, body: Block, dots: list[Op]) -> dict[Op, int]:
        """Gives the new reads, each with the index bit that tells the halves of K apart, or 0."""
        users, feeding = users_in(body), feeding_dots(body.ops)
        addresses = Flow(self.function.body).upstream(
            v for op in body.walk() if op.opcode == "load" for v in op.operands
        )
        wanted: dict[Op, dict[Value, tuple[int, int]]] = {}
        for dot in dots:
            for index, operand in enumerate(dot.operands[:2]):
                for load, value, bit in _loads_behind(operand, _second_half(dot, index), set(body.ops), feeding):
                    wanted.setdefault(load, {}).setdefault(value, (dot.attrs["level"], bit))
        reads: dict[Op, int] = {}
        for load, needs in wanted.items():
            tile = load.result
            small = sum(extent > 1 for extent in tile.shape) < 2 or tile.type.size < 1 << len(tile.layout.threads)
            # Safe because the load keeps its pointers, mask and `other`, and only its result takes another way. The
            # barriers around each write and read come from the usual dataflow, and the simulator checks them.
            if not small and effect_of(load) is Effect.READ and load.result not in addresses:
                reads |= self._stage_load(body, load, needs, users[load.result])
        return reads

    def _stage_load(self, body: Block, load: Op, needs: dict[Value, tuple[int, int]], users: list[Op]) -> dict[Op, int]:
        """`needs` has the load's result, or its conversions, with the level of their dot and their bit of K."""
        old = load.result
        loaded = load.results[0] = old.like(load)
        converts = [user for user in users if user.opcode == "convert" and user.result in needs]
        if len(converts) < len(users):
            needs.setdefault(old, (0, 0))
        # Safe because its operands are computed for any layout, and its vectors grow no wider than was proved.
        if all(value.layout is None for value in load.operands):
            loaded.layout = load.attrs["layout"] = self._loading_layout(load, [value.layout for value in needs])
        builder, reads, replaced, view = Builder(Block(), load.span), {}, {}, None
        for value, (level, bit) in needs.items():
            if stays_in_thread(loaded.layout, value.layout):
                replaced[value] = builder.emit("convert", loaded)
            else:
                if view is None or not self.plan.frugal:  # a copy for each reader, laid out for that one
                    number, bits = next(self.numbers), log2(old.type.size)
                    view = builder.emit("to_shared", loaded, layout=loaded.layout, buffer=number, level=level)
                    view.layout = lds.conflict_free(loaded.layout, value.layout, bits, old.dtype.bytes, self.banks)
                replaced[value] = builder.emit("from_shared", view)
                reads[builder.block.ops[-1]] = bit if bit in value.layout.registers else 0
            replaced[value].layout = value.layout
        number = next(self.numbers)
        for op in (load, *builder.block.ops) if reads else ():
            op.attrs["operand"] = number
        position = body.ops.index(load) + 1
        body.ops[position:position] = builder.block.ops
        body.ops = [op for op in body.ops if op not in converts]
        body.substitute(replaced)
        return reads

    def _loading_layout(self, load: Op, readers: Sequence[Layout]) -> Layout:
        """One that transposes is preferred, since it serves a reader that does not, too."""
        access, shape, size = load.attrs["access"], load.result.shape, load.result.dtype.bytes
        vector, along = access.run if access.realigned else access.width, axis_bits(shape)[access.axis]
        choices = (lds.loading_layout(shape, access.axis, vector, size, reader) for reader in readers)
        return min(choices, key=lambda choice: sum(bit for bit in choice.registers if bit not in along))


def _read_rest_later(body: Block, read: Op, rest: int) -> None:
    attrs = {"rest": rest, "operand": read.attrs["operand"]}
    second = Op("from_shared", [read.operands[0], read.result], (), attrs, (), read.span)
    second.results = [read.result.like(second)]
    body.substitute({read.result: second.result})
    body.ops.insert(body.ops.index(read) + 1, second)


def _second_half(dot: Op, operand: int) -> Layout:
    """The index bit of the second half of K, if that has reads of its own. As a layout, it can pass through ops."""
    plan, shape = dot.attrs["plan"], dot.operands[operand].shape
    splits = isinstance(plan, MfmaPlan) and plan.slab < plan.extent("k")
    return Layout(axis_bits(shape)[len(shape) - 1 - operand][-1:] if splits else (), (), ())


def _loads_behind(
    value: Value, marker: Layout, body: set[Op], feeding: dict[Value, frozenset[Op]]
) -> Iterator[tuple[Op, Value, int]]:
    """The loads that `value` comes from: each with its result as that is needed, and where `marker` lies in it."""
    work, seen = [(value, marker)], {value}
    for value, marker in work:
        op = value.op
        if op is None or op not in body or value.layout is None or feeding[value]:
            continue
        load = op.operands[0].made_by("load") if op.opcode == "convert" else value.made_by("load")
        if load is not None and load in body:
            yield load, value, sum(marker.registers)
        elif is_arithmetic(op) or op.opcode == "convert":
            work += [(source, operand_layout(op, marker) or marker) for source in op.operands if source not in seen]
            seen.update(op.operands)
