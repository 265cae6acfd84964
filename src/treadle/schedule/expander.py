"""Turns a scheduled loop into plain code. It is the only way in which a loop is pipelined.

At step t, an op of stage s works on iteration t - s, and is predicated on that being one of the loop's. The steady
loop runs the steps in which the stages that hold dots need no predicate, since a matrix unit works best in
straight-line code. The steps before are a prologue, and those after an epilogue. With no dots, or with dots only in
the last stage, there is no epilogue.

With a load in stage 0 and a sum in stage 1:

    x = load(0) if 0 < trips
    for k in range(trips):
        next = load(k + 1) if k + 1 < trips
        total += x
        x = next

A value is named by its original and an iteration, counted from the steady loop's counter. What a step needs and has
not computed, an earlier step has: it becomes a carried value of the steady loop. Index arithmetic is recomputed
instead.

In a loop of batches, each stage runs for all of a batch's trips before the next stage starts. The loads then wait for
memory together, which those of different steps cannot: a warp has only a few counters of what is on its way.

    for k in range(0, trips - 1, 2):
        x0, x1 = load(k), load(k + 1)
        total = total + x0 + x1
    for k in range(trips // 2 * 2, trips):
        total += load(k)
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby, product

from treadle.analysis.liveness import registers_of
from treadle.analysis.queries import is_arithmetic
from treadle.ir import Block, Builder, Effect, Op, Value, effect_of
from treadle.ir.opcodes import CONTROL
from treadle.schedule.loop import LoopSchedule

Key = tuple[Value, int]
_REGISTERS_WORTH_A_BRANCH = 32
_SMALL_BATCHES = (4, 2, 1)
_ON_VIEWS = ("from_shared", "gather", "from_tensor", "to_tensor")  # these may be given one that was never made


def name_carried_values(loop: Op) -> None:
    """Have an op of the body give each carried value, so that the schedule says when it is passed on."""
    (body,) = loop.blocks
    end, own = body.ops.pop(), set(body.ops)
    for index, value in enumerate(end.operands):
        if value.op not in own:
            end.operands[index] = Builder(body, loop.span).emit("hint", value)
            end.operands[index].layout = value.layout
    body.ops.append(end)


def expand(schedule: LoopSchedule) -> tuple[list[Op], list[Value]]:
    """The ops that replace a counted loop, and its results."""
    expander = _Expander(schedule)
    return expander.in_batches() if schedule.batch > 1 else expander.in_steps()


class _Phase:
    """The prologue, the steady body or the epilogue, while it is built."""

    def __init__(self, expander: _Expander, base: Value, earlier: Callable[[Key], Value]) -> None:
        self.expander, self.base, self.earlier = expander, base, earlier
        self.builder = Builder(Block(), expander.loop.span)
        self.values: dict[Key, Value] = {}

    def get(self, value: Value, iteration: int) -> Value:
        expander, key = self.expander, (value, iteration)
        if value not in expander.inner:
            return value
        if key not in self.values:
            if value is expander.counter:
                self.values[key] = self.builder.emit("add", self.base, self.builder.const(iteration, value.dtype))
            elif value.op is not None and expander.is_recomputed(value.op):
                self.copy(value.op, iteration)
            else:
                return self.earlier(key)
        return self.values[key]

    def copy(self, op: Op, iteration: int) -> Op:
        twin = op.clone({value: self.get(value, iteration) for value in op.inputs()})
        self.builder.block.ops.append(twin)
        self.values.update({(old, iteration): new for old, new in zip(op.results, twin.results, strict=True)})
        return twin

    def nothing(self, like: Value) -> Value:
        """What stands for a value that was never computed. Nothing that has an effect reads it."""
        zero = self.builder.emit("const", type=like.type, value=0.0 if like.dtype.is_float else 0)
        zero.layout = like.layout if like.type.in_memory else None
        return zero

    def step(self, step: int, stages: range, certain: range = range(0)) -> None:
        """The ops of `stages`, where stage s works on iteration `step` - s. Those of `certain` need no predicate."""
        order = [(op, stage) for op, stage in self.expander.order if stage in stages]
        for stage, pairs in groupby(order, key=lambda pair: pair[1]):
            ops, iteration = [op for op, _ in pairs], step - stage
            active = None
            if stage not in certain:  # the counter is unsigned, so an iteration before the first is a huge one
                active = self.builder.emit("lt", self.get(self.expander.counter, iteration), self.expander.trips)
            if active is None or (all(map(_is_harmless, ops)) and not self._updates_much(ops)):
                self._run(ops, iteration, active, steady=bool(certain))
                continue
            while ops[0].opcode == "dot_wait" and not ops[0].results:  # waiting for nothing is harmless
                self._run([ops.pop(0)], iteration, None, steady=bool(certain))
            self._run_if(ops, iteration, active)

    def _updates_much(self, ops: list[Op]) -> bool:
        """Whether a branch is cheaper than selects, which need registers for both the old sums and the new.

        It also keeps the assembler from moving arithmetic in among dots.
        """
        carried = (argument for op in ops for argument, _ in self.expander.passed_on(op))
        is_computing = all(map(is_arithmetic, ops)) or any(op.opcode == "dot" for op in ops)
        return is_computing and sum(map(registers_of, carried)) >= _REGISTERS_WORTH_A_BRANCH

    def _run(self, ops: list[Op], iteration: int, active: Value | None, steady: bool) -> None:
        builder = self.builder
        for op in ops:
            twin = self.copy(op, iteration)
            if op.opcode == "dot_wait" and steady:
                twin.attrs["pending"] = self.expander.dots_after(op)
            if op.opcode in ("load", "copy_in", "prefetch") and active is not None:
                mask = twin.operands[1]
                builder.block.ops.pop()
                twin.operands[1] = builder.emit("and", mask, builder.broadcast(active, mask.shape))
                twin.operands[1].layout = mask.layout
                builder.block.ops.append(twin)
            for argument, value in self.expander.passed_on(op):
                new = self.get(value, iteration)
                if active is not None:
                    old = self.get(argument, iteration)
                    new = builder.emit("select", builder.broadcast(active, new.shape), new, old)
                    new.layout = argument.layout
                self.values[argument, iteration + 1] = new

    def _run_if(self, ops: list[Op], iteration: int, active: Value) -> None:
        made = [(value, iteration) for op in ops if not self.expander.is_recomputed(op) for value in op.results]
        passed = [argument for op in ops for argument, _ in self.expander.passed_on(op)]
        unchanged = [self.get(argument, iteration) for argument in passed]
        keys, outside = made + [(argument, iteration + 1) for argument in passed], dict(self.values)
        with self.builder.inside(Block()) as then:
            self._run(ops, iteration, None, steady=False)
            self.builder.op("yield", [self.values[key] for key in keys])
        with self.builder.inside(Block()) as otherwise:
            self.builder.op("yield", [self.nothing(value) for value, _ in made] + unchanged)
        branch = self.builder.op("if", [active], [], [then, otherwise])
        branch.results = [value.like(branch) for value, _ in keys]
        self.values = outside | dict(zip(keys, branch.results, strict=True))


def _is_harmless(op: Op) -> bool:
    """Whether `op` may run for an iteration that the loop does not have.

    Safe because a load is then masked off, arithmetic never traps, and what they give is dropped or passed over.
    """
    if op.opcode in ("dot_wait", "prefetch"):
        return not op.results
    if op.attrs.get("speculative"):
        return True
    if op.opcode in ("load", "copy_in"):
        return effect_of(op) is Effect.READ
    unpredictable = any(inner.opcode in (*CONTROL, *_ON_VIEWS, "inline_asm") for inner in op.walk())
    return effect_of(op) is Effect.NONE and not unpredictable


def _sizes_of_batches(batch: int, trips: int | None) -> list[int]:
    """The trips that are left over go in smaller ones."""
    if trips is None:
        return [batch, *(size for size in _SMALL_BATCHES if size < batch)]
    return [size for size in (batch * (trips >= batch), trips % batch) if size]


class _Expander:
    def __init__(self, schedule: LoopSchedule) -> None:
        self.schedule, self.loop = schedule, schedule.loop
        self.order = schedule.final_order()
        self.stage = dict(self.order)
        self.counter, self.trips = schedule.body.args[0], self.loop.operands[1]
        self.inner = {*schedule.body.args, *(value for op in schedule.ops for value in op.results)}
        self.initial = dict(zip(schedule.body.args[1:], self.loop.operands[3:], strict=True))
        dots = [stage for op, stage in self.order if op.opcode in ("dot", "dot_start")] or [schedule.stages - 1]
        self.certain = range(min(dots), max(dots) + 1)
        self.arguments: dict[Key, Value] = {}
        self.results: dict[Key, Value] = {}
        self.steady = Op("for", attrs=self.loop.attrs.copy(), span=self.loop.span)

    def is_recomputed(self, op: Op) -> bool:
        view = op.opcode in ("broadcast", "reshape", "permute")  # carrying a broadcast would carry every copy
        return view or (is_arithmetic(op) and op.result.layout is None)

    def passed_on(self, op: Op) -> list[tuple[Value, Value]]:
        return [(argument, value) for argument, value in self.schedule.carried.items() if value.op is op]

    def dots_after(self, wait: Op) -> int:
        """How many dots the steady loop has surely started since the one that `wait` is for."""
        ops = [op for op, _ in self.order]
        starts = [op for op in ops if op.opcode == "dot_start"]
        own = next((op for op in starts if op.attrs["id"] == wait.attrs["id"]), None)
        if own is None:
            return 0
        this_step = sum(ops.index(op) < ops.index(wait) for op in starts)
        steps = self.stage[wait] - self.stage[own]
        if steps and self.stage[own] != self.certain[-1]:  # it may date from the prologue, which skips some dots
            return this_step
        return steps * len(starts) + this_step - starts.index(own) - 1

    def _carry(self, key: Key) -> Value:
        if key not in self.arguments:
            self.arguments[key], self.results[key] = key[0].like(), key[0].like(self.steady)
        return self.arguments[key]

    def _after_loop(self, key: Key) -> Value:
        self._carry(key)
        return self.results[key]

    def in_batches(self) -> tuple[list[Op], list[Value]]:
        """A loop for each size of batch. Each goes on from where the last one ended."""
        builder, values, dtype = Builder(Block(), self.loop.span), list(self.initial.values()), self.counter.dtype
        zero, _, one = self.loop.operands[:3]
        done = zero
        for size in _sizes_of_batches(self.schedule.batch, self.trips.constant):
            length = builder.const(size, dtype)
            batches = builder.emit("div", builder.emit("sub", self.trips, done), length)
            loop = Op("for", [zero, batches, one, *values], attrs=self.loop.attrs.copy(), span=self.loop.span)
            loop.blocks = [self._batch(size, done, length)]
            values = loop.results = [argument.like(loop) for argument in self.initial]
            builder.block.ops.append(loop)
            done = builder.emit("add", done, builder.emit("mul", batches, length))
        return builder.block.ops, values

    def _batch(self, size: int, done: Value, length: Value) -> Block:
        number, arguments = self.counter.like(), {(argument, 0): argument.like() for argument in self.initial}
        builder = Builder(Block([number, *arguments.values()]), self.loop.span)
        body = _Phase(self, builder.emit("add", done, builder.emit("mul", number, length)), arguments.__getitem__)
        body.builder = builder
        for stage, trip in product(range(self.schedule.stages), range(size)):
            own = range(stage, stage + 1)
            body.step(trip + stage, own, certain=own)
        builder.op("yield", [body.get(argument, size) for argument in self.initial])
        return builder.block

    def in_steps(self) -> tuple[list[Op], list[Value]]:
        first, last, stages = self.certain[0], self.certain[-1], self.schedule.stages
        setup = Builder(Block(), self.loop.span)
        zero, peeled = (setup.const(number, self.counter.dtype) for number in (0, last - first))
        steps = setup.emit("sub", setup.emit("max", self.trips, peeled), peeled) if last > first else self.trips
        prologue: _Phase = _Phase(self, zero, lambda key: self.initial.get(key[0]) or prologue.nothing(key[0]))
        body, epilogue = _Phase(self, self.counter.like(), self._carry), _Phase(self, steps, self._after_loop)
        for step in range(last):
            prologue.step(step, range(step + 1))
        body.step(last, range(stages), self.certain)
        for step in range(stages - 1 - first):
            epilogue.step(last + step, range(first + step + 1, stages))
        results = [
            epilogue.get(argument, last - min(first, self.stage[value.op]))
            for argument, value in self.schedule.carried.items()
            if value.op is not None
        ]
        following: list[Value] = []
        while len(following) < len(self.arguments):  # passing one value on may need another carried
            value, iteration = list(self.arguments)[len(following)]
            following.append(body.get(value, iteration + 1))
        body.builder.op("yield", following)
        body.builder.block.args = [body.base, *self.arguments.values()]
        self.steady.operands = [zero, steps, self.loop.operands[2], *(prologue.get(*key) for key in self.arguments)]
        self.steady.results, self.steady.blocks = list(self.results.values()), [body.builder.block]
        return [*setup.block.ops, *prologue.builder.block.ops, self.steady, *epilogue.builder.block.ops], results
