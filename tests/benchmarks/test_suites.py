"""The plugin that records other projects' tests, and the report on its records."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

STACK = Path(__file__).parents[2] / "benchmarks/stack"
RESULTS = runpy.run_path(str(STACK / "suite_results.py"))

THEIR_TESTS = """
import os, signal
import numpy as np, pytest, triton, triton.language as tl

@triton.jit
def fill(x):
    tl.store(x, 1)

@pytest.mark.parametrize("size", [2**power for power in range(1, 9)])
def test_sampled(size):
    fill[(1,)](np.zeros(size))

def test_slow():
    signal.raise_signal(signal.SIGALRM)

def test_fatal():
    os._exit(3)

def test_wrong():
    raise ValueError("2 is not 3")
"""


def test_a_second_process_goes_on_after_the_test_that_ended_the_first(tmp_path):
    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS)
    options = ["-p", "recording", "--outcomes=out.jsonl", "--cases=1", "--test-seconds=600"]
    command = [sys.executable, "-m", "treadle", "run", "-m", "pytest", *options]
    path = os.pathsep.join([str(STACK), *sys.path])
    statuses = [subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}).returncode for _ in "12"]
    sampled, slow, fatal, wrong = RESULTS["read_records"]([tmp_path / "out.jsonl"]).values()
    assert statuses == [3, 0]
    assert sampled["outcome"] == "passed" and sampled["launches"]
    assert slow["outcome"] == "too long" and "launches" not in slow
    assert (fatal["outcome"], fatal["cause"]) == ("failed", "its process ended")
    assert (wrong["outcome"], wrong["cause"]) == ("failed", "ValueError: 2 is not 3")


def test_the_share_is_of_the_tests_that_launch_a_kernel_and_pass_under_triton(tmp_path, capsys):
    outcomes = {
        "treadle": {"both": "passed", "slow": "too long", "wrong": "failed", "neither": "failed", "idle": "failed"},
        "triton": {"both": "passed", "slow": "passed", "wrong": "passed", "neither": "failed", "idle": "passed"},
    }
    for compiler, tests in outcomes.items():
        records = [{"test": test, "outcome": outcome, "launches": test != "idle"} for test, outcome in tests.items()]
        (tmp_path / f"{compiler}-0.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert RESULTS["report"]([tmp_path]) == [1 / 3]
    printed = capsys.readouterr().out
    assert "| 5 | 4 | 1 | 2 | 1 | 3 | 1 (33.3%) |" in printed
    assert all(f"as {test}" in printed for test in ("slow", "wrong", "neither", "idle"))


def test_a_failure_that_triton_has_not_reached_counts_against_treadle(tmp_path, capsys):
    outcomes = {
        "treadle": {"a::good": "passed", "b::lost": "failed", "b::neither": "failed", "c::unknown": "too long"},
        "triton": {"b::lost": "passed", "b::neither": "failed"},
    }
    for compiler, tests in outcomes.items():
        records = [{"test": test, "outcome": outcome, "launches": True} for test, outcome in tests.items()]
        (tmp_path / f"{compiler}-0.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert RESULTS["files_in_doubt"](["a", "b", "c", "never run"], tmp_path) == ["b", "c", "never run"]
    assert RESULTS["report"]([tmp_path], only_failures=True) == [1 / 3]
    assert "| 4 | 4 | 1 | 2 | 1 | 2 | 1 | 1 | 1 (33.3%) |" in capsys.readouterr().out
