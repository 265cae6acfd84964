"""A pytest plugin with which FlagGems' own tests run its kernels for NVIDIA on CPU tensors.

    PYTHONPATH=benchmarks/stack treadle run -m pytest -p gems_on_cpu --quick --cases 2 FlagGems/tests

It changes only what FlagGems is told of the device. Tuning is cut to one run, since the interpreter's times mean nothing.
"""

import os
import sys
from collections import defaultdict
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
import triton

HOPPER = SimpleNamespace(
    name="NVIDIA H100", major=9, minor=0, multi_processor_count=4, L2_cache_size=50 << 20, total_memory=80 << 30
)


class PhiloxState:
    """A CUDA generator's state is a seed and an offset."""

    def __init__(self):
        self.state = torch.tensor([42, 0]).view(torch.uint8)

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def pretend():
    os.environ["GEMS_VENDOR"] = "nvidia"
    sys.path.append(str(Path(find_spec("flag_gems").origin).parent / "runtime/backend"))
    import_module("_nvidia").vendor_info.device_name = "cpu"
    for module in torch.cpu, torch.cuda:
        module.get_device_properties = lambda *_: HOPPER
        module.get_device_capability = lambda *_: (HOPPER.major, HOPPER.minor)
        module.get_device_name = lambda *_: HOPPER.name
        module.current_device = lambda: 0
        module.synchronize = lambda *_: None
    torch.cpu.device, torch.cpu.default_generators = nullcontext, [PhiloxState()]
    triton.runtime.Autotuner._bench = lambda *_, **__: [1.0, 1.0, 1.0]


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=0, help="run at most so many of each test's cases, evenly spread")


def pytest_collection_modifyitems(config, items):
    count, by_test = config.getoption("--cases"), defaultdict(list)
    for item in items:
        by_test[item.path, item.originalname].append(item)
    if count:
        items[:] = [item for cases in by_test.values() for item in cases[:: -(-len(cases) // count)]]


pretend()
