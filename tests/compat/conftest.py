import pytest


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
