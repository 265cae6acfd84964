"""Sends the operands of a loop's dots through shared memory in steps that can be placed apart, as CDNA needs.

    x = load ...                        x = load ...                 in a layout that suits global memory
    a = convert x                 ->    view = to_shared x           laid out to have no bank conflicts
    dot a, ...                          a = from_shared view

A direct load skips the registers. It has two slots or more, and fills the others while one is read:

                                        copy = copy_in ...
                                        view = copy_wait copy

Where only half is read ahead, there are two reads: the second takes the first one's result, and adds the rest. The
halves are those of k; or, where one read covers all of that, those of the larger operand's rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from treadle.abi.contract import within_reach
from treadle.abi.plan import LoopPlan
from treadle.analysis.queries import (
    feeding_dots,
    fills_with_zeros,
    is_arithmetic,
    is_innermost_loop,
    users_in,
)
from treadle.hardware.machine import Machine
from treadle.ir import Block, Builder, Effect, Function, Op, OpId, Space, Value, effect_of, tile
from treadle.ir.layouts import Layout, SharedLayout, axis_bits, log2
from treadle.ir.matrix import OPERANDS
from treadle.layout import banks
from treadle.layout.addresses import Relayer, can_load_in
from treadle.layout.movement import stays_in_thread
from treadle.layout.rules import operand_layout
from treadle.schedule.facts import KernelFacts, Obstacle, refusal
from treadle.schedule.scheduling import Scheduling


class Need(NamedTuple):
    """How a dot needs a loaded tile."""

    level: int  # the dot's
    second_half: int  # the index bit that tells the halves apart, or 0


def loops_with_dots(function: Function) -> list[Op]:
    """The innermost `for` loops that have a dot at their own level."""
    loops = (op for op in function.walk() if op.opcode == "for" and is_innermost_loop(op))
    return [loop for loop in loops if any(op.opcode == "dot" for op in loop.blocks[0].ops)]


def dot_levels(ops: Sequence[Op]) -> dict[Op, int]:
    """For each dot among `ops`, the number of dots in a row that feed its a or b."""
    feeding, levels = feeding_dots(ops), dict[Op, int]()
    for dot in (op for op in ops if op.opcode == "dot"):
        a, b, total, *scales = (feeding.get(value, frozenset()) for value in dot.operands)
        factors = a.union(b, *scales)
        levels[dot] = max([0, *(levels[other] + 1 for other in factors), *(levels[other] for other in total)])
    return levels


def operand_loads(body: Block) -> dict[Op, dict[Value, Need]]:
    """The loads that feed the block's dots, each with its result or the conversions of it that they need."""
    feeding, own = feeding_dots(body.ops), set(body.ops)
    wanted: dict[Op, dict[Value, Need]] = {}
    for dot, level in dot_levels(body.ops).items():
        for operand, marker in _factors(dot):
            for load, value, bit in _loads_behind(operand, marker, own, feeding):
                if effect_of(load) is Effect.READ:
                    wanted.setdefault(load, {}).setdefault(value, Need(level, bit))
    return wanted


def stage_operands(function: Function, scheduling: Scheduling) -> None:
    if not scheduling.facts.machine.stages_operands and not scheduling.plan.staged_loads:
        return
    stager, waiting = _Stager(function, scheduling), set(scheduling.plan.staged_loads)
    for loop in loops_with_dots(function):
        (body,) = loop.blocks
        for dot, level in dot_levels(body.ops).items():
            dot.attrs["level"] = level
        users = users_in(body)
        for load, needs in operand_loads(body).items():
            if load.attrs["id"] in waiting:
                waiting.remove(load.attrs["id"])
                stager.stage(body, load, needs, users[load.result])
    for key in waiting:
        reason = "it is volatile, or feeds no dot of an innermost loop"
        raise refusal(scheduling.facts.ops[key], "stages this load in shared memory", Obstacle(reason))


class _Stager:
    def __init__(self, function: Function, scheduling: Scheduling) -> None:
        self.facts, self.machine, self.plan = scheduling.facts, scheduling.facts.machine, scheduling.plan
        self.buffers, self.relayer = count(), Relayer(function)

    def stage(self, body: Block, load: Op, needs: dict[Value, Need], users: list[Op]) -> None:
        needs, builder = with_other_users(load, needs, users), Builder(Block(), load.span)
        converts = [user for user in users if user.opcode == "convert" and user.result in needs]
        if load.attrs["id"] in self.plan.direct_loads:
            replaced = self._load_directly(builder, load, needs, trip=body.args[0])
        else:
            replaced = self._read_for_each(builder, self._loaded(load, needs), needs)
        if any(op.opcode == "from_shared" for op in builder.block.ops):
            for op in (load, *builder.block.ops):
                op.attrs["operand"] = load.attrs["id"]
        position = body.ops.index(load) + 1
        body.ops[position:position] = builder.block.ops
        body.ops = [op for op in body.ops if op not in converts]
        body.substitute(replaced)

    def _loaded(self, load: Op, needs: dict[Value, Need]) -> Value:
        """A new result for `load`, in the layout that suits global memory if its addresses can be had in that."""
        layout = _loading_layout(load, [value.register_layout for value in needs], self.machine)
        load.results[0] = load.result.like(load)
        if can_load_in(load, layout):
            self.relayer.lay_out(load, layout)
            load.result.layout = layout
        return load.result

    def _load_directly(self, builder: Builder, load: Op, needs: dict[Value, Need], trip: Value) -> dict[Value, Value]:
        layouts = direct_layouts(load, needs, self.facts)
        if isinstance(layouts, Obstacle):
            raise refusal(load, "has this load go straight to shared memory", layouts)
        ((value, need),), old = needs.items(), load.result
        self.relayer.lay_out(load, layouts[0])
        load.opcode, load.attrs["buffer"] = "copy_in", f"operand {next(self.buffers)}"
        load.attrs["slots"] = self.plan.direct_slots
        load.operands.append(trip)
        load.results[0] = Value(tile(old.dtype, old.shape, Space.SHARED), load, old.name)
        view = builder.emit("copy_wait", load.result, level=need.level)
        load.result.layout = view.layout = layouts[1]
        return {value: _read(builder, view, value.register_layout, need)}

    def _read_for_each(self, builder: Builder, loaded: Value, needs: dict[Value, Need]) -> dict[Value, Value]:
        held, view, replaced = loaded.register_layout, None, {}
        for value, need in needs.items():
            wanted = value.register_layout
            if stays_in_thread(held, wanted):
                replaced[value] = builder.emit("convert", loaded)
                replaced[value].layout = wanted
            else:
                if view is None or not self.plan.minimal_scratch:  # a copy for each reader, laid out for that one
                    name = f"operand {next(self.buffers)}"
                    view = builder.emit("to_shared", loaded, layout=held, buffer=name, level=need.level)
                    view.layout = banks.conflict_free(
                        held, wanted, log2(value.type.size), value.dtype.bytes, self.machine
                    )
                replaced[value] = _read(builder, view, wanted, need)
        return replaced


