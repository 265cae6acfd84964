"""The pool of worker processes that the compiler, LLVM and the random kernels share."""

import os
import select
import signal
import subprocess
import sys
import time

import pytest

from treadle.support.workers import Pool, WorkerDied


@pytest.fixture
def new_pool():
    pools = []
    yield lambda **settings: pools.append(Pool(**settings)) or pools[-1]
    for pool in pools:
        pool.stop()


@pytest.fixture
def alive(tmp_path):
    """A pipe, which ends when all who have opened it are gone."""
    os.mkfifo(tmp_path / "alive")
    return tmp_path / "alive"


def has_ended(pipe):
    return select.select([pipe], [], [], 60)[0] and pipe.read() == ""


def stuck_tool(alive):
    return f"exec 3> '{alive}'; echo $PPID >&3; exec sleep 100"


def test_a_worker_is_kept_for_the_next_job_even_after_an_error(new_pool):
    pool = new_pool()
    worker = pool.submit(os.getpid).result()
    with pytest.raises(ValueError, match="'text'"):
        pool.submit(int, "text").result()
    assert {pool.submit(os.getpid).result() for _ in range(50)} == {worker} != {os.getpid()}


def test_there_are_no_more_workers_than_allowed(new_pool):
    pool = new_pool(max_workers=lambda: 2)
    jobs = [pool.submit(os.getpid) for _ in range(20)]
    assert len({job.result() for job in jobs}) <= 2


def test_a_spoilt_worker_is_replaced(new_pool):
    pool = new_pool(spoils=lambda result: result == "spoilt")
    worker = pool.submit(os.getpid).result()
    assert pool.submit(str, "spoilt").result() == "spoilt"
    assert pool.submit(os.getpid).result() != worker


def test_a_crash_costs_only_its_own_job(new_pool, alive, capfd):
    pool = new_pool(max_workers=lambda: 2, quiet=True)
    running = pool.submit(alive.read_text)
    crashing = pool.submit(exec, "import os; os.write(2, b'last words'); os._exit(1)")
    waiting = pool.submit(abs, -1)
    with pytest.raises(WorkerDied, match=r"^last words$"):
        crashing.result()
    alive.write_text("unharmed")
    assert (running.result(), waiting.result(), capfd.readouterr().err) == ("unharmed", 1, "")


def test_what_a_job_prints_is_no_answer_and_no_output_of_the_program(new_pool, capfd):
    assert new_pool().submit(os.write, 1, b"noise").result() == 5
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("ending", ["cancelled", "killed"])
def test_a_running_job_ends_with_its_tools(ending, new_pool, alive):
    pool = new_pool(max_workers=lambda: 1)
    job = pool.submit(subprocess.call, ["sh", "-c", stuck_tool(alive)])
    with open(alive) as pipe:
        worker = int(pipe.readline())
        if ending == "cancelled":
            assert job.cancel()
        else:
            os.kill(worker, signal.SIGKILL)
            assert str(job.exception(60)) == "it ended with status -9"
        assert has_ended(pipe)
    assert pool.submit(abs, -1).result() == 1


def test_a_stopped_pool_starts_again(new_pool):
    pool = new_pool(max_workers=lambda: 1)
    worker = pool.submit(os.getpid).result()
    jobs = [pool.submit(time.sleep, 100) for _ in range(2)]
    pool.stop()
    assert all(job.cancelled() for job in jobs) and pool.submit(os.getpid).result() != worker


def test_a_fork_has_workers_of_its_own(new_pool):
    pool = new_pool()
    worker = pool.submit(os.getpid).result()
    if (child := os.fork()) == 0:
        try:
            is_own = pool.submit(os.getppid).result(60) == os.getpid()
            pool.stop()
            os._exit(0 if is_own else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and pool.submit(os.getpid).result() == worker


@pytest.mark.parametrize("job", ["os.system", "subprocess.getoutput"], ids=["in native code", "in Python"])
def test_workers_end_in_silence_with_a_killed_program_whose_script_they_did_not_run(job, alive, tmp_path):
    (tmp_path / "program.py").write_text(f"""
import os, subprocess, sys
from treadle.support.workers import Pool
print("the script runs", file=sys.stderr)
pool = Pool()
stuck = pool.submit({job}, {stuck_tool(alive)!r})
pool.submit(os.getpid).result()
print("one worker is idle", flush=True)
stuck.result()
""")
    command = [sys.executable, tmp_path / "program.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as program, open(alive) as pipe:
        assert pipe.readline() and program.stdout.readline()
        program.kill()
        assert program.communicate(timeout=60)[1] == b"the script runs\n"  # the workers hold stderr open
        assert has_ended(pipe)
