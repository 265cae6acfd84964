import json

import pytest

from treadle.abi.plan import Places
from treadle.ir import Block, Builder, Op, Value
from treadle.ir.types import i1, i32
from treadle.schedule.loop import LoopSchedule


@pytest.fixture
def loop():
    """a = i + i; b = a + carried; c = if: b * b; d = i * i; the next carried value is d."""
    counter, carried = Value(i32.scalar), Value(i32.scalar)
    builder = Builder(Block([counter, carried]))
    a = builder.emit("add", counter, counter)
    b = builder.emit("add", a, carried)
    with builder.inside(Block()) as arm:
        builder.op("yield", [builder.emit("mul", b, b)])
    c = builder.op("if", [Value(i1.scalar)], [i32.scalar], [arm, arm.clone({})])
    d = builder.emit("mul", counter, counter)
    builder.op("yield", [d])
    return LoopSchedule(Op("for", blocks=[builder.block])), a.op, b.op, c, d.op


def test_clusters_take_insertions_anywhere(loop):
    schedule, *_ = loop
    middle = schedule.cluster_at_back()
    last, first = schedule.cluster_at_back(), schedule.cluster_at_front()
    before_last = schedule.cluster_before(last)
    assert schedule.clusters == [first, middle, before_last, last]


def test_the_three_insertions(loop):
    schedule, a, *_ = loop
    early, late = schedule.cluster_at_back(), schedule.cluster_at_back()
    assert schedule.insert_if_absent(a, 1, late)
    assert not schedule.insert_if_absent(a, 0, early)
    assert not schedule.insert_minimum(a, 2, early)
    assert not schedule.insert_minimum(a, 1, late)
    assert schedule.insert_minimum(a, 1, early)
    assert schedule.insert_minimum(a, 0, late)
    schedule.insert(a, 3, late)
    assert (schedule.places[a], schedule.stages) == ((3, late), 4)


@pytest.mark.parametrize("through_carried", [False, True])
def test_dependencies_follow_captures_and_on_request_carried_values(loop, through_carried):
    schedule, a, b, c, d = loop
    assert schedule.insert_dependencies(c, 0, schedule.cluster_at_back(), through_carried)
    assert set(schedule.places) == ({a, b, d} if through_carried else {a, b})


def test_a_whole_loops_dependencies_go_to_their_earliest_user(loop):
    schedule, a, b, c, d = loop
    first, second = schedule.cluster_at_back(), schedule.cluster_at_back()
    schedule.insert(a, 2, first)
    schedule.insert(c, 1, second)
    schedule.insert_all_dependencies()
    assert schedule.places[a] == schedule.places[b] == (1, second)
    assert d not in schedule.places


def test_shrinking_drops_empty_stages_at_both_ends_and_survives_no_ops(loop):
    schedule, a, b, *_ = loop
    schedule.shrink_to_fit()
    assert schedule.stages == 1
    cluster, schedule.stages = schedule.cluster_at_back(), 9
    schedule.insert(a, 2, cluster)
    schedule.insert(b, 4, cluster)
    schedule.shrink_to_fit()
    assert (schedule.stages, schedule.places[a].stage, schedule.places[b].stage) == (3, 0, 2)


def test_splitting_moves_only_what_is_ahead(loop):
    schedule, a, b, c, _ = loop
    cluster = schedule.cluster_at_back()
    for op in (a, b, c):
        schedule.insert(op, 0, cluster)
    assert schedule.split_cluster_before(a) is cluster and len(schedule.clusters) == 1
    assert schedule.split_cluster_before(b) is cluster
    assert schedule.in_earlier_cluster(a, b) and schedule.in_same_cluster(b, c)


def test_order_within_an_iteration_and_within_a_step(loop):
    schedule, a, b, c, d = loop
    first, second = schedule.cluster_at_back(), schedule.cluster_at_back()
    schedule.insert(a, 0, second)
    schedule.insert(b, 1, first)
    schedule.insert(d, 1, first)
    assert schedule.is_before(a, b) and schedule.is_before(b, d) and not schedule.is_before(d, b)
    assert schedule.final_order() == [(b, 1), (d, 1), (a, 0), (c, 1)]  # c has no place, and is not lost
    assert "cluster -: <if" in schedule.dump()


def test_reading_back_keeps_empty_clusters_and_stages(loop):
    schedule, a, *_ = loop
    _, middle, _ = (schedule.cluster_at_back() for _ in range(3))
    schedule.insert(a, 1, middle)
    schedule.stages = 4
    again = LoopSchedule(schedule.loop).read_back(Places(*json.loads(json.dumps(schedule.serialise()))))
    assert (again.stages, len(again.clusters), again.dump()) == (4, 3, schedule.dump())
