"""The runtime on real hardware. Several devices are in test_gpu_launches.py, and leaks in benchmarks/leaks.py."""

import gc
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import treadle
import treadle.language as tl
from treadle.runtime import drivers
from treadle.tools.tensor_descriptor import TensorDescriptor
from treadle.tune.session import Session

pytestmark = pytest.mark.gpu

DEVICE, PAST_INT32 = "cuda", 2**31


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    monkeypatch.delenv("TREADLE_TARGET", raising=False)
    torch.manual_seed(0)
    yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@pytest.fixture
def add():
    """Made anew, so that each test's first launch finds nothing traced or remembered."""

    @treadle.jit
    def add(x, out, n, step, BLOCK: tl.constexpr = 4096):
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) + step, at < n)

    return lambda x, out, step: add[(treadle.cdiv(len(x), 4096),)](x, out, len(x), step)


@pytest.fixture
def multiply():
    @treadle.jit
    def matmul(a, b, c, M, K, N: tl.constexpr):
        rows = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)[:, None]
        cols, total = tl.arange(0, N)[None, :], tl.zeros((128, N), tl.float32)
        for start in range(0, K, 64):
            ks = start + tl.arange(0, 64)
            left = tl.load(a + rows * K + ks[None, :], rows < M, 0.0)
            total = tl.dot(left, tl.load(b + ks[:, None] * N + cols), total)
        tl.store(c + rows * N + cols, total.to(tl.float16), rows < M)

    def launch(a, b, c):
        kernel = matmul[(treadle.cdiv(len(a), 128),)](a, b, c, *a.shape, b.shape[1], num_warps=8)
        assert kernel.binary.contract.tensor_maps or kernel.metadata.target.name != "sm90" or not len(a)
        return kernel

    return launch


def signs(*shape):
    """Sums of products of these are exact, in any order."""
    return torch.empty(shape, dtype=torch.float16, device=DEVICE).random_(-1, 2)


def is_product(a, b, c):
    return all(torch.equal(part.float() @ b.float(), result.float()) for part, result in chunks(a, c))


def chunks(*tensors):
    rows = 2**27 // max(tensor[:1].numel() for tensor in tensors)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def needs_gigabytes(count):
    if torch.cuda.mem_get_info()[0] < count << 30:
        pytest.skip(f"needs {count} GB of free memory on the GPU")


def test_threads_launch_on_their_own_streams(add, multiply):
    """Each stream is held up first, so a launch on any other would overtake the write that it must follow."""
    count, together = 8, threading.Barrier(8, timeout=60)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, a, b, c = torch.empty(5000 + number, device=DEVICE), signs(256, 512), signs(512, 128), signs(256, 128)
            together.wait()
            for _ in range(2):  # the first round also compiles, in all threads at once
                torch.cuda._sleep(10**7)
                x.fill_(number), a.neg_()
                for _ in range(100):
                    add(x, x, number + 2)
                multiply(a, b, c)
                assert x.unique().tolist() == [number + 100 * (number + 2)] and is_product(a, b, c)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))


def test_a_launch_may_be_a_threads_first_use_of_the_gpu(add, multiply):
    x, a, b = torch.zeros(100, device=DEVICE), signs(128, 512), signs(512, 128)
    products = [signs(128, 128) for _ in range(2)]
    for c in products:  # on the general path, then on the shortcut with a tensor map to encode
        for launch, arguments in (add, (x, x, 3)), (multiply, (a, b, c)):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(launch, *arguments).result()
    assert x.unique().tolist() == [6] and all(is_product(a, b, c) for c in products)


def test_forks():
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("forks.py"), DEVICE], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    before, *after, parent = done.stdout.splitlines()
    assert before == "before the GPU is used: CPU right, GPU right" and parent == "parent: right"
    assert len(after) == 2 and all("CPU right, GPU refused" in line and "'spawn'" in line for line in after), after


