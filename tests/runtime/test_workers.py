"""Compiling in worker processes, and in many processes that share a cache."""

import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future

import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle.compiler import PreparedKernel
from treadle.runtime.cache import workers
from treadle.runtime.hooks.deferral import deferring_to
from treadle.support.workers import Pool


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_TARGET", "sm80")
    monkeypatch.setenv("TREADLE_WORKERS", "2")
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))

    def bench(call, quantiles):
        call()
        return 1.0

    @treadle.autotune([treadle.Config({}, num_warps=warps) for warps in (64, 1, 2)], [], do_bench=bench)
    @treadle.jit
    def fill(x):
        tl.store(x + tl.arange(0, 64), 3)

    return fill


def test_workers_do_all_the_compiling_and_report_what_does_not_fit(tuned, monkeypatch):
    monkeypatch.setattr(PreparedKernel, "compile", lambda *_: pytest.fail("compiled in the parent"))
    tuned[(1,)](x := np.zeros(64))
    assert x.sum() == 192 and [time == 1 for time in tuned.configs_timings.values()] == [False, True, True]


def test_a_thread_leaves_its_kernel_to_a_worker_while_another_compiles(tuned, monkeypatch):
    compile, begun, ended, in_this_process = PreparedKernel.compile, threading.Event(), threading.Event(), []

    def slowly(prepared, *arguments):
        in_this_process.append(prepared.options.num_warps)
        begun.set()
        ended.wait(60)
        return compile(prepared, *arguments)

    monkeypatch.setattr(PreparedKernel, "compile", slowly)
    first = threading.Thread(target=lambda: tuned.fn[(1,)](np.zeros(64), num_warps=1))
    first.start()
    begun.wait(60)
    tuned.fn[(1,)](x := np.zeros(64), num_warps=2)
    ended.set()
    first.join()
    assert x.sum() == 192 and in_this_process == [1]


@pytest.mark.parametrize("job", [(os._exit, 1), (int, "a fault of the compiler")], ids=["dead", "failed"])
def test_a_broken_worker_only_costs_time(tuned, monkeypatch, job):
    pool = Pool()
    monkeypatch.setattr(workers, "submit", lambda *_: pool.submit(*job))
    tuned[(1,)](x := np.zeros(64))
    assert x.sum() == 192


def test_an_interrupted_tuning_drops_its_jobs_and_can_start_again(tuned, monkeypatch):
    def interrupt(jobs):
        if jobs:
            raise KeyboardInterrupt
        return []

    jobs = []
    monkeypatch.setattr(workers, "submit", lambda *_: jobs.append(Future()) or jobs[-1])
    monkeypatch.setattr("treadle.runtime.autotuner.as_completed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tuned[(1,)](x := np.zeros(64))
    assert [job.cancelled() for job in jobs] == [True] * 3
    tuned[(1,)](x)
    assert x.sum() == 192


def test_a_fork_does_not_wait_for_its_parents_job(tuned, monkeypatch):
    monkeypatch.setattr(workers, "submit", lambda *_: Future())
    with deferring_to(lambda specialization, widths, finish: specialization.order(widths)):
        job = tuned.fn.warmup(x := np.zeros(64), grid=None)
    assert not job.done()
    child = multiprocessing.get_context("fork").Process(target=tuned.fn[(1,)], args=(x,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_sixteen_processes_compile_into_one_folder(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing, numpy, treadle, treadle.compiler, treadle.simulator, treadle.language as tl

@treadle.jit
def fill(x, VALUE: tl.constexpr):
    tl.store(x, VALUE)

def result(number):
    fill[(1,)](x := numpy.zeros(1), number % 2 + 1)
    return int(x[0])

with multiprocessing.get_context("fork").Pool(16) as pool:
    print(sum(found == number % 2 + 1 for number, found in enumerate(pool.map(result, range(32), 1))))
""")
    environment = {**os.environ, "TREADLE_TARGET": "sm80", "TREADLE_CACHE_DIR": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True) == "32\n"
    assert len(list((tmp_path / "cache").iterdir())) == 2


STUCK = """
import concurrent.futures, signal, numpy, treadle, treadle.language as tl

@treadle.jit
def fill(x):
    tl.store(x, 1)

signal.signal(signal.SIGINT, signal.default_int_handler)
"""
WAYS = {
    "autotune": "configs = [treadle.Config({}, warps) for warps in (1, 2)]\n"
    "treadle.autotune(configs, [], do_bench=print)(fill)[(1,)](numpy.ones(1))",
    "async": "with concurrent.futures.ThreadPoolExecutor() as pool, treadle.AsyncCompileMode(pool):\n"
    "    [fill.warmup(numpy.ones(1), grid=None, num_warps=warps) for warps in (1, 2)]",
    "no workers": "fill[(1,)](numpy.ones(1))",
}


@pytest.mark.parametrize(
    ("way", "ending"),
    [
        ("autotune", signal.SIGINT),
        ("async", signal.SIGINT),
        ("no workers", signal.SIGINT),
        ("autotune", signal.SIGKILL),
        ("no workers", signal.SIGKILL),
    ],
)
def test_workers_and_their_assemblers_end_with_the_program(way, ending, tmp_path):
    """The assembler here never finishes. Workers hold the program's stderr open, and assemblers the pipe `alive`."""
    assembler = tmp_path / "nvidia/cu13/bin/ptxas"
    assembler.parent.mkdir(parents=True)
    (tmp_path / "nvidia/__init__.py").touch()
    os.mkfifo(tmp_path / "alive")
    assembler.write_text(
        f"""#!/bin/sh
[ "$1" = --version ] && echo V13.0.88 && exit
[ "$1" = --help ] && echo "'sm_80'" && exit
head -c 1000000 /dev/zero >&2  # more than a pipe holds, so its caller is waiting for it by the next line
exec 3> '{tmp_path}/alive'
echo started >&3
exec sleep 100
"""
    )
    assembler.chmod(0o755)
    (tmp_path / "scratch").mkdir()
    (tmp_path / "program.py").write_text(STUCK + WAYS[way])
    settings = {"TREADLE_TARGET": "sm80", "TREADLE_WORKERS": "2", "TMPDIR": str(tmp_path / "scratch")}
    command = [sys.executable, tmp_path / "program.py"]
    program = subprocess.Popen(command, env=os.environ | settings, stderr=subprocess.PIPE)
    with program, open(tmp_path / "alive") as alive:
        for _ in range(1 if way == "no workers" else 2):
            assert alive.readline() == "started\n"
        program.send_signal(ending)
        program.communicate(timeout=60)
        assert select.select([alive], [], [], 60)[0] and alive.read() == ""
    if (way, ending) != ("no workers", signal.SIGKILL):  # nobody is left then to delete the assembler's input
        assert not list((tmp_path / "scratch").iterdir())
