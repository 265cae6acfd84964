"""Any schedule that the checker accepts must give the plain loop's bits, and read nothing that it would not."""

import random

import numpy as np
import pytest
from building import Built, aligned, normal

import treadle
import treadle.language as tl
from treadle.abi.contract import disjoint, guards_on
from treadle.analysis.aliasing import AliasAnalysis
from treadle.passes.naming import number_ops
from treadle.planner.loops import policy
from treadle.schedule.checker import IllegalSchedule, check
from treadle.schedule.loop import LoopSchedule


@treadle.jit
def indirect(x, rows, out, n):
    cols = tl.arange(0, 16)
    total, older, old = tl.zeros((16,), tl.float32), 1.0, 2.0
    for i in range(n):
        row = tl.load(x + tl.load(rows + i) * 16 + cols, mask=cols < 13, other=7.0)
        total = total * 0.5 + row * older
        older, old = old, tl.sum(row)
    tl.store(out + cols, total + old)


@treadle.jit
def nested(x, rows, out, n):
    cols, total, seen = tl.arange(0, 16), tl.zeros((16,), tl.float32), 0
    for i in range(n):
        for j in range(i, -1, -2):
            total = total * 0.75 + tl.load(x + j * 16 + cols)
        if tl.load(rows + i) % 2 == 0:
            total -= tl.load(x + i * 16 + cols)
            seen += 1
        tl.store(out + 16 + i, tl.max(total))
    for i in range(1, 3 * n, 3):
        total += tl.load(x + i // 3 * 16 + cols) * seen
    tl.store(out + cols, total)


@treadle.jit
def recurrence(x, rows, out, n):
    """Each iteration reads what the one before stored, and chases a pointer."""
    at = 0
    for i in range(n):
        at = tl.load(rows + at)
        tl.store(out + i + 1, tl.load(out + i) * 0.5 + tl.load(x + at * 16))


@treadle.jit
def chained(q, k, out, n):
    rows = tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tile = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    qs, acc, peak = tl.load(q + rows), tl.zeros((64, 32), tl.float32), tl.zeros((64,), tl.float32)
    for i in range(n):
        ks = tl.load(k + i * 1024 + tile)
        scores = tl.dot(qs, ks.T)
        peak = tl.maximum(peak, tl.max(scores, 1))
        acc = tl.dot((scores - peak[:, None]).to(tl.float16), tl.load(k + (n - 1 - i) * 1024 + tile), acc * 0.5)
    tl.store(out + rows, acc)


@treadle.jit
def accumulated(q, k, out, n):
    rows = tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tile = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    acc = tl.zeros((64, 32), tl.float32)
    for _ in range(n):
        acc += tl.dot(tl.load(q + rows), tl.load(k + tile))
        k += 1024
    tl.store(out + rows, acc)


def arguments(kernel, trips):
    """Exactly as much memory as the plain loop reads, so that the interpreter reports any more."""
    if kernel in (chained, accumulated):
        return normal(64, 32), normal(trips, 32, 32), normal(64, 32, dtype=np.float32), trips
    rows = aligned(np.random.default_rng(trips).permutation(trips).astype(np.int32))
    return normal(trips, 16, dtype=np.float32), rows, normal(32, dtype=np.float32), trips


def wandering(seed):
    """A policy that takes a random walk from the default one, through legal schedules."""
    chance = random.Random(seed)

    def propose(loop, strategy, aliasing, default=policy._proposed):
        schedule = default(loop, strategy, aliasing)
        for _ in range(40):
            other = LoopSchedule(loop).read_back(schedule.serialise())
            op, move = chance.choice(other.ops), chance.randrange(3)
            if move == 0:
                other.insert(op, other.places[op].stage, other.cluster_before(chance.choice(other.clusters)))
            else:  # it goes a stage later, with all that follows it or uses it
                for later in other.ops[other.ops.index(op) :]:
                    if later is op or move == 1 or op in other.upstream(later):
                        other.insert(later, other.places[later].stage + 1, other.places[later].cluster)
            other.shrink_to_fit()
            try:
                check(other, aliasing)
            except IllegalSchedule:
                continue
            schedule = other if other.stages <= 5 else schedule
        return schedule

    return propose


@pytest.mark.parametrize("kernel", [indirect, nested, recurrence, chained, accumulated], ids=lambda k: k.__name__)
@pytest.mark.parametrize("roles", [False, True])
def test_random_legal_schedules_give_the_plain_loops_bits(kernel, roles, monkeypatch):
    built, deepest = Built(kernel, *arguments(kernel, 3)), 0
    expected = [built.run(built.program.function, arguments=arguments(kernel, trips)) for trips in range(8)]
    for seed in range(roles * 100, roles * 100 + 10):
        with monkeypatch.context() as patch:
            patch.setattr(policy, "_proposed", wandering(seed))
            scheduling = built.scheduled(depth=3, producer=roles, persistent=True, tma=True, overlap=seed % 2)
        deepest = max(deepest, *(schedule.stages for _, schedule in scheduling.loops))
        for trips in range(8):
            assert built.run(scheduling.function, arguments=arguments(kernel, trips)) == expected[trips], (seed, trips)
    assert deepest >= 3


@pytest.mark.parametrize("kernel", [indirect, chained, accumulated], ids=lambda k: k.__name__)
@pytest.mark.parametrize("without", [(), ("roles",), ("roles", "tma")])
def test_random_legal_schedules_have_no_race_and_change_no_bit_of_the_assembly_s_result(kernel, without, monkeypatch):
    built = Built(kernel, *arguments(kernel, 3), without=without)
    default = built.binary()
    for seed in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(policy, "_proposed", wandering(seed))
            binary = built.binary()
        for trips in (0, 1, 2, 6):
            given = arguments(kernel, max(trips, 1))[:3] + (trips,)  # noqa: RUF005
            assert built.run(binary, arguments=given, seed=seed) == built.run(default, arguments=given)


def _staged(kernel, stage_of):
    function = Built(kernel, *arguments(kernel, 3)).program.function
    number_ops(function)
    schedule = LoopSchedule(next(op for op in function.walk() if op.opcode == "for"))
    cluster = schedule.cluster_at_back()
    for op in schedule.ops:
        schedule.insert(op, stage_of(op), cluster)
    return schedule, function


def test_a_use_before_its_value_is_named():
    schedule, function = _staged(indirect, lambda op: int(op.opcode == "load" and not op.result.shape))
    with pytest.raises(IllegalSchedule, match=r"before the load at .*test_expander.py:\d+, but it uses that result"):
        check(schedule, AliasAnalysis(function.body))


def test_a_load_may_not_pass_a_store_through_its_own_argument():
    schedule, function = _staged(recurrence, lambda op: 2 * (op.opcode == "store"))
    with pytest.raises(IllegalSchedule, match=r"the load at .* in the next iteration before the store"):
        check(schedule, AliasAnalysis(function.body))


def test_passing_a_store_through_another_argument_asks_the_launch_to_keep_them_apart():
    schedule, function = _staged(nested, lambda op: 2 * (op.opcode == "store"))
    assert check(schedule, AliasAnalysis(function.body)) == {disjoint(0, 2), disjoint(1, 2)}
    with pytest.raises(IllegalSchedule):
        check(schedule, AliasAnalysis(function.body, guards_on([0, 1, 2])))
