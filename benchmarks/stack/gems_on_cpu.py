"""A pytest plugin with which FlagGems' own tests run its kernels for NVIDIA on CPU tensors.

    PYTHONPATH=benchmarks/stack treadle run -m pytest -p gems_on_cpu --quick --cases 2 FlagGems/tests

It changes only what FlagGems is told of the device.
"""

import os
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from pretence import describe_a_hopper

pytest_plugins = ["pretence"]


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
        describe_a_hopper(module)
    torch.cpu.device, torch.cpu.default_generators = nullcontext, [PhiloxState()]


pretend()