def test_empty_grids_and_tensors(add, multiply):
    @treadle.jit
    def count(x, n, total):
        at = tl.arange(0, 64)
        tl.atomic_add(total, 1 + tl.sum(tl.load(x + at, at < n, 0.0)))

    empty, total = torch.empty(0, device=DEVICE), torch.zeros(1, device=DEVICE)
    for _ in range(2):
        add(empty, empty, 2)
        multiply(signs(0, 512), signs(512, 128), signs(0, 128))
        for grid in (0,), (3, 0), (3, 2, 0), (3,):
            count[grid](empty, 0, total)
    assert total.item() == 6


def test_a_product_over_nothing_is_zero():
    from yardstick_cases import kernels

    a, b, c = signs(128, 0), signs(0, 128), signs(128, 128)
    for _ in range(2):
        kernels.matmul[(4,)](a, b, c.fill_(1), 128, 128, 0, 64, 1, 128, 1, 128, 1, 64, 64, 64)
        assert not c.any()


def test_more_than_2_to_the_31_elements(add):
    needs_gigabytes(6)
    x = torch.empty(PAST_INT32 + 12345, dtype=torch.int8, device=DEVICE).random_(0, 100)
    out = torch.zeros(len(x) + 1, dtype=torch.int8, device=DEVICE)
    for step in 2, 3:
        add(x, out, step)
        assert all(torch.equal(part + step, result) for part, result in chunks(x, out[:-1])) and out[-1] == 0


@pytest.mark.parametrize("depth", [128, 1024], ids=["input and output", "input"])
def test_a_matmul_of_more_than_2_to_the_31_elements(multiply, depth):
    needs_gigabytes(11)
    rows = PAST_INT32 // depth + 300
    a, b, c = signs(rows, depth), signs(depth, 128), signs(rows, 128)
    multiply(a, b, c)
    assert is_product(a, b, c)


def test_descriptors_of_more_than_2_to_the_31_elements():
    from yardstick_cases import kernels

    needs_gigabytes(11)
    rows = PAST_INT32 // 128 + 300
    a, b, c = signs(rows, 128), signs(128, 128), signs(rows, 128)
    views = map(TensorDescriptor.from_tensor, (a, b, c), ([128, 64], [128, 64], [128, 128]))
    kernels.matmul_descriptors[(132,)](*views, rows, 128, 128, 132, 128, 128, 64, num_warps=8)
    assert is_product(a, b.T, c)


@pytest.mark.parametrize("warm", [True, False], ids=["launched before", "first launched in the capture"])
def test_a_graph_keeps_each_launchs_own_arguments(add, multiply, warm):
    x, b = torch.zeros(5000, device=DEVICE), signs(512, 128)
    pairs = [(signs(rows, 512), signs(rows, 128)) for rows in (256, 384)]

    def launches():
        for step, (a, c) in enumerate(pairs, start=2):
            add(x, x, step)
            multiply(a, b, c)

    if warm:
        launches()
    x.zero_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launches()
    assert not x.any()
    multiply(signs(128, 512), b, signs(128, 128))  # which writes over the host's copy of the parameters
    for replays in 1, 2:
        for a, _ in pairs:
            a.random_(-1, 2)
        graph.replay()
        assert x.unique().tolist() == [5 * replays] and all(is_product(a, b, c) for a, c in pairs)


def test_a_graph_outlives_its_kernel():
    @treadle.jit
    def bump(x):
        tl.atomic_add(x, 7.0)

    x = torch.zeros(1, device=DEVICE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        bump[(1,)](x)
    del bump
    gc.collect()
    graph.replay()
    assert x.item() == 7


@treadle.jit
def bump(x, count, step):
    at = x + tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(at, tl.load(at) + step)
    tl.atomic_add(count, 1)


def foreign(tensor):
    return SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__)


KINDS = {
    "torch": lambda tensor: tensor,
    "cuda interface": foreign,
    "dlpack": lambda tensor: SimpleNamespace(__dlpack__=tensor.__dlpack__),
}


@pytest.mark.parametrize(("kind", "graph"), [*((kind, False) for kind in KINDS), ("torch", True)])
def test_tuning_changes_tensors_once(kind, graph):
    x, count = torch.zeros(8192, device=DEVICE), torch.zeros(1, device=DEVICE)
    tuned = treadle.autotune([treadle.Config({}, num_warps=warps) for warps in (2, 4)], [], use_cuda_graph=graph)(bump)
    tuned[(8,)](KINDS[kind](x), KINDS[kind](count), 1.0)
    torch.cuda.synchronize()
    assert (x == 1).all() and count.item() == 8
    assert all(times[0] < math.inf for times in tuned.configs_timings.values())


