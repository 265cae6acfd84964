"""`autotune`, `heuristics` and `testing`. A `do_bench` of the test's own makes the choice certain."""

import inspect
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import treadle
import treadle.language as tl
from treadle import Config, testing
from treadle.runtime import knobs
from treadle.runtime.autotuner import Autotuner
from treadle.runtime.errors import AutotunerError
from treadle.runtime.tuning import timing

CONFIGS = [Config({"BLOCK": block}) for block in (4096, 4, 16, 8)]


@treadle.jit
def count(total, scaled, chosen, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 1024)
    tl.atomic_add(total, n)
    tl.store(scaled, tl.load(scaled) * 2)
    tl.store(chosen, BLOCK)


class Bench:
    """Says that the nearer a block is to 16, the faster it is."""

    def __init__(self):
        self.chosen, self.timed = np.zeros(1, np.int32), []

    def __call__(self, call, quantiles):
        call(), call()
        self.timed.append(int(self.chosen[0]))
        return [abs(self.timed[-1] - 16)] * len(quantiles)


def test_with_no_gpu_the_first_that_fits_is_taken():
    tuned, chosen = treadle.autotune(CONFIGS, ["n"])(count), np.zeros(1, np.int32)
    tuned[(1,)](total := np.zeros(1, np.int32), np.ones(1), chosen, 5)
    assert (chosen[0], total[0], tuned.best_config) == (4, 5, Config({"BLOCK": 4}))


def test_a_choice_for_the_interpreter_does_not_bind_a_simulated_chip(monkeypatch):
    tuned = treadle.autotune([Config({"BLOCK": 4}, num_warps=warps) for warps in (64, 2)], [])(count)
    for target, warps in ("cpu", 64), ("sm80", 2):
        monkeypatch.setenv("TREADLE_TARGET", target)
        assert tuned[(1,)](np.zeros(1, np.int32), *np.ones((2, 1)), 5).metadata.num_warps == warps


def test_if_none_fits_the_reason_is_given():
    tuned = treadle.autotune([CONFIGS[0], Config({"BLOCK": 2048})], [])(count)
    with pytest.raises(treadle.CompilationError, match="BLOCK < 1024"):
        tuned[(1,)](np.zeros(1, np.int32), np.ones(1), np.zeros(1), 5)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_the_fastest_is_kept_by_key_and_timing_leaves_no_trace(array):
    bench = Bench()
    tuned = treadle.autotune(CONFIGS, ["n"], reset_to_zero=["total"], restore_value=["scaled"], do_bench=bench)(count)
    total, scaled = array([0]), array([1.0])
    tuned[(1,)](total, scaled, bench.chosen, 5)
    assert (total[0], scaled[0], bench.chosen[0], bench.timed) == (5, 2, 16, [4, 16, 8])
    tuned[(1,)](total, scaled, bench.chosen, n=5)
    assert (total[0], len(bench.timed)) == (10, 3)
    assert tuned.cache == {(5, str(total.dtype), str(scaled.dtype), "int32"): CONFIGS[2]}
    tuned[(1,)](total, scaled, bench.chosen, 6)
    assert len(bench.timed) == 6


def test_threads_tune_once():
    bench = Bench()
    tuned = treadle.autotune(CONFIGS, ["n"], do_bench=bench)(count)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: tuned[(1,)](np.zeros(1, np.int32), np.ones(1), bench.chosen, 5), range(8)))
    assert bench.timed == [4, 16, 8]


def test_a_fork_while_another_thread_tunes_can_tune(monkeypatch):
    monkeypatch.setattr(Autotuner, "run", inspect.unwrap(Autotuner.run))  # importing FLA adds a lock of its own

    def launch(bench):
        treadle.autotune(CONFIGS[1:3], [], do_bench=bench)(count)[(1,)](np.zeros(1, np.int32), *np.ones((2, 1)), 5)

    timing_now, forked = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch, lambda call, quantiles: timing_now.set() or forked.wait(60))
        assert timing_now.wait(60)
        child = multiprocessing.get_context("fork").Process(target=launch, args=(None,), daemon=True)
        child.start()
        forked.set()
    child.join(60)
    assert child.exitcode == 0


