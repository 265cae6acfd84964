"""What `triton.compile` gives is launched here as by a stranger: with Triton's parameters and block, and no guards."""

import ctypes
import dataclasses
import pickle
import warnings

import numpy as np
import pytest
import triton
import triton.language as tl

from treadle.abi.contract import Contract
from treadle.runtime import drivers, knobs
from treadle.runtime.compiled import NotPortable
from treadle.simulator import simulate
from treadle.support.regions import Region

TARGETS = ["sm80", "sm90", "gfx942"]
ALIGNED = [["tt.divisibility", 16]]


def compiled(kernel, target, types, constants=None, aligned=(), **options):
    signature = dict(zip(kernel.arg_names, types.split(), strict=False))
    source = triton.compiler.ASTSource(kernel, signature, constants, {(at,): ALIGNED for at in aligned})
    return triton.compile(source, target, options)


def launch_as_a_stranger(kernel, grid, *arguments):
    metadata = kernel.metadata
    threads = metadata.num_warps * metadata.target.warp_size
    assert kernel.binary.threads == threads
    binary = dataclasses.replace(kernel.binary, name=metadata.name, shared_bytes=metadata.shared, contract=Contract())
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    values = [argument.ctypes.data if isinstance(argument, np.ndarray) else argument for argument in arguments]
    simulate(binary, grid, values, {Region("array", array.ctypes.data, array.nbytes) for array in arrays})


@triton.jit
def matmul(a, b, c, K, M: tl.constexpr, N: tl.constexpr):
    rows, columns, k = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, N), tl.arange(0, 64)
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, K, 64):
        left = tl.load(a + rows[:, None] * K + (start + k)[None, :])
        total += tl.dot(left, tl.load(b + (start + k)[:, None] * N + columns[None, :]))
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.float16))


@pytest.mark.parametrize("target", TARGETS)
def test_a_matmul_has_no_maps_no_producer_and_the_given_grid(target):
    kernel = compiled(matmul, target, "*fp16 *fp16 *fp16 i32", {"M": 64, "N": 64}, aligned=range(4))
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((192, 256), (256, 64)))
    launch_as_a_stranger(kernel, (3,), a, b, c := np.zeros((192, 64), np.float16), 256)
    assert np.array_equal(c, a @ b) and kernel.binary.contract == Contract()


@pytest.mark.gpu
def test_the_driver_launches_a_matmul_with_tritons_parameters():
    torch = pytest.importorskip("torch")
    a, b = (torch.randint(-2, 3, shape, device="cuda").half() for shape in ((1024, 512), (512, 128)))
    c = torch.zeros(1024, 128, dtype=torch.float16, device="cuda")
    kernel = compiled(matmul, None, "*fp16 *fp16 *fp16 i32", {"M": 128, "N": 128}, aligned=range(4))
    metadata, driver = kernel.metadata, drivers.gpu()
    _, function = driver.load_entry(kernel.asm["cubin"], metadata.name)
    driver.prepare(function, metadata.shared)
    scratch = [0, 0]
    values = [ctypes.c_uint64(value) for value in (a.data_ptr(), b.data_ptr(), c.data_ptr(), 512, *scratch)]
    parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    geometry = 8, 1, 1, 32 * metadata.num_warps, 1, 1, metadata.shared
    driver.call("cuLaunchKernel", ctypes.c_void_p(function), *geometry, None, parameters, None)
    assert torch.equal(c, a @ b)


def test_a_launch_through_treadle_still_gets_every_mechanism():
    kernel = compiled(matmul, "sm90", "*fp16 *fp16 *fp16 i32", {"M": 64, "N": 64}, aligned=range(4))
    a, c, ran = np.ones((64, 64), np.float16), np.zeros((64, 64), np.float16), []
    with knobs.runtime.scope():
        knobs.runtime.launch_exit_hook = lambda launch: ran.append(launch.kernel)
        kernel[(1,)](a, a, c, 64)
    assert (c == 64).all() and ran[0].binary.contract.tensor_maps and ran[0].binary.threads > 128


@triton.jit
def huge_tile(x):
    at = tl.arange(0, 16384)
    values = tl.load(x + at)
    tl.store(x + at, values - tl.max(values))


def test_warps_are_not_doubled(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    x = np.arange(16384, dtype=np.float32)
    assert huge_tile.warmup(x, grid=(1,), num_warps=2).binary.threads > 64
    launch_as_a_stranger(compiled(huge_tile, "sm90", "*fp32", aligned=[0], num_warps=2), (1,), x)
    assert np.array_equal(x, np.arange(-16383, 1))


@triton.jit
def reverse_repeatedly(x, out, times):
    at = tl.arange(0, 256)
    for _ in range(times):
        tl.store(out + at, tl.load(x + 255 - at) + 1)


@pytest.mark.parametrize("target", TARGETS)
def test_arguments_may_overlap(target):
    x = np.arange(256, dtype=np.int32)
    launch_as_a_stranger(compiled(reverse_repeatedly, target, "*i32 *i32 i32", aligned=[0, 1]), (1,), x, x, 3)
    assert np.array_equal(x, np.arange(256)[::-1] + 3)


@triton.jit
def wrapped(x, out, start):
    at = tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + 64 + (start + at) % 64))


@pytest.mark.parametrize("target", TARGETS)
def test_an_index_may_be_negative(target):
    x, out = np.arange(128, dtype=np.int32), np.zeros(1024, np.int32)
    launch_as_a_stranger(compiled(wrapped, target, "*i32 *i32 i32", aligned=range(3)), (1,), x, out, -512)
    assert np.array_equal(out, 64 + np.fmod(np.arange(-512, 512), 64))


@triton.jit
def WARP_SZ(x, length):
    at = tl.arange(0, 2048)
    tl.store(x + at, 1, at < length)


@pytest.mark.parametrize("length", [3, 1500, 2048])
def test_a_row_may_have_any_length_and_the_entry_a_reserved_name(length):
    launch_as_a_stranger(compiled(WARP_SZ, "sm90", "*i32 i32"), (1,), x := np.zeros(2048, np.int32), length)
    assert x.sum() == length


@triton.jit
def corner(source, out):
    tl.store(out, tl.sum(source.load([0, 0])))


def test_taking_any_other_image_warns(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    launched = WARP_SZ.warmup(np.zeros(1, np.int32), 5, grid=(1,))
    for texts in launched.asm, pickle.loads(pickle.dumps(launched.asm)):
        with pytest.warns(NotPortable, match="only for treadle to launch"):
            assert texts["hsaco"]
    with pytest.warns(NotPortable, match="not as a tensor map"):
        assert compiled(corner, "gfx942", "tensordesc<fp32[8,8]> *fp32").asm["hsaco"]
    with warnings.catch_warnings(action="error"):
        assert triton.compile(launched.src).asm["hsaco"] and launched.asm["amdgcn"]
