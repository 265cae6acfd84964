"""Kernels that hand data over are quiet as compiled, and are stopped without a barrier, a fence or an ordering."""

import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle import simulator
from treadle.simulator import SimulationError

TARGETS = ["sm90", "gfx90a", "gfx942"]
N, PROGRAMS = 512, 5


@treadle.jit
def under_a_lock(x, total, state, N: tl.constexpr):
    """The first holder of the lock sets the total, and the others add to it."""
    i = tl.arange(0, N)
    part = tl.load(x + tl.program_id(0) * N + i)
    while tl.atomic_cas(state, 0, 1) == 1:
        pass
    if tl.load(state + 1) == 0:
        tl.atomic_xchg(state + 1, 1)
    else:
        part += tl.load(total + i)
    tl.store(total + i, part)
    tl.atomic_xchg(state, 0)


@treadle.jit
def last_one_sums(x, total, state, N: tl.constexpr):
    i = tl.arange(0, N)
    own = x + tl.program_id(0) * N + i
    tl.store(own, tl.load(own) + 1)
    if tl.atomic_add(state, 1) == tl.num_programs(0) - 1:
        whole = tl.zeros((N,), tl.float32)
        for program in range(tl.num_programs(0)):
            whole += tl.load(x + program * N + i) - 1
        tl.store(total + i, whole)
        tl.store(state, 0)


@treadle.jit
def in_a_chain(x, total, state, N: tl.constexpr):
    """Each program waits for the one after it, so all are resident at once."""
    i, turn = tl.arange(0, N), tl.num_programs(0) - 1 - tl.program_id(0)
    while tl.atomic_add(state, 0, sem="acquire") != turn:
        pass
    tl.store(total + i, tl.load(total + i) + tl.load(x + turn * N + i))
    tl.atomic_add(state, 1, sem="release")