def test_a_key_that_follows_starred_arguments():
    @treadle.autotune(CONFIGS[1:3], ["n"])
    @treadle.jit
    def starred(x, *rest, n, BLOCK: tl.constexpr):
        pass

    starred[(1,)](np.zeros(1), 2, 3, 4, n=5)
    assert list(starred.cache) == [(5, "float64")]


def test_pruning():
    bench, arguments = Bench(), (np.zeros(1, np.int32), np.ones(1))
    pruning = {
        "early_config_prune": lambda configs, named, **_: [c for c in configs if c.kwargs["BLOCK"] <= named["n"]],
        "perf_model": lambda BLOCK, **_: BLOCK,
        "top_k": 0.5,
    }
    tuned = treadle.autotune(CONFIGS, ["n"], pruning, do_bench=bench)(count)
    tuned[(1,)](*arguments, bench.chosen, 100)
    assert bench.timed == [4, 8] and len(tuned.warmup(*arguments, bench.chosen, 4, grid=(1,))) == 1
    with pytest.raises(AutotunerError):
        tuned[(1,)](*arguments, bench.chosen, 2)
    with pytest.raises(ValueError, match="`autotune` sets BLOCK"):
        tuned[(1,)](*arguments, bench.chosen, 50, BLOCK=4)


def test_heuristics_see_the_configuration_and_each_other():
    rules = {"n": lambda named: named["BLOCK"] + 1, "num_warps": lambda named: named["n"] - 3}
    tuned = treadle.autotune([Config({"BLOCK": 4})], [])(treadle.heuristics(rules)(count))
    kernel = tuned[(1,)](total := np.zeros(1, np.int32), np.ones(1), np.zeros(1))
    assert (total[0], kernel.metadata.num_warps) == (5, 2)


def test_a_replaced_run_sees_every_launch(monkeypatch):
    seen = []
    monkeypatch.setattr(treadle.JITFunction, "run", lambda self, *args, grid, **_: seen.append(grid))
    count[(3,)](1)
    assert seen == [(3,)]


def test_printing(capsys):
    with knobs.autotuning.scope():
        knobs.autotuning.print = True
        treadle.autotune(CONFIGS, [])(count)[(1,)](np.zeros(1, np.int32), np.ones(1), np.zeros(1), 5)
    assert "BLOCK: 4, num_warps: 4" in capsys.readouterr().out and not knobs.autotuning.print


def test_do_bench_summaries(monkeypatch):
    for name in "_clock_times", "_event_times":
        monkeypatch.setattr(timing, name, lambda work, count: [1.0, 2.0, 6.0])
    assert [testing.do_bench(int, return_mode=mode) for mode in ("mean", "min", "all")] == [3, 1, [1, 2, 6]]
    assert (testing.do_bench(int, quantiles=[0.5, 0.25]), testing.do_bench(int, quantiles=[0.5])) == ([2, 1.5], 2)


def test_perf_report(tmp_path, capsys):
    @testing.perf_report(testing.Benchmark(["n"], [1, 2], "k", [10, 20], ["a", "b"], 'x"<y', {"m": 1.0}, ylabel="ms"))
    def product(n, k, m):
        return (n * k * m, 0, 50) if k == 10 else n * k * m

    product.run(print_data=True, save_path=tmp_path, save_precision=1)
    assert (tmp_path / 'x"<y.csv').read_text() == "n,a (ms),b (ms)\n1,10.0,20.0\n2,20.0,40.0\n"
    assert (tmp_path / 'x"<y.png').exists() and 'src="x%22%3Cy.png"' in (tmp_path / "results.html").read_text()
    assert "2    20.0    40.0" in capsys.readouterr().out


def test_assert_close():
    testing.assert_close(torch.tensor([1.0, np.nan]).bfloat16(), np.array([1.005, np.nan]))
    with pytest.raises(AssertionError):
        testing.assert_close(torch.ones(2), torch.ones(2) + 0.005, atol=lambda dtype: 1e-3)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_on_a_terminal_only(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    bench = Bench()
    treadle.autotune(CONFIGS, [], do_bench=bench)(count)[(1,)](np.zeros(1, np.int32), np.ones(1), bench.chosen, 5)
    assert ("count: timing" in capsys.readouterr().err) == is_terminal