def _read(builder: Builder, view: Value, layout: Layout, need: Need) -> Value:
    read = builder.emit(
        "from_shared", view, second_half=need.second_half if need.second_half in layout.registers else 0
    )
    read.layout = layout
    return read


def with_other_users(load: Op, needs: dict[Value, Need], users: list[Op]) -> dict[Value, Need]:
    """`needs`, and the load's own result if anything takes that but the conversions for dots."""
    if all(user.opcode == "convert" and user.result in needs for user in users):
        return needs
    return needs | {load.result: needs.get(load.result, Need(0, 0))}


def direct_layouts(load: Op, needs: dict[Value, Need], facts: KernelFacts) -> tuple[Layout, SharedLayout] | Obstacle:
    """Of the threads that would make this load straight into shared memory, and of the tile there."""
    if not facts.machine.has_direct_loads:
        return Obstacle(f"{facts.machine.name} loads no vectors that way")
    roots = load.attrs.get("roots", ())
    if len(roots) != 1 or within_reach(roots[0]) in facts.waived or not fills_with_zeros(load):
        return Obstacle("that takes a pointer into one argument of under 2 GiB, and fills with zeros")
    if len(needs) > 1:
        return Obstacle("its tile is read in several layouts")
    layouts = banks.for_direct_load(load, next(iter(needs)).register_layout, facts.machine)
    if layouts is None or not can_load_in(load, layouts[0]):
        return Obstacle("that takes an aligned vector of 16 bytes for each thread, which the dot can read as it lies")
    return layouts


def _loading_layout(load: Op, readers: Sequence[Layout], machine: Machine) -> Layout:
    """One that transposes is preferred, since it serves a reader that does not, too."""
    along = axis_bits(load.result.shape)[load.attrs["access"].axis]
    choices = (banks.loading_layout(load, reader, machine) for reader in readers)
    return min(choices, key=lambda choice: sum(bit for bit in choice.registers if bit not in along))


def obstacle_to_ping_pong(loop: Op, warps: int, machine: Machine) -> Obstacle | None:
    ops = list(loop.walk())
    if warps != 2 * machine.schedulers:
        return Obstacle(f"ping-pong is for blocks of {2 * machine.schedulers} waves")
    if any(op.opcode == "inline_asm" and effect_of(op) is not Effect.NONE for op in ops):
        return Obstacle("ping-pong counts barriers, and inline assembly may hold one")
    if any(dot_levels(loop.blocks[0].ops).values()):
        return Obstacle("ping-pong is for loops in which no dot feeds another")
    return None


def staged_reads(body: Block) -> list[Op]:
    return [op for op in body.ops if "second_half" in op.attrs]


def read_ahead(body: Block, plan: LoopPlan[OpId]) -> None:
    """Mark the reads that work on the next iteration, and split off the half that does not."""
    for read in staged_reads(body) if plan.read_ahead else ():
        read.attrs["read_ahead"] = "tight" if plan.is_tight else "roomy"
        if plan.read_ahead == "half" and (rest := read.attrs["second_half"]):
            second = Op("from_shared", [read.operands[0], read.result], span=read.span)
            second.attrs, second.results = {"rest": rest, "operand": read.attrs["operand"]}, [read.result.like(second)]
            body.substitute({read.result: second.result})
            body.ops.insert(body.ops.index(read) + 1, second)


def mark_speculative(body: Block, loads: Sequence[OpId]) -> None:
    """Safe because an operand's buffer is its own, and a tile that is written or read in vain reaches no dot."""
    for op in body.ops:
        if op.opcode in ("to_shared", "from_shared") and op.attrs.get("operand") in loads:
            op.attrs["speculative"] = True


def _factors(dot: Op) -> Iterator[tuple[Value, Layout]]:
    """The operands but for the sums, each with the index bit, if any, that only the second half of the MFMAs sets.

    As a layout, that bit can pass through ops.
    """
    plan = dot.attrs["dot"]
    for name, operand in zip(OPERANDS, dot.operands, strict=False):
        if name != "c":
            yield operand, Layout(tuple(filter(None, plan.columns(name, plan.last_step))), (), ())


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
