"""The hooks around compiling, `preload`, `AsyncCompileMode`, and chains of launch hooks."""

import json
from collections import defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle.runtime import knobs
from treadle.tools.tensor_descriptor import TensorDescriptor

Pair = namedtuple("Pair", "first second")


@treadle.jit
def helper():
    pass


@pytest.fixture
def fill():
    @treadle.jit
    def fill(x, n, extra=None, BLOCK: tl.constexpr = 2048, TAG: tl.constexpr = None):
        at = tl.arange(0, BLOCK)
        tl.store(x + at, 1, at < n)

    return fill


@pytest.fixture
def heard():
    """The keywords of each call of `jit_post_compile_hook`."""
    calls = []
    with knobs.runtime.scope():
        knobs.runtime.target, knobs.runtime.jit_post_compile_hook = "sm80", lambda **keywords: calls.append(keywords)
        yield calls


def test_hooks_surround_each_new_variant(fill, heard):
    before, x = [], np.zeros(2048, np.float32)
    knobs.runtime.jit_cache_hook = lambda **keywords: before.append((keywords, len(fill.device_caches[0][0])))
    kernels = [
        fill.warmup(x, 32, (x[1:], 48), grid=None),
        fill[(1,)](x, 64, (x[2:], 48)),
        fill[(1,)](x, 7, num_warps=2),
    ]
    assert before == [(heard[0], 0), (heard[1], 1)] and kernels[0] is kernels[1]
    assert [call["is_manual_warmup"] for call in heard] == [True, False] and heard[0]["fn"].jit_function is fill
    assert [fill.device_caches[0][0][call["key"]] for call in heard] == kernels[1:]
    first, second = (call["compile"] for call in heard)
    assert (first["signature"]["extra"], first["constants"][3,], second["num_warps"]) == (("*fp32", "i32"), 2048, 2)
    assert first["configs"] == [{path: [["tt.divisibility", 16]] for path in ((0,), (1,), (2, 1))}]


def test_a_hook_may_decline(fill, heard):
    knobs.runtime.jit_cache_hook = lambda **_: True
    assert fill[(1,)](x := np.zeros(8), 8) is fill.warmup(x, 8, grid=None) is None
    assert not x.any() and not heard


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_warps": 2, "without": "tma,roles", "TAG": float("-inf")},
        {"extra": (1, (tl.constexpr(2), True), Pair(2**40, 0.5)), "TAG": Pair(tl.float8e4nv, [helper, "text", (1,)])},
        {"extra": TensorDescriptor.from_tensor(np.zeros((4, 8), np.float16), [4, 8], "nan"), "TAG": tl.int1},
    ],
)
def test_what_is_preloaded_is_not_compiled_again(fill, heard, keywords):
    x = np.zeros(2048, np.float32)
    first = fill.warmup(x, 1500, grid=None, **keywords)
    fill.device_caches.clear()
    again = fill.preload(heard[0]["compile"]["specialization_data"])
    assert again is not first and again.hash == first.hash
    assert fill[(1,)](x, 1500, **keywords) is again and x.sum() == 1500 and len(heard) == 2


def test_caches_that_a_tool_puts_in_start_empty(fill):
    x = np.zeros(2048, np.float32)
    fill[(1,)](x, 1)
    fill.device_caches = defaultdict(fill.create_binder)
    assert not fill.device_caches[0][0]
    kernel = fill[(1,)](x, 1500)
    assert list(fill.device_caches[0][0].values()) == [kernel]


def test_data_that_cannot_be_preloaded_is_refused(fill, heard):
    for tag in None, range(3), int:
        fill.warmup(np.zeros(1), 1, TAG=tag, grid=None)
    plain, with_range, with_class = (call["compile"]["specialization_data"] for call in heard)
    tritons = json.dumps({"name": json.loads(plain)["name"], "signature": {}})
    mistyped = json.dumps({**json.loads(plain), "divisors": ["16"]})
    refusals = [
        (helper, plain, "Specialization data is for"),
        (fill, with_range, "constant of type range"),
        (fill, with_class, "builtins.int is not a `jit` function"),
        *((fill, text, "not what treadle's compile hooks give") for text in (plain[:-9], "[]", tritons, mistyped)),
    ]
    for kernel, text, message in refusals:
        with pytest.raises(RuntimeError, match=message):
            kernel.preload(text)


def test_compiling_in_the_background(fill, heard):
    x = np.zeros(64, np.float32)
    with ThreadPoolExecutor(2) as pool:
        with treadle.AsyncCompileMode(pool):
            futures = [fill.warmup(x, 64, BLOCK=block, grid=None) for block in (32, 64, 32)]
        assert futures[0] is futures[2] and {keywords["compile"]["constants"][3,] for keywords in heard} == {32, 64}
        heard.clear()
        assert fill[(1,)](x, 64, BLOCK=64) is futures[1].result() and not heard
        with treadle.AsyncCompileMode(pool, ignore_errors=True):
            fill.warmup(x, 64, num_warps=64, grid=None)
        with pytest.raises(treadle.OutOfResources), treadle.AsyncCompileMode(pool):
            fill.warmup(x, 64, num_warps=64, grid=None)


def test_launch_hooks_nest(fill):
    order = []
    hooks = [lambda launch, name=name: order.append(name) for name in "ab"]
    chains = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    for change in knobs.HookChain.add, knobs.HookChain.remove:
        for chain in chains:
            for hook in hooks * 2:
                change(chain, hook)
        fill[(1,)](np.zeros(1), 1)
    assert order == list("abba")
