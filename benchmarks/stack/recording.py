"""A pytest plugin that runs a sample of another project's tests, and appends each one's outcome to a file.

A test is written down as crashed before it starts, and again when it ends. So a process that is started again on the
same file goes on after the test that ended the last one.
"""

import faulthandler
import json
import math
import os
import random
import signal
import sys
import time
import traceback
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
from pretence import HAS_GPU
from suite_results import read_records

IS_TREADLE = triton.jit.__module__.startswith("treadle")
GRACE_SECONDS = 120  # after which a test that is stuck in native code, or in compiling, ends its process


class TooLong(BaseException):
    """Not an Exception, which a test or a tuner might catch."""


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, help="the file of records")
    parser.addoption("--cases", type=int, default=1, help="of each test function")
    parser.addoption("--sample-seed", default="0")
    parser.addoption("--test-seconds", type=float, default=10)
    parser.addoption("--simulate", action="store_true")
    parser.addoption("--only-failures", action="store_true")


def pytest_configure(config):
    config.pluginmanager.register(Recorder(config))


def size_of(value):
    """The logarithm of the product of all the sizes among a case's parameters."""
    if isinstance(value, dict):
        return size_of(list(value.values()))
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    return math.log(value) if type(value) is int and value > 1 else 0


def sample(cases, count, seed):
    """An interpreter has time only for small cases, so with no GPU they come from the smallest quarter."""
    cases = sorted(cases, key=lambda case: random.Random(seed + case.nodeid).random())
    if HAS_GPU or len(cases) <= count:
        return cases[:count]
    sizes = [size_of(case.callspec.params) for case in cases]
    largest = sorted(sizes)[max(count, len(cases) // 4) - 1]
    return [case for case, size in zip(cases, sizes, strict=True) if size <= largest][:count]


def take_first_configurations():
    """Both compilers then run the same kernels, and no time goes into tuning."""
    tuner = triton.runtime.Autotuner
    prune = tuner.prune_configs
    tuner.prune_configs = lambda *args, **kwargs: list(prune(*args, **kwargs))[:1]
    tuner._bench = lambda *_, **__: [1.0, 1.0, 1.0]


def on_each_launch(notice):
    """Under treadle, only on the general path: a launch hook would switch the shortcuts off, which are to be tested."""

    def noticing(launch, *args, **kwargs):
        notice()
        return launch(*args, **kwargs)

    if IS_TREADLE:
        from treadle.runtime import interception

        interception.jit_launch.tools.append(noticing)
        interception.direct_launch.tools.append(noticing)
    elif HAS_GPU:
        triton.knobs.runtime.launch_enter_hook.add(lambda _: notice())
    else:
        from triton.runtime.interpreter import GridExecutor

        interpret = GridExecutor.__call__
        GridExecutor.__call__ = lambda *args, **kwargs: noticing(interpret, *args, **kwargs)


def cause_of(error):
    """The kind of error, and its first line of prose."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        lines = [traceback.extract_tb(error.__traceback__)[-1].line]
    return f"{type(error).__name__}: {lines[0][:200]}"


def gpu_is_lost():
    """A fault spoils all of a process's later launches. Other processes share the GPU, so its memory is given back."""
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return True
    return False


def interrupt(*_):
    raise TooLong


class Recorder:
    def __init__(self, config):
        self.options = config.option
        self.record = {}
        take_first_configurations()
        on_each_launch(self.notice_launch)
        signal.signal(signal.SIGALRM, interrupt)
        if IS_TREADLE and not HAS_GPU:
            self.stop_the_clock_while_compiling()
            triton.knobs.runtime.simulate = self.options.simulate  # or else compiled, and then interpreted

    def stop_the_clock_while_compiling(self):
        """Triton's interpreter compiles nothing."""
        from treadle.runtime.specialization import Specialization

        build = Specialization.binary

        def off_the_clock(specialization, *args):
            left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
            try:
                return build(specialization, *args)
            finally:
                signal.setitimer(signal.ITIMER_REAL, left)

        Specialization.binary = off_the_clock

    def notice_launch(self):
        self.record["launches"] = True

    def write(self, record):
        with self.options.outcomes.open("a") as file:
            print(json.dumps(record), file=file)

    def spared(self):
        """Triton is spared the tests that passed under treadle and launched nothing, or on request all that passed."""
        if IS_TREADLE:
            return []
        records = read_records(self.options.outcomes.parent.glob("treadle-*.jsonl")).values()
        passed = [record for record in records if record["outcome"] == "passed"]
        return [record["test"] for record in passed if self.options.only_failures or "launches" not in record]

    def pytest_collectreport(self, report):
        if report.failed:
            cause = report.longreprtext.splitlines()[-1].removeprefix("E").strip()
            self.write({"test": report.nodeid, "outcome": "not collected", "cause": cause[:200]})

    def pytest_unconfigure(self):
        """0 says that no test is left. Python's own exit would wait for the threads and children that tests leave."""
        sys.stdout.flush()
        os._exit(0)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """Every function's first case runs before any second one, so a run that is cut short is still broad."""
        by_function = defaultdict(list)
        for item in items:
            by_function[item.nodeid.partition("[")[0]].append(item)
        samples = [sample(cases, self.options.cases, self.options.sample_seed) for cases in by_function.values()]
        turns = {case: turn for cases in samples for turn, case in enumerate(cases)}
        done = {*read_records([self.options.outcomes]), *self.spared()}
        items[:] = [case for case in sorted(turns, key=turns.get) if case.nodeid not in done]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.write({"test": item.nodeid, "outcome": "failed", "cause": "its process ended", "launches": True})
        self.record = {"test": item.nodeid, "outcome": "passed"}
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(0)
        start = time.monotonic()
        faulthandler.dump_traceback_later(self.options.test_seconds + GRACE_SECONDS, exit=True, file=2)
        result = yield
        faulthandler.cancel_dump_traceback_later()
        self.write(self.record | {"seconds": round(time.monotonic() - start, 2)})
        if HAS_GPU and gpu_is_lost():
            os._exit(1)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        signal.setitimer(signal.ITIMER_REAL, self.options.test_seconds)
        try:
            return (yield)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call):
        report = yield
        if report.passed or self.record["outcome"] != "passed":
            return report
        self.record["outcome"] = report.outcome
        if call.excinfo:
            error = call.excinfo.value
            self.record["cause"] = cause_of(error)
            self.record["trace"] = "".join(traceback.format_exception(error, limit=-6))[-3000:]
            if isinstance(error, TooLong):
                self.record.update(outcome="too long", cause="it ran out of time")
        return report
