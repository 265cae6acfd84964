"""How long a piece of work takes, in milliseconds."""

from __future__ import annotations

import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.runtime import drivers, targets
from treadle.runtime.errors import ArgumentError, DriverError

Work = Callable[[], object]

_MAX_RUNS_IN_A_GRAPH = 2000
_STATISTICS: dict[str, Any] = {"min": np.min, "max": np.max, "mean": np.mean, "median": np.median, "all": np.asarray}


_thread = threading.local()


class TimedOnCpu(UserWarning):
    """A benchmark's kernels have arguments in host memory."""


def note_launch_on_cpu() -> None:
    _thread.ran_on_cpu = True


class Prepared(NamedTuple):
    """Work with a step before each run that is not to be timed. Whoever just calls it gets both."""

    prepare: Work
    run: Work

    def __call__(self) -> None:
        self.prepare()
        self.run()


def _steps(work: Work) -> Prepared:
    return work if isinstance(work, Prepared) else Prepared(lambda: None, work)


def do_bench(
    fn: Work,
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Run `fn` for about `warmup` ms, then time it for about `rep` ms: on the GPU, with L2 emptied before each run.

    Gives the `quantiles` of the times or, with none, their "min", "max", "mean" or "median", or "all" of them.
    """
    summary = summary_for(quantiles, return_mode)
    work = _without_gradients(fn, grad_to_none)
    _thread.ran_on_cpu = False
    work()  # compiles, and shows whether torch is using the GPU
    if _thread.ran_on_cpu:
        message = "do_bench is timing the interpreter or the simulator, which says nothing of the time on a GPU"
        warnings.warn(f"{message}: `treadle explain` models that", TimedOnCpu, stacklevel=2)
    times = _event_times if drivers.torch_queries() else _clock_times
    start = time.perf_counter()
    times(work, 3)
    each = (time.perf_counter() - start) * 1000 / 3
    times(work, int(warmup / each))
    return summary(times(work, max(int(rep / each), 3)))


def do_bench_cudagraph(
    fn: Work,
    rep: float = 20,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Like `do_bench`, but replays a graph of about `rep` ms of runs, with no time on the host and a warm cache."""
    summary = summary_for(quantiles, return_mode)
    work = _without_gradients(fn, grad_to_none)
    work()
    if not drivers.torch_queries():
        raise DriverError("do_bench_cudagraph needs torch on a GPU")
    cuda = sys.modules["torch"].cuda
    each = max(min(_event_times(work, 3)), 1e-3)
    count = min(max(int(rep / each), 1), _MAX_RUNS_IN_A_GRAPH)
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        for _ in range(count):
            work()
    return summary([total / count for total in _event_times(graph.replay, 10, cold=False)])


def _without_gradients(fn: Work, tensors: Iterable[Any] | None) -> Work:
    kept = list(tensors or ())
    if not kept:
        return fn

    def work() -> None:
        for tensor in kept:
            tensor.grad = None
        fn()

    return work


def summary_for(quantiles: Sequence[float] | None, mode: str) -> Callable[[list[float]], Any]:
    if mode not in _STATISTICS:
        raise ArgumentError(f"return_mode is one of {', '.join(_STATISTICS)}, not {mode!r}")
    if quantiles is None:
        return lambda times: _STATISTICS[mode](times).tolist()
    return lambda times: np.quantile(times, quantiles).squeeze().tolist()


def _event_times(work: Work, count: int, cold: bool = True) -> list[float]:
    torch = sys.modules["torch"]
    ballast = torch.empty(64 << 20 if cold else 0, dtype=torch.int32, device="cuda")
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    prepare, run = _steps(work)
    for start, end in spans:
        prepare()
        ballast.zero_()  # which also keeps the GPU busy while the host prepares the launch
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in spans]


def _clock_times(work: Work, count: int) -> list[float]:
    """For work on the CPU, or on a GPU that torch is not using."""
    device = targets.default_device()
    times = []
    prepare, run = _steps(work)
    for _ in range(count):
        prepare()
        start = time.perf_counter()
        run()
        if device:
            drivers.gpu().synchronize(device)
        times.append((time.perf_counter() - start) * 1000)
    return times
