"""What the pytest plugins share that run other projects' GPU tests on the CPU: a pretended card, and fewer cases."""

import sys
from collections import defaultdict
from types import SimpleNamespace

import triton

HOPPER = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=4,
    warp_size=32,
    regs_per_multiprocessor=1 << 16,
    max_threads_per_multi_processor=2048,
    shared_memory_per_multiprocessor=228 << 10,
    shared_memory_per_block_optin=227 << 10,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)


def describe_a_hopper(module):
    """`module` is one of torch's for a kind of device. Tuning takes no times, since the interpreter's mean nothing."""
    module.get_device_properties = lambda *_, **__: HOPPER
    module.get_device_capability = lambda *_, **__: (HOPPER.major, HOPPER.minor)
    module.get_device_name = lambda *_, **__: HOPPER.name
    module.current_device = lambda: 0
    module.synchronize = lambda *_, **__: None
    triton.runtime.Autotuner._bench = lambda *_, **__: [1.0, 1.0, 1.0]


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=sys.maxsize, help="at most so many of each test's, evenly spread")


def pytest_collection_modifyitems(config, items):
    by_test = defaultdict(list)
    for item in items:
        by_test[item.path, item.originalname].append(item)
    count = config.getoption("--cases")
    items[:] = [item for cases in by_test.values() for item in cases[:: triton.cdiv(len(cases), count)]]
