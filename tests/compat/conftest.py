"""Fixtures for `torch.compile`."""

import pytest

from treadle.runtime import knobs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch._inductor.config

    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch._inductor.config.patch(cpu_backend="triton", compile_threads=1):
        yield request.param


@pytest.fixture
def launched():
    names = []
    with knobs.runtime.scope():
        knobs.runtime.launch_exit_hook = lambda launch: names.append(launch.kernel.name)
        yield names


@pytest.fixture
def few_templates(monkeypatch):
    """`max-autotune` then tries the two largest tiles of each template, and on the CPU runs each once."""
    from torch._inductor import select_algorithm
    from torch._inductor.runtime.benchmarking import Benchmarker

    choose = select_algorithm.AlgorithmSelectorCache.__call__

    def among_few(cache, name, choices, *args, **kwargs):
        return choose(cache, name, choices[-2:], *args, **kwargs)

    def run_once(_, function, *args, **kwargs):
        function()
        return 1.0

    monkeypatch.setattr(select_algorithm.AlgorithmSelectorCache, "__call__", among_few)
    monkeypatch.setattr(Benchmarker, "benchmark_cpu", run_once)
