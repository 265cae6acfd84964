"""The host's time for one launch, in microseconds, on treadle and on Triton in turns: launch.py

It needs a GPU and Triton. Both compilers are in one process, so they see the same load on the host.
"""

import statistics
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import torch


def launches(compiler, folder):
    """By name, a launch of a yardstick kernel that is so small that the host is the limit."""
    source = (Path(__file__).parent / "yardstick/kernels.py").read_text()
    Path(folder, f"kernels_on_{compiler}.py").write_text(source.replace("triton", compiler))
    kernels, module = import_module(f"kernels_on_{compiler}"), import_module(compiler)
    descriptor = import_module(f"{compiler}.tools.tensor_descriptor").TensorDescriptor.from_tensor
    x, out = torch.zeros(2, 1024, device="cuda")
    a, b, c = (torch.zeros(64, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    tiles = {"BM": 64, "BN": 64, "BK": 64}
    add = module.autotune([module.Config({"BLOCK": size}) for size in (1024, 2048)], ["N"])(kernels.add)
    matmul = module.autotune([module.Config(tiles, num_stages=n) for n in (3, 4)], ["M", "N", "K"])(kernels.matmul)
    sizes, views = (64, 64, 64, 64, 1, 1, 64, 64, 1), [descriptor(tensor, [64, 64]) for tensor in (a, b, c)]
    return {
        "add": lambda: kernels.add[(1,)](x, x, out, 1024, BLOCK=1024),
        "add, autotuned": lambda: add[lambda meta: (module.cdiv(1024, meta["BLOCK"]),)](x, x, out, 1024),
        "matmul": lambda: kernels.matmul[(1,)](a, b, c, *sizes, **tiles, num_warps=4),
        "matmul, autotuned": lambda: matmul[(1,)](a, b, c, *sizes),
        "matmul, descriptors": lambda: kernels.matmul_descriptors[(1,)](*views, 64, 64, 64, 1, **tiles),
    }


def microseconds(launch, count=300):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        launch()
    return (time.perf_counter() - start) / count * 1e6


def main():
    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        ours, theirs = launches("treadle", folder), launches("triton", folder)
        print(
            f"{torch.cuda.get_device_name()}\n| Launch | Tensor maps | treadle, µs | Triton, µs | Ratio |\n|-|-|-|-|-|"
        )
        for name in ours:
            maps, _ = len(ours[name]().binary.contract.tensor_maps), theirs[name]()
            rounds = [(microseconds(ours[name]), microseconds(theirs[name])) for _ in range(15)]
            own, other = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {maps} | {own:.1f} | {other:.1f} | {own / other:.2f} |")


if __name__ == "__main__":
    main()
