"""With no GPU, other projects' tests are told of a Hopper, and their tensors for it are made on the CPU."""

import sys
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

HAS_GPU = torch.cuda.is_available()
FREE_BYTES = 1 << 30  # so that tests of huge tensors skip themselves
HOPPER = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    is_integrated=False,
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


def do_nothing(*_, **__):
    pass


def describe_a_hopper(module):
    """`module` is one of torch's for a kind of device."""
    module.get_device_properties = lambda *_, **__: HOPPER
    module.get_device_capability = lambda *_, **__: (HOPPER.major, HOPPER.minor)
    module.get_device_name = lambda *_, **__: HOPPER.name
    module.current_device = lambda: 0
    module.synchronize = do_nothing


def on_cpu(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return "cpu" if is_cuda else value


class CudaIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        keywords = {name: on_cpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return function(*map(on_cpu, args), **keywords)


def pretend_cuda(packages):
    """Only code in `packages` is told that a tensor is on the GPU."""
    import_module("torch._dynamo.trace_rules").get_torch_obj_rule_map()  # which wants torch's own functions
    for module in torch.cuda, torch.cpu:
        describe_a_hopper(module)
    torch.cpu.device = nullcontext
    torch.cuda.is_available = torch.accelerator.is_available = lambda: True
    torch.cuda.device_count = torch.accelerator.device_count = lambda: 1
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.mem_get_info = torch.accelerator.get_memory_info = lambda *_: (FREE_BYTES, HOPPER.total_memory)
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = lambda *_: torch.get_rng_state(), do_nothing
    torch.accelerator.current_device_index = lambda: 0
    torch.cuda.device = torch.accelerator.device_index = nullcontext
    torch.cuda.set_device = torch.accelerator.set_device_index = torch.set_default_device = do_nothing
    torch.accelerator.synchronize = torch.accelerator.empty_cache = do_nothing
    torch.Tensor.is_cuda = property(lambda _: sys._getframe(1).f_globals["__name__"].startswith(packages))
    generator = torch.Generator
    torch.Generator = type("Generator", (generator,), {"__new__": lambda cls, device="cpu": generator()})
    CudaIsTheCpu().__enter__()
