"""A block that runs several programs gives the bits of as many blocks, whichever ways those programs go."""

import dataclasses

import numpy as np
import pytest
from building import aligned, normal
from snippets import kernel

from treadle.simulator import SimulationError, simulate
from treadle.support.regions import Region

ROWS, WIDTH = 11, 256
OPENING = "row, i = tl.program_id(0), tl.arange(0, 256); at = row * 256 + i; n = tl.load(counts + row)\n"
SIDE_BY_SIDE = {
    "a sum": "v = tl.load(x + at); tl.store(y + at, v / tl.sum(v * v))",
    "sums along each axis": """
v = tl.load(x + at).reshape(8, 32)
tl.store(y + at, (tl.sum(v, 0)[None, :] * tl.sum(v, 1)[:, None]).trans().reshape(256))""",
    "a sum that all programs share": "tl.store(y + at, tl.load(x + at) * tl.sum(tl.load(x + i)))",
    "a position": "tl.store(y + row, tl.argmax(tl.load(x + at), 0) + tl.num_programs(0))",
    "an early return": """
if n == 0:
    return
tl.store(y + at, tl.load(x + (n - 1) * 256 + i))""",
    "an access that no program makes": """
if n > 100:
    tl.store(y + at, tl.load(x + 100000000))""",
    "a loop that no program reaches": """
if n > 100:
    for k in range(1000000000):
        tl.store(y + at, k)""",
    "two arms": """
if n % 2:
    v = tl.load(x + at)
else:
    v = tl.exp(tl.load(x + i))
tl.store(y + at, v)""",
    "loops of unequal length": """
total = tl.zeros((256,), tl.float32)
for k in range(n):
    total += tl.load(x + k * 256 + i) * k
    tl.store(y + at, total)
tl.store(y + row * 256, tl.sum(total))""",
    "what a program stored before": """
tl.store(y + at, tl.load(x + at))
tl.store(y + at, tl.load(y + row * 256 + 255 - i) + n)""",
    "an atomic at one address": "tl.atomic_add(y, 1.0)",
    "a scan of integers": "tl.store(y + at, tl.cumsum((tl.load(x + at) > 0).to(tl.int32), 0))",
    "a gather": "tl.store(y + at, tl.gather(tl.load(x + at), (i * n) % 256, 0))",
}
IN_TURN = {
    "a scan of floats": "tl.store(y + at, tl.cumsum(tl.load(x + at), 0))",
    "a dot": "v = tl.load(x + at).reshape(16, 16).to(tl.float16); tl.store(y + at, tl.dot(v, v).reshape(256))",
}


def run(body, **options):
    x, y = normal(ROWS, WIDTH, dtype=np.float32), aligned(np.zeros((ROWS, WIDTH), np.float32))
    counts = aligned(np.array([3, 0, 7, 1, 0, 0, 2, 11, 4, 0, 5], np.int32))
    launched = kernel(["x", "y", "counts"], OPENING + body)[(ROWS,)](x, y, counts, **options)
    return y.view(np.uint32), launched.binary


@pytest.mark.parametrize(("target", "count"), [("sm90", 2), ("sm90", 16), ("gfx942", 8)])
@pytest.mark.parametrize("name", SIDE_BY_SIDE)
def test_programs_side_by_side_give_the_same_bits(name, target, count, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    (alone, _), (packed, binary) = run(SIDE_BY_SIDE[name]), run(SIDE_BY_SIDE[name], programs_per_block=count)
    assert binary.summary.plan.grid.packed == count
    np.testing.assert_array_equal(packed, alone)


@pytest.mark.parametrize("name", IN_TURN)
def test_programs_that_cannot_be_side_by_side_take_turns(name, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    (alone, _), (packed, binary) = run(IN_TURN[name]), run(IN_TURN[name], programs_per_block=4)
    assert binary.summary.plan.grid.in_turn == 4
    np.testing.assert_array_equal(packed, alone)


def test_programs_that_wait_for_each_other_keep_a_block_each(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    body = "while tl.atomic_cas(y.to(tl.pointer_type(tl.int32)), row, row + 1) != row:\n    pass"
    result, binary = run(body, programs_per_block=4)
    assert result[0, 0] == ROWS and not binary.contract.takes_grid


def test_only_programs_that_exist_and_get_there_can_fail_an_assertion(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    run("tl.device_assert(row < 11)\nif n > 0:\n    tl.device_assert(n != 0)", programs_per_block=8, debug=True)
    with pytest.raises(SimulationError, match="seven"):
        run("if n > 0:\n    tl.device_assert(n != 7, 'seven')", programs_per_block=8, debug=True)


@pytest.mark.parametrize("body", ["tl.store(y + at, tl.load(x + at))", "pass"])
def test_the_simulator_finds_a_dependent_launch_that_does_not_wait(body, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    _, binary = run(body)
    assert binary.contract.is_dependent and not run(body, without="dependent")[1].contract.is_dependent
    hasty = dataclasses.replace(binary, assembly=binary.assembly.replace("griddepcontrol.wait;", ""))
    array = normal(ROWS, WIDTH, dtype=np.float32)
    with pytest.raises(SimulationError, match="the launch before"):
        simulate(hasty, (1,), [array.ctypes.data] * 3, [Region("array", array.ctypes.data, array.nbytes)])
