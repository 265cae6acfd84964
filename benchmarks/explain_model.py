"""Holds the times that `explain` models against those that were measured for the yardstick on an H100.

    treadle run --target sm90 benchmarks/explain_model.py

It needs no GPU: each case is compiled for meta tensors, in the configuration that was the fastest.
"""

import json
import statistics
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE / "yardstick"), str(HERE / "replay")]

from cases import CASES  # noqa: E402
from corpus import CudaIs  # noqa: E402

from treadle.explain import Report  # noqa: E402
from treadle.explain.watching import watching  # noqa: E402


def main():
    recorded = json.loads((HERE / "results/yardstick/treadle.json").read_text())
    one_h100 = mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(multi_processor_count=132))
    print(f"{'case':32} {'modelled':>9} {'measured':>9}  ratio  bound by   (us, on {recorded['device']})")
    ratios = []
    for name, result in recorded["cases"].items():
        with CudaIs("meta"), one_h100, watching() as launched:
            CASES[name]().launch(**result["config"])
        costs = [kernel.cost for kernel in Report(launched).kernels]
        modelled = sum(cost.microseconds for cost in costs)
        ratios.append(modelled / result["us"])
        bound = next(iter(max(costs, key=lambda cost: cost.microseconds).units))
        print(f"{name:32} {modelled:9.1f} {result['us']:9.1f}  {ratios[-1]:5.2f}  {bound}", flush=True)
    print(
        f"median {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}, over {len(ratios)} cases"
    )


if __name__ == "__main__":
    main()