@treadle.jit
def by_atomics(x, total, state, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.atomic_add(total + i, tl.load(x + tl.program_id(0) * N + i))


@treadle.jit
def with_no_atomics(x, total, state, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(total + i, tl.load(total + i) + tl.load(x + tl.program_id(0) * N + i))


HANDING_OVER = [under_a_lock, last_one_sums, in_a_chain]


def require_right_sums(kernel, warps=4):
    x = np.arange(1, PROGRAMS * N + 1, dtype=np.float32).reshape(PROGRAMS, N)
    total, expected = np.zeros(N, np.float32), x.sum(0)
    kernel[(PROGRAMS,)](x, total, np.zeros(2, np.int32), N, num_warps=warps)
    assert (total == expected).all()


def mutate(monkeypatch, pattern, replacement=""):
    def mutated(binary, *launch, original=simulator.simulate):
        assembly, count = re.subn(pattern, replacement, binary.assembly)
        assert count
        return original(replace(binary, assembly=assembly), *launch)

    monkeypatch.setattr(simulator, "simulate", mutated)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kernel", [*HANDING_OVER, by_atomics])
def test_a_right_kernel_is_quiet(monkeypatch, kernel, target):
    monkeypatch.setenv("TREADLE_TARGET", target)
    for seed, warps in enumerate((4, 1, 4)):
        monkeypatch.setenv("TREADLE_SIM_SEED", str(seed))
        require_right_sums(kernel, warps)


@pytest.mark.parametrize("kernel", HANDING_OVER)
@pytest.mark.parametrize(
    ("target", "pattern", "replacement"),
    [
        ("sm90", r"atom\.(acq_rel|acquire)", "atom.release"),
        ("sm90", r"(atom|red)\.(acq_rel|release)", r"\1.relaxed"),
        ("sm90", r"\.gpu\.", ".cta."),
        ("sm90", r"bar\.sync.*(?=(\n(?!bar|st\.|ld\.).*)*\n.*(atom|red)\.(acq_rel|release))", ""),
        ("gfx90a", r"buffer_wbinvl1_vol", ""),
        ("gfx942", r"buffer_inv sc1", ""),
        ("gfx942", r"buffer_wbl2 sc1", ""),
    ],
)
def test_a_weakened_hand_over_is_reported(monkeypatch, kernel, target, pattern, replacement):
    monkeypatch.setenv("TREADLE_TARGET", target)
    mutate(monkeypatch, pattern, replacement)
    with pytest.raises(SimulationError, match=r"race: element \d+ of `\w+` is \w+ by thread"):
        require_right_sums(kernel)


@pytest.mark.parametrize("target", TARGETS)
def test_a_race_between_programs_stops_unless_it_is_let_through(monkeypatch, target):
    monkeypatch.setenv("TREADLE_TARGET", target)
    with pytest.raises(SimulationError, match=r"of `total` is read by (.|\n)*TREADLE_SIM_BETWEEN_PROGRAMS=0") as caught:
        require_right_sums(with_no_atomics)
    assert [site.span.file for site in caught.value.sites] == [__file__] * 2
    monkeypatch.setenv("TREADLE_SIM_BETWEEN_PROGRAMS", "0")
    require_right_sums(with_no_atomics)


@treadle.jit
def twice(first, second, N: tl.constexpr):
    i = tl.arange(0, N)
    for trip in tl.static_range(2):
        tl.store((second if trip else first) + (i + trip * N // 2) % N, trip + 1)


@pytest.mark.parametrize("target", TARGETS)
def test_two_stores_from_one_source_line_need_their_barrier(monkeypatch, target):
    monkeypatch.setenv("TREADLE_TARGET", target)
    x = np.zeros(N + 3, np.int32)
    twice[(1,)](x[:N], x[3:], N)
    assert (x[3:] == 2).all()
    mutate(monkeypatch, r"bar\.sync.*|s_barrier")
    with pytest.raises(SimulationError) as caught:
        twice[(1,)](x[:N], x[3:], N)
    in_first, in_second = map(int, re.findall(r"element (\d+) of `(?:first|second)`", caught.value.message))
    assert in_first == in_second + 3


@treadle.jit
def scatter(indices, out, trips, N: tl.constexpr):
    i = tl.arange(0, N)
    for trip in range(trips):
        tl.store(out + tl.load(indices + i), i, mask=i < (trip + 1) * 200)


@pytest.mark.parametrize("target", TARGETS)
def test_one_store_may_have_duplicate_addresses(monkeypatch, target):
    monkeypatch.setenv("TREADLE_TARGET", target)
    out = np.zeros(7, np.int32)
    scatter[(1,)](np.arange(N, dtype=np.int32) % 7, out, 3, N)
    assert (out % 7 == np.arange(7)).all()


@treadle.jit
def product(a, b, c, K, STAGED: tl.constexpr, TILES: tl.constexpr):
    i, program = tl.arange(0, 64), tl.program_id(0)
    rows = (program * 64 + i)[:, None] * K + i[None, :]
    if STAGED:
        for k in range(0, K, 64):
            tl.store(a + rows + k, tl.full((64, 64), 2, tl.float16))
        tl.debug_barrier()
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        total = tl.dot(tl.load(a + rows + k), tl.load(b + (k + i[:, None]) * 64 + i[None, :]), total)
    tl.store(c + (program % TILES * 64 + i)[:, None] * 64 + i[None, :], total + program)


def multiply(programs, staged, tiles):
    a, b = np.ones((64 * programs, 512), np.float16), np.ones((512, 64), np.float16)
    c = np.zeros((tiles, 64, 64), np.float32)
    return product[(programs,)](a, b, c, 512, staged, tiles).binary, c


def test_tma_needs_the_proxy_fence_after_the_kernel_s_own_stores(monkeypatch, only_strategies):
    only_strategies(tma=True, depth=3)
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    assert (multiply(1, staged=True, tiles=1)[1] == 1024).all()
    mutate(monkeypatch, r"fence\.proxy\.async(\.global)?;", "fence.proxy.async.shared::cta;")
    with pytest.raises(SimulationError, match=r"proxy fence: element \d+ of `a`"):
        multiply(1, staged=True, tiles=1)


def test_programs_race_even_if_one_block_runs_them_in_turn(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    monkeypatch.setenv("TREADLE_SIM_MULTIPROCESSORS", "1")
    blocks = multiply(1, staged=False, tiles=1)[0].contract.resident_blocks
    with pytest.raises(SimulationError, match=rf"of program \({blocks}, 0, 0\).* of program \(0, 0, 0\)"):
        multiply(blocks + 1, staged=False, tiles=blocks)


@treadle.jit
def reread(x, out, trips, N: tl.constexpr):
    i, total = tl.arange(0, N), tl.zeros((N,), tl.float32)
    for trip in range(trips):
        total += tl.load(x + (i + trip % 4 * N))
    tl.store(out + i, total * 0)


def test_memory_follows_the_bytes_touched_and_not_the_trips_the_programs_or_the_storage(monkeypatch):
    def peak(programs, trips, elements):
        x, out = np.zeros(elements, np.float32), np.ones(N, np.float32)
        tracemalloc.start()
        try:
            reread[(programs,)](x, out, trips, N)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setenv("TREADLE_TARGET", "sm80")
    reread[(1,)](np.zeros(4 * N, np.float32), np.zeros(N, np.float32), 16, N)  # compiles
    least = peak(2, 16, 4 * N)
    assert max(peak(2, 160, 4 * N), peak(20, 16, 4 * N), peak(2, 16, 1 << 20)) < 1.5 * least
