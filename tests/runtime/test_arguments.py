"""What a launch on the CPU takes, and what it refuses."""

from collections import namedtuple
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

import treadle
import treadle.language as tl
from treadle.ir import format_function, verify
from treadle.ir.parser import parse_function
from treadle.runtime.errors import ArgumentError
from treadle.tools.tensor_descriptor import TensorDescriptor

OFFSET = tl.constexpr(1)


@treadle.jit
def copy(source, target, n, stride=1, BLOCK: tl.constexpr = 8):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at * stride, at < n), at < n)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


@pytest.mark.parametrize(
    "source",
    [
        np.arange(6, dtype=np.int8),
        np.arange(6).astype(ml_dtypes.bfloat16),
        np.arange(6).astype(ml_dtypes.float8_e4m3fn),
        np.arange(-2.0, 6)[2:],
        torch.arange(6).to(torch.float8_e5m2),
        torch.nn.Parameter(torch.arange(6.0)),
        OnlyDLPack(torch.arange(-1, 6).bfloat16()[1:]),
        OnlyDLPack(np.arange(6, dtype=np.uint16)),
        treadle.reinterpret(torch.arange(6.0).view(torch.int32), tl.float32),
    ],
)
def test_arrays_of_any_library(source):
    target = np.zeros(6, np.float32)
    copy[(1,)](source, target, np.int64(6))
    assert target.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_kernel_may_reach_all_of_a_views_storage_and_no_more():
    whole, target = np.arange(8.0), np.zeros(8)
    copy[(1,)](whole[::-1][:2], target, 8, -1)
    assert target.tolist() == whole[::-1].tolist()
    with pytest.raises(treadle.InterpreterError, match="element 8 of `source`"):
        copy[(1,)](whole[1:3], target, 8)


def test_a_read_only_array_is_only_read():
    frozen, target = np.frombuffer(bytes(range(8)), np.uint8), np.zeros(8, np.uint8)
    copy[(1,)](frozen, target, 8)
    assert target.tobytes() == frozen.tobytes()
    with pytest.raises(ArgumentError, match="`target`, which is a read-only array"):
        copy[(1,)](target, frozen, 8)


def test_empty_grids_and_tensors():
    empty, untouched = torch.empty(0), torch.zeros(1)
    copy[(0,)](torch.ones(1), untouched, 1)
    copy[(2,)](empty, empty, 0)
    assert untouched.item() == 0


def test_more_than_2_to_the_31_elements(tmp_path):
    @treadle.jit
    def mark(x, step, WIDE: tl.constexpr):
        program = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
        tl.store(x + program * step, 1)

    huge = np.memmap(tmp_path / "sparse", np.int8, "w+", shape=2**31 + 16)
    mark[(3,)](huge, 2**30, True)
    assert huge[:: 2**30].tolist() == [1, 1, 1]
    with pytest.raises(treadle.InterpreterError, match=r"overflow|wrap"):
        mark[(3,)](huge, 2**30, False)


def test_tuples_functions_and_descriptors():
    Pair = namedtuple("Pair", "tile scale")

    @treadle.jit
    def double(x):
        return 2 * x

    @treadle.jit
    def kernel(pair, function, *rest):
        pair.tile.store([0, 0], function(pair.tile.load([0, 0])) * pair.scale + rest[1])

    x = np.ones((3, 4), np.float32)
    kernel[(1,)](Pair(TensorDescriptor.from_tensor(x, [2, 8]), 1.5), double, None, 4)
    assert x[:, 3].tolist() == [7, 7, 1]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([[1], 1], {}, r"the argument `target` of copy: expected an array.*not list(.|\n)*def copy.*\n +\^{6}$"),
        ([np.zeros(1), 2**64], {}, "`n` of copy: 18446744073709551616 does not fit"),
        ([np.zeros(1, complex), 1], {}, "elements of type complex128"),
        ([np.zeros(1, ">f4"), 1], {}, "elements of type >f4"),
        ([torch.empty(1, device="meta"), 1], {}, "on the device meta"),
        ([np.zeros(1), 1], {"BLOKC": 4}, "did you mean `BLOCK`"),
        ([np.zeros(1), 1], {"num_warps": 3}, "power of 2"),
        ([np.zeros(1), 1], {"without": "tma,speed"}, "'speed': the mechanisms are roles, tma"),
        ([np.zeros(1)], {}, r"copy\(\) missing 1 required positional argument: 'n'"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(TypeError, match=message):
        copy[(1,)](np.zeros(1), *arguments, **options)


def test_a_changed_global_is_noticed(monkeypatch):
    @treadle.jit
    def kernel(x):
        tl.store(x, OFFSET)

    kernel[(1,)](np.zeros(1))
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(2))
    with pytest.raises(RuntimeError, match="OFFSET has changed"):
        kernel[(1,)](np.zeros(1))