def test_putting_a_large_storage_back_is_not_timed():
    pool, count = torch.zeros(1 << 30, device=DEVICE), torch.zeros(1, device=DEVICE)  # a copy takes milliseconds
    tuned = treadle.autotune([treadle.Config({}, num_warps=warps) for warps in (2, 4)], [])(bump)
    tuned[(1,)](pool[:1024], count, 1.0)
    assert pool.sum().item() == 1024 and all(times[0] < 0.5 for times in tuned.configs_timings.values())


def test_a_float_beyond_f32_is_infinity():
    x, count = torch.zeros(1024, device=DEVICE), torch.zeros(1, device=DEVICE)
    bump[(1,)](x, count, -sys.float_info.max)
    assert (x == -math.inf).all()


def test_the_limit_of_a_grid_is_the_drivers():
    @treadle.jit
    def count(total):
        tl.atomic_add(total, 1)

    total = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    count[(1, 65535)](total)
    with pytest.raises(treadle.TreadleError, match="at most 65,53"):
        count[(1, 65537)](total)  # by the shortcut, so it is the driver that refuses first
    count[(1, 1, 65535)](total)
    assert total.item() == 2 * 65535


def test_unloaded_code_is_freed_and_can_be_loaded_again(add):
    x, count = torch.zeros(4096, device=DEVICE), torch.zeros(1, device=DEVICE)
    kernel = add(x, x, 0.25)
    device, entries = drivers.device(0), drivers.gpu()._entries
    copy = treadle.jit(bump.fn).warmup(x, count, 1.0, grid=(1,), num_warps=16)
    before = len(entries)
    for _ in range(200):
        copy.launcher(device)(1, 1, 1, 0, x.data_ptr(), x, count.data_ptr(), count, 1.0)
        copy.unload()
    assert len(entries) == before and add(x, x, 0.25) is kernel and x[0].item() == 200.5


def test_tune_leaves_no_candidate_loaded(multiply, monkeypatch, tmp_path):
    a, b, c = (torch.ones(shape, device=DEVICE).half() for shape in ((256, 1024), (1024, 128), (256, 128)))
    multiply(a, b, c)
    before = set(drivers.gpu()._entries)
    monkeypatch.setattr(Session, "save", lambda self: None)
    monkeypatch.setattr(treadle.knobs.runtime, "launch_enter_hook", Session(tmp_path / "best.toml", 4))
    multiply(a, b, c.zero_())
    assert set(drivers.gpu()._entries) == before and (c == 1024).all()


@pytest.mark.skipif(bool(torch.version.hip), reason="HIP has one context for each device")
def test_a_launch_stays_in_a_context_of_the_callers():
    driver, host = drivers.gpu(), np.zeros(1025, np.float32)
    for _ in range(2):  # the second context may get the first one's address
        context, stream, memory, current = c_void_p(), c_void_p(), c_uint64(), c_void_p()
        driver.call("cuCtxCreate_v2", byref(context), 0, 0)
        try:
            driver.call("cuStreamCreate", byref(stream), 1)
            driver.call("cuMemAlloc_v2", byref(memory), c_size_t(host.nbytes))
            driver.call("cuMemsetD32Async", memory, 0, c_size_t(host.size), stream)
            described = {"shape": (1024,), "typestr": "<f4", "version": 3, "stream": stream.value}
            x, count = (
                SimpleNamespace(__cuda_array_interface__={**described, "data": (memory.value + offset, False)})
                for offset in (0, 4096)
            )
            for _ in range(3):
                bump[(1,)](x, count, 2.0)
            driver.call("cuCtxGetCurrent", byref(current))
            driver.call("cuStreamSynchronize", stream)
            driver.call("cuMemcpyDtoH_v2", c_void_p(host.ctypes.data), memory, c_size_t(host.nbytes))
        finally:
            driver.call("cuCtxDestroy_v2", context)
        assert current.value == context.value and host.tolist() == [6] * 1024 + [3]
