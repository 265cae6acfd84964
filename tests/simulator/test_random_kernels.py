"""A short run of the random kernels, and tests of the tool itself."""

import os
import re
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import islice

import pytest
from click.testing import CliRunner

from treadle import simulator
from treadle.compiler import pipeline
from treadle.fuzz import trial
from treadle.fuzz.__main__ import main
from treadle.fuzz.generator import generate
from treadle.fuzz.kernel import Feature
from treadle.fuzz.shrink import shrink
from treadle.fuzz.workers import DIED, NO_ANSWER, Workers
from treadle.support.workers import Pool


@pytest.fixture(autouse=True)
def restored_environment(monkeypatch):
    for variable in "TREADLE_TARGET", "TREADLE_SIM_SEED", "TREADLE_CACHE_DIR", "OMP_NUM_THREADS":
        monkeypatch.setenv(variable, os.environ.get(variable, ""))


def test_a_short_run_agrees_with_the_interpreter(tmp_path):
    result = CliRunner().invoke(main, ["--count", "16", "--jobs", "1", "--shrink", "0", "--save", str(tmp_path)])
    assert result.exit_code == 0, result.output
    for feature in Feature.PIPELINED, Feature.TENSOR_CORES, Feature.CONVERSION:
        assert int(re.search(rf"(\d+) {feature}", result.output)[1]) >= 16 / 5


def test_every_kind_of_index_value_and_protocol_is_drawn():
    drawn = Counter(feature for seed in range(300) for feature in generate(seed).features)
    of_the_code = {Feature.PIPELINED, Feature.TENSOR_CORES, Feature.CONVERSION, Feature.SWAPPED, Feature.COARSENED}
    of_the_plan = {Feature.PRODUCER, Feature.PERSISTENT, Feature.PACKED, Feature.IN_TURN, Feature.BATCHED}
    assert set(Feature) - set(drawn) == of_the_code | of_the_plan | {Feature.SEARCHED}
    assert min(drawn.values()) >= 6


def test_a_broken_pass_is_found_since_the_reference_runs_none(tmp_path, monkeypatch):
    def broken(function):
        for op in function.walk():
            op.opcode = "or" if op.opcode == "xor" else op.opcode

    monkeypatch.setattr(pipeline, "weaken_unused_atomics", broken)
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    kernels = (kernel for kernel in map(generate, range(400)) if re.search(r"v\d+ = .* \^ ", kernel.script()))
    assert any(trial.attempt(kernel, tmp_path, "sm80").fault == trial.MISMATCH for kernel in islice(kernels, 6))


def test_a_seed_always_gives_the_same_kernel():
    assert generate(5).script() == generate(5).script() != generate(6).script()


def test_a_wrong_instruction_is_found_and_its_kernel_is_shrunk(tmp_path, monkeypatch):
    def simulate(binary, *launch, original=simulator.simulate):
        return original(replace(binary, assembly=binary.assembly.replace("max.", "min.")), *launch)

    def fails(kernel):
        fault = trial.attempt(kernel, tmp_path, "sm80").fault
        assert fault in ("", "mismatch")  # so every smaller kernel is well-typed too
        return bool(fault)

    monkeypatch.setattr(simulator, "simulate", simulate)
    kernels = (
        kernel
        for kernel in map(generate, range(400))
        if "tl.max(" in kernel.script() and "tl.dot" not in kernel.script()
    )
    kernel = next(filter(fails, kernels))
    smaller = shrink(kernel, fails, tries=25)
    assert fails(smaller)
    assert len(smaller.body) <= 4 < len(kernel.body)


def test_a_short_run_for_each_amd_chip(tmp_path):
    for seed, chip in enumerate(("gfx90a", "gfx942", "gfx950") * 2):
        assert trial.attempt(generate(seed), tmp_path, chip).fault == ""


@pytest.mark.parametrize(("target", "message"), [("sm9O", "no target 'sm9O'"), ("cpu", "name a GPU")])
def test_a_wrong_target_is_refused_before_anything_runs(target, message):
    result = CliRunner().invoke(main, ["--target", target])
    assert result.exit_code and message in result.output and "seed" not in result.output


class EndsItsReader:
    def __reduce__(self):
        return os._exit, (3,)


def test_a_child_that_dies_or_hangs_is_replaced(tmp_path):
    with closing(Workers(tmp_path, False, seconds=0.01)) as workers:
        assert workers.attempt(generate(1), "sm80").fault == NO_ANSWER
        workers.seconds = 100
        assert workers.attempt(generate(1), "sm80").fault == ""
        workers.folder = EndsItsReader()
        assert workers.attempt(generate(1), "sm80") == (DIED, "it ended with status 3", frozenset())
        workers.folder = tmp_path
        assert workers.attempt(generate(1), "sm80").fault == ""


def test_ctrl_c_ends_the_run(monkeypatch):
    started = []

    def interrupted(outcomes, *_, **__):
        next(outcomes)
        raise KeyboardInterrupt

    def submit(pool, function, kernel, *rest, original=Pool.submit):
        started.append(kernel.seed)
        return original(pool, function, kernel, *rest)

    monkeypatch.setattr("treadle.fuzz.__main__.track", interrupted)
    monkeypatch.setattr(Pool, "submit", submit)
    result = CliRunner().invoke(main, ["--count", "40", "--jobs", "1"])
    assert "Aborted" in result.output and len(started) <= 3
