"""Times one launch under many plans, in its own grid and in smaller ones."""

import fcntl
import math
import random
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch

from treadle.analysis.queries import holds_dot
from treadle.compare.copies import Copies
from treadle.compat.beside import launching
from treadle.errors import TreadleError
from treadle.runtime import drivers
from treadle.runtime.compiled import variant
from treadle.runtime.launch import arguments
from treadle.runtime.schedules import schedule_of, with_schedule

SMALLER_GRIDS = (100, 700, 5000)  # programs: under a wave, a few for each SM, and a few waves
ROUNDS, ROUNDS_WHEN_SLOW, SLOW_MICROSECONDS = 7, 3, 1000
LEAD_IN = 5
MAX_COPY_BYTES = 6 << 30
MAX_PACKED_ELEMENTS = 64  # of one tile, in a thread


def _changes(kernel, programs):
    """Words of a schedule file's `plan` table, for the neighbours of the kernel's own plan. The plainest are first."""
    function, own = kernel.specialization.function, dict(schedule_of(kernel).plan)
    loops = [op for op in function.walk() if op.opcode in ("for", "while")]
    if any(map(holds_dot, loops)):
        stages = kernel.specialization.options.num_stages
        for depth in dict.fromkeys((stages, 2, 3, 4)):
            yield from ({"roles": roles, "persistent": roles, "depth": depth, "blocks": 0} for roles in (False, True))
        yield from ({"depth": 6}, {"roles": False, "depth": 1}, {"blocks": 1}, {"blocks": 2})
        yield from ({"roles": False, "persistent": False, "tma": False, "depth": depth} for depth in (2, 3))
        yield from ({word: not own[word]} for word in ("tma", "persistent", "overlap", "turns", "frugal"))
    elif any(map(holds_dot, function.body.ops)):
        yield from ({"depth": 1}, {"tma": False}, {"frugal": True})
    else:
        largest = max(value.type.size for op in function.walk() for value in op.results)
        threads = 32 * max(kernel.metadata.num_warps, 4)
        counts = [count for count in (2, 4, 8, 16, 32, 64) if largest * count <= MAX_PACKED_ELEMENTS * threads]
        yield from ({"pack": count, "batch": 1, "blocks": 0} for count in (1, *counts))
        for packed in dict.fromkeys((1, own.get("pack", 1))) if loops else ():
            yield from ({"pack": packed, "batch": batch, "prefetch": True} for batch in (2, 4, 8, 16))
    yield from ({"prefetch": not own["prefetch"], "batch": 1}, {"blocks": int(not own["blocks"])})
    if programs > SMALLER_GRIDS[-1]:
        yield from ({"in_turn": count, "pack": 1} for count in (2, 8))


def _rivals(kernel, grid, goes_on):
    """The kernel itself, and each other code that a change gives."""
    found, start = {kernel.binary.assembly: kernel}, schedule_of(kernel)
    along = next((axis for axis in range(3) if grid[axis] >= 8), 0)
    own = {word: value for word, value in start.plan if word != "frugal"}
    own = {"batch": 1} | own | {"along": along}
    for change in _changes(kernel, math.prod(grid)):
        if not goes_on():
            break
        wishes = start._replace(plan=tuple((own | change).items()), loops=(), lock=None)
        with suppress(TreadleError):
            rival = variant(with_schedule(kernel.specialization, wishes), kernel.src, kernel.widths, kernel.failed)
            found.setdefault(rival.binary.assembly, rival)
    return list(found.values())


def _shrunk(grid, programs):
    """The first programs of a grid, with its last axes cut first."""
    extents = list(grid)
    for axis in (2, 1, 0):
        others = math.prod(extents) // extents[axis]
        extents[axis] = max(min(extents[axis], programs // others), 1)
    return tuple(extents)


@cache
def _larger_than_l2():
    return torch.zeros(64 << 20, device="cuda")


@contextmanager
def _alone(lock_file):
    """Other processes go on compiling, and wait for their turn to time."""
    with open(lock_file, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _nothing():
    torch.cuda._sleep(1)


def _round(starts, prepare):
    """In a new order each time, and after some that are not counted: the first few of a round take 0.4 µs longer."""
    order = random.sample(range(len(starts)), len(starts))
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(LEAD_IN + len(starts))]
    torch.cuda._sleep(400_000)  # so that the host gets ahead
    for start, (before, after) in zip([_nothing] * LEAD_IN + [starts[at] for at in order], spans, strict=True):
        prepare()
        _larger_than_l2().sum()
        before.record()
        start()
        after.record()
    torch.cuda.synchronize()
    times = dict(zip(order, spans[LEAD_IN:], strict=True))
    return [1000 * before.elapsed_time(after) for _, (before, after) in sorted(times.items())]


def _microseconds(starts, prepare):
    """The lower quartile of each, since a busy host only ever adds to a time."""
    rounds = [_round(starts, prepare)]
    count = ROUNDS_WHEN_SLOW if min(rounds[0]) > SLOW_MICROSECONDS else ROUNDS
    rounds += [_round(starts, prepare) for _ in range(count - 1)]
    return np.quantile(rounds, 0.25, axis=0).round(2).tolist()


class Study:
    """Made before the program's own launch. All else runs on copies of what that writes."""

    def __init__(self, call, function, grid):
        self.call, self.grid = call, grid
        self.copies = Copies(function, call.leaves, MAX_COPY_BYTES)

    def _starter(self, kernel, grid):
        stream = drivers.current_stream(self.call.device.ordinal)
        return partial(kernel.launcher(self.call.device), *grid, stream, *arguments.slots_of(self.copies.leaves))

    def _has_the_same_bits(self, kernel):
        for copy in self.copies.all:
            copy.reset()
        self._starter(kernel, self.grid)()
        return all(torch.equal(copy.own, copy.spare) for copy in self.copies.all)

    def _tritons_launch(self):
        """A function of the grid and the stream, or None if no Triton here can run the kernel."""
        moved = replace(self.call, leaves=self.copies.leaves)
        with suppress(Exception):
            return launching.variant_for(moved).starter(moved)

    def timed(self, kernel, lock_file, goes_on):
        """The binaries of the plans, their times by grid, and Triton's."""
        kernels, triton = _rivals(kernel, self.grid, goes_on), self._tritons_launch()
        for each in kernels:
            each.launcher(self.call.device)
        grids = [self.grid, *(_shrunk(self.grid, n) for n in SMALLER_GRIDS if 3 * n < math.prod(self.grid))]
        stream, times = drivers.current_stream(self.call.device.ordinal), {}
        with _alone(lock_file):
            if differing := [each for each in kernels if not self._has_the_same_bits(each)]:
                print(f"{kernel.name}: {len(differing)} of {len(kernels)} plans give other bits", flush=True)
            for grid in grids:
                starts = [self._starter(each, grid) for each in kernels]
                starts += [partial(triton, grid, stream)] if triton else []
                times[grid] = _microseconds(starts, self.copies.reset_inputs)
        tritons = {grid: each.pop() for grid, each in times.items()} if triton else {}
        return [each.binary for each in kernels], times, tritons