def test_a_kernel_from_a_notebook_cell(monkeypatch):
    """A notebook has no file: it keeps each cell's text in `linecache`."""
    import linecache

    cell, scope = (
        "@treadle.jit\ndef fill(x):\n    tl.store(x, 7)\n",
        {"treadle": treadle, "tl": tl, "__name__": "__main__"},
    )
    monkeypatch.setitem(linecache.cache, "<ipython-input-1>", (len(cell), None, cell.splitlines(True), "<cell>"))
    exec(compile(cell, "<ipython-input-1>", "exec"), scope)
    scope["fill"][(1,)](x := np.zeros(1))
    assert x[0] == 7


def test_compiling_from_types_and_launching_directly():
    source = treadle.ASTSource(copy, {"source": "*kfp64", "target": "*fp64", "n": "i64"}, {"stride": 2})
    target = np.zeros(3)
    treadle.compile(source, "cpu")[(1,)](np.arange(6.0), target, 3, 2, 8)
    assert target.tolist() == [0, 2, 4]


def test_long_functions_can_be_pickled():
    @treadle.jit
    def chain(x, n):
        value = tl.load(x + tl.arange(0, 4))
        for _ in tl.static_range(1500):
            value = value * value
        while n > 0:
            n = n - 1 if tl.sum(value) > 0 else n - 2
        tl.store(x, n)

    function = chain.warmup(torch.float32, 2, grid=None).specialization.function
    twin = parse_function(format_function(function, spans=True))
    verify(twin)
    assert format_function(twin, spans=True) == format_function(function, spans=True)


def test_a_read_only_array_that_comes_by_dlpack_is_only_read():
    frozen, target = np.arange(4.0), np.zeros(4)
    frozen.flags.writeable = False
    copy[(1,)](OnlyDLPack(frozen), target, 4)
    assert target.tolist() == [0, 1, 2, 3]
    with pytest.raises(ArgumentError, match="`target`, which is a read-only array"):
        copy[(1,)](np.ones(4), OnlyDLPack(frozen), 4)


def test_a_library_from_before_dlpack_1():
    class Old:
        def __dlpack__(self, stream=None):
            return target.__dlpack__()

    target = np.zeros(4)
    copy[(1,)](np.ones(4), Old(), 4)
    assert target.sum() == 4


class Wrapper(torch.Tensor):
    """Has no storage of its own."""

    @staticmethod
    def __new__(cls, inner, hidden):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, strides=inner.stride())
        made.inner = [inner] if hidden else inner
        made.data_ptr = lambda: inner.data_ptr()
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        raise NotImplementedError(function)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_tensor_subclass_that_only_gives_an_address(hidden):
    whole = torch.zeros(8)
    copy[(1,)](Wrapper(torch.arange(8.0)[::2], hidden), Wrapper(whole[2:6], hidden), 4, 2)
    assert whole.tolist() == [0, 0, 0, 2, 4, 6, 0, 0]
    with pytest.raises(treadle.InterpreterError, match=f"which has {4 if hidden else 8}"):
        copy[(1,)](torch.ones(8), Wrapper(whole[2:6], hidden), 8)


def test_a_tensor_with_no_address_is_refused():
    with pytest.raises(ArgumentError, match="`source` of copy: a kernel cannot take this Tensor"):
        copy[(1,)](torch.eye(2).to_sparse(), torch.zeros(4), 4)


@pytest.mark.parametrize(
    ("target", "grid", "message"),
    [
        ("cpu", (1, 65536), "65,535 programs"),
        ("sm80", (1, 1, 65536), "65,535 programs"),
        ("gfx942", (1, 65537), "65,536 programs"),
        ("gfx942", (2**24,), "4,294,967,295 threads"),
    ],
)
def test_a_grid_that_a_gpu_would_refuse(target, grid, message, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    with pytest.raises(ArgumentError, match=message):
        copy[grid](np.ones(4), np.zeros(4), 4)
    copy[(0, 2**20)](np.ones(4), np.zeros(4), 4)


@pytest.mark.parametrize("target", ["cpu", "sm90"])
def test_objects_that_give_only_an_address_and_a_type(target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    source, whole = torch.arange(8.0), torch.zeros(8)
    keeps_a_tensor = SimpleNamespace(dtype=whole.dtype, data_ptr=lambda: whole.data_ptr() + 16, base=whole)
    hides_it = SimpleNamespace(dtype=source.dtype, data_ptr=lambda: source.data_ptr())
    copy[(1,)](hides_it, keeps_a_tensor, 4)
    assert whole.tolist() == [0, 0, 0, 0, 0, 1, 2, 3]
    with pytest.raises(treadle.TreadleError, match="`target`"):
        copy[(1,)](SimpleNamespace(dtype=source.dtype, data_ptr=source.data_ptr), keeps_a_tensor, 8)


def test_the_grids_function_may_move_a_tensor_by_resizing_it():
    source, target = torch.zeros(1), torch.zeros(4096)

    def grid(meta):
        meta["source"].resize_(4096).fill_(3)
        return (1,)

    copy[grid](source, target, 4096, BLOCK=4096)
    assert target.eq(3).all()
