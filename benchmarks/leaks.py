"""Host and device memory over a million real launches: leaks.py [LAUNCHES]

It needs a GPU that nothing else is using. A quarter of the launches are matmuls on ever new addresses, so that each
encodes a tensor map. It fails if memory grows by a byte for each launch.
"""

import gc
import resource
import sys
import time
from pathlib import Path

import torch

import treadle

treadle.install()
sys.path.insert(0, str(Path(__file__).parent / "yardstick"))
import kernels  # noqa: E402


def held():
    """Bytes that are resident on the host and used on the device, and Python's count of allocated blocks."""
    torch.cuda.synchronize()
    gc.collect()
    free, total = torch.cuda.mem_get_info()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize(), total - free, sys.getallocatedblocks()


def main(count=1_000_000, device="cuda"):
    x, one = torch.zeros(1024, device=device), torch.ones(1024, device=device)
    b, c = (torch.ones(64, 64, device=device, dtype=torch.bfloat16) for _ in range(2))
    pool = torch.ones(8 * count + 4096, device=device, dtype=torch.bfloat16)
    tuned = treadle.autotune([treadle.Config({"BLOCK": size}) for size in (1024, 2048)], ["N"])(kernels.add)
    tuned[(1,)](x, one, torch.empty_like(x), 1024)

    def launch(rounds):
        for at in rounds:
            kernels.add[(1,)](x, one, x, 1024, BLOCK=1024)
            kernels.add[(1,)](x, one, x, 1024, 1024)
            tuned[(1,)](x, one, x, 1024)
            kernel = kernels.matmul[(1,)](pool[8 * at :], b, c, 64, 64, 64, 64, 1, 1, 64, 64, 1, 64, 64, 64)
        return kernel

    warm, rounds = count // 100, count // 4  # bounded caches fill while it warms up
    maps = len(launch(range(warm)).binary.contract.tensor_maps)
    before, start = held(), time.perf_counter()
    launch(range(warm, warm + rounds))
    host, gpu, blocks = (now - then for now, then in zip(held(), before, strict=True))
    seconds = time.perf_counter() - start
    print(f"{torch.cuda.get_device_name()}: {4 * rounds} launches in {seconds:.1f} s, {maps} tensor maps in the matmul")
    print(f"growth: host {host} bytes, device {gpu} bytes, {blocks} of Python's blocks")
    assert x.unique().tolist() == [3 * (warm + rounds)] and c.unique().tolist() == [64]
    assert max(host, gpu) < count


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
