"""A pytest plugin with which, with no GPU, FlagGems runs its kernels for NVIDIA on CPU tensors."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from pretence import HAS_GPU, pretend_cuda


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
    pretend_cuda(("flag_gems", "tests"))
    torch.cpu.default_generators = [PhiloxState()]


if not HAS_GPU:
    pretend()
