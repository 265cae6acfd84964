"""The launches that the replay compiles. They are caught as their programs make them, and none is run."""

import runpy
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

import treadle
from treadle.runtime.autotuner import Autotuner
from treadle.tools.tensor_descriptor import TensorDescriptor

ROOT = Path(__file__).parents[2]
CONFIGS_OF_A_TUNED_KERNEL = 2


class Launch(NamedTuple):
    name: str
    kernel: object
    arguments: tuple
    keywords: dict


class CudaIs(TorchFunctionMode):
    """Puts the tensors that a program asks for on the GPU somewhere else."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == "cuda":
            kwargs["device"] = self.device
        return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


def stand_in(argument):
    """A few bytes with the type and the alignment of a tensor, which is all that a compilation reads of it."""
    if isinstance(argument, TensorDescriptor):
        return TensorDescriptor(stand_in(argument.base), argument.shape, argument.strides, argument.block_shape)
    if isinstance(argument, torch.Tensor):
        return torch.empty(32, dtype=argument.dtype)[argument.storage_offset() % 16 :]
    return argument


@contextmanager
def catching(launches, name):
    run = treadle.JITFunction.run

    def catch(kernel, *arguments, grid=None, warmup=False, **keywords):
        if warmup:  # the program wants to look at the result
            return run(kernel, *arguments, grid=grid, warmup=True, **keywords)
        label = f"{name}/{kernel.__name__}/{sum(launch.name.startswith(f'{name}/') for launch in launches)}"
        keywords = {key: stand_in(value) for key, value in keywords.items()}
        launches.append(Launch(label, kernel, tuple(map(stand_in, arguments)), keywords))

    def try_some(tuner, *arguments, **keywords):
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        configs = tuner.prune_configs(keywords)
        count = min(len(configs), CONFIGS_OF_A_TUNED_KERNEL)
        for config in (configs[(2 * n + 1) * len(configs) // (2 * count)] for n in range(count)):
            tuner.fn.run(*arguments, **keywords, **config.all_kwargs())

    def launcher(kernel, grid):
        return lambda *arguments, **keywords: kernel.run(*arguments, grid=grid, warmup=False, **keywords)

    tuners = [Autotuner, *Autotuner.__subclasses__()]
    patches = [mock.patch.multiple(tuner, run=try_some, __getitem__=launcher) for tuner in tuners]
    with mock.patch.multiple(treadle.JITFunction, run=catch, __getitem__=launcher):
        for patch in patches:
            patch.start()
        try:
            yield
        finally:
            mock.patch.stopall()


def _in_each_configuration(cases, device):
    launches = []
    one_h100 = mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(multi_processor_count=132))
    for name, build in cases.items():
        with CudaIs(device), one_h100, catching(launches, name):
            case = build()
            for config in case.configs:
                case.launch(**config)
    return launches


def yardstick():
    sys.path.insert(0, str(ROOT / "benchmarks/yardstick"))
    from cases import CASES

    return _in_each_configuration(CASES, "meta")


def styles():
    """Their sizes are shrunk, since some build their inputs from data."""
    sys.path.insert(0, str(ROOT / "benchmarks/styles"))
    with CudaIs("meta"):
        from measure_styles import CASES

    def shrunk(case):
        sizes = [512 + size % 128 if isinstance(size, int) and size > 512 else size for size in case.args]
        return lambda: case.func(*sizes)

    return _in_each_configuration({name: shrunk(case) for name, case in CASES.items()}, "cpu")


def libraries():
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import fla.ops  # noqa: F401  (so that its kinds of autotuner exist)
    from library_cases import fla_cases, liger_cases, make_step

    launches = []
    for library, cases in ("liger", liger_cases("cpu", rows=128)), ("fla", fla_cases("cpu", batch=1, length=256)):
        cases.pop("dyt", None)  # its backward asks which GPU it is on
        for name, build in cases.items():
            with catching(launches, f"{library}/{name}"):
                make_step(build)()
    return launches


def serving(folder, sources):
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import serving_set

    launches = []
    for name, step in serving_set.steps(folder, sources, tiny=True).items():
        with catching(launches, name):
            step()
    return launches


def random_kernels(count):
    from treadle.fuzz.arrays import make_storages, storage_name
    from treadle.fuzz.generator import generate
    from treadle.fuzz.kernel import Buffer

    folder, launches = Path(tempfile.mkdtemp(prefix="treadle-replay-")), []
    for seed in range(count):
        path = folder / f"kernel_{seed}.py"
        path.write_text(generate(seed).script())
        script = runpy.run_path(str(path))
        launch = script["LAUNCH"]
        buffers = {name: buffer for name, buffer in launch.arguments.items() if isinstance(buffer, Buffer)}
        storages = make_storages(buffers, real_numbers=False)
        views = {name: storages[storage_name(name, buffer)][buffer.offset :] for name, buffer in buffers.items()}
        keywords = launch.arguments | views | launch.options | {"PTX": False}
        launches.append(Launch(f"random/{seed}", script["kernel"], (), keywords))
    return launches
