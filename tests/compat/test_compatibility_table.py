"""Keeps docs/compatibility.md true: its names exist or are absent as it says, and each row does what it says."""

import contextlib
import importlib
import importlib.metadata
import io
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from snippets import define
from triton.language.extra import libdevice
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from treadle.runtime.errors import ArgumentError
from treadle.runtime.launch.options import IGNORED

PAGE = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
ROWS = {row[0]: row[1:] for row in re.findall(r"^\| (.*?) \| (works|differs|refused|absent) \| (.*) \|$", PAGE, re.M)}
CHECKS = {}


def row(subject):
    return lambda check: CHECKS.setdefault(subject, check)


def names_in(subject):
    return re.findall(r"`(triton\.[\w.]+)`", ROWS[subject][1])


def look_up(name):
    return reduce(getattr, name.split(".")[1:], triton)


@pytest.mark.parametrize("subject", ROWS)
def test_row(subject):
    for name in names_in(subject):
        if ROWS[subject][0] == "absent":
            with pytest.raises(AttributeError):
                look_up(name)
        else:
            look_up(name)
    CHECKS[subject]()


def test_no_check_outlives_its_row():
    assert CHECKS.keys() == ROWS.keys()


@triton.jit
def fill(x, n, BLOCK: tl.constexpr = 256):
    tl.store(x + n + tl.arange(0, BLOCK), 1)


def run(kernel, *arguments, dtype=np.float32, **options):
    compiled = kernel[(1,)](x := np.zeros(512, dtype), *arguments, **options)
    return x, compiled


@contextlib.contextmanager
def runtime_knobs(**settings):
    with triton.knobs.runtime.scope():
        for name, value in settings.items():
            setattr(triton.knobs.runtime, name, value)
        yield


def new_fill():
    """A kernel that has no variants yet."""
    return triton.jit(fill.fn)


@row("Kernels")
def kernels():
    cell = """
        @triton.constexpr_function
        def halves(n):
            return triton.next_power_of_2(triton.cdiv(n, 2))

        @triton.jit
        def ones(x, N: tl.constexpr):
            tl.store(x + tl.arange(0, halves(N)), 1.0)
    """
    ones, sizes = define(cell, triton=triton)["ones"], []
    ones.add_pre_run_hook(lambda x, N, **options: sizes.append(N))
    bits = np.zeros(8, np.int16)
    compiled = ones.warmup(triton.reinterpret(bits, tl.float16), 5, grid=(1,))
    assert not bits.any()
    assert ones[(1,)](triton.reinterpret(bits, tl.float16), 5) is compiled
    assert bits.view(np.float16).tolist() == [1, 1, 1, 1, 0, 0, 0, 0] and sizes == [5, 5]


@row("The language")
def the_language():
    @triton.jit
    def everything(source, out):
        x = tl.load(tl.make_block_ptr(source, (32, 32), (32, 1), (0, 0), (32, 32), (1, 0)))
        x = tl.math.sqrt(x) + libdevice.cbrt(x)
        x = tl.inline_asm_elementwise("add.f32 $0, $1, $1;", "=r,r", [x], tl.float32, True, 1)
        times_two = tl.full((32, 1), 128, tl.uint8)
        product = tl.dot_scaled(x.to(tl.float8e4nv), times_two, "e4m3", x.to(tl.bfloat16), None, "bf16")
        tl.make_tensor_descriptor(out, [32, 32], [32, 1], [32, 32]).store([0, 0], product)

    everything[(1,)](np.full((32, 32), 64, np.float32), out := np.zeros((32, 32), np.float32))
    element = 2 * (8 + 4)
    assert (out == 32 * (2 * element) * element).all()


@row("Tuning")
def tuning():
    @triton.heuristics({"STEP": lambda arguments: arguments["n"] + 1})
    @triton.jit
    def increase(x, n, STEP: tl.constexpr, BLOCK: tl.constexpr):
        at = x + tl.arange(0, BLOCK)
        tl.store(at, tl.load(at) + STEP)

    def second_is_fastest(trial, quantiles):
        trial()
        return [next(times)] * 3

    class Subclass(triton.runtime.Autotuner):
        pass

    configs = [triton.Config({"BLOCK": block}) for block in (2, 4, 8)]
    decorated = triton.autotune(configs, ["n"], do_bench=second_is_fastest)(increase)
    derived = Subclass(increase, increase.arg_names, configs, ["n"], None, None, do_bench=second_is_fastest)
    for tuned in decorated, derived:
        times = iter([2.0, 1.0, 3.0])
        assert run(tuned, 6)[0][:8].tolist() == [7, 7, 7, 7, 0, 0, 0, 0] and tuned.best_config is configs[1]


@row("Benchmarks")
def benchmarks():
    @triton.testing.perf_report(triton.testing.Benchmark(["ms"], [2], "way", [0], ["sleeping"], "naps", {}))
    def nap(ms, way):
        measured.append(triton.testing.do_bench(lambda: time.sleep(ms / 1000), warmup=1, rep=4))
        return 17

    measured = []
    with contextlib.redirect_stdout(io.StringIO()) as output:
        nap.run(print_data=True)
    assert measured[0] >= 2 and re.search(r"sleeping.*\n.*17", output.getvalue())
    triton.testing.assert_close(np.ones(2), np.ones(2) + 0.005)
    with pytest.raises(AssertionError):
        triton.testing.assert_close(np.ones(2), np.ones(2) + 0.05)


@row("Compiling ahead")
def compiling_ahead():
    kernel, compiles = new_fill(), []
    with runtime_knobs(target="sm80", jit_post_compile_hook=lambda compile, **_: compiles.append(compile)):
        with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool):
            future = kernel.warmup(np.zeros(512, np.float32), 16, grid=None)
        assert run(kernel, 16)[1] is future.result()
        kernel.device_caches.clear()
        preloaded = kernel.preload(compiles[0]["specialization_data"])
        assert run(kernel, 16)[1] is preloaded


@row("Compile hooks")
def compile_hooks():
    kernel, events = new_fill(), []
    hooks = {
        "jit_cache_hook": lambda **_: events.append("before"),
        "jit_post_compile_hook": lambda **_: events.append("after"),
    }
    with runtime_knobs(target="sm80", **hooks):
        wide, _, narrow = (run(kernel, n, num_warps=1)[1] for n in (16, 32, 3))
        with pytest.raises(triton.CompilationError):  # found in tracing, and so before any hook
            run(kernel, 16, BLOCK=0)
        assert events == ["before", "after"] * 2
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.listener = lambda src, times, cache_hit, **_: events.append((src.name, cache_hit))
            run(new_fill(), 16, num_warps=1)
        assert events[4:] == ["before", ("fill", True), "after"]
        assert list(kernel.device_caches[0][0].values()) == [wide, narrow] == list(kernel.device_caches[1][0].values())


@row("Options for other results")
def options_for_other_results():
    refused = {
        "instrumentation_mode": "fpsan",
        "allowed_dot_input_precisions": ("ieee",),
        "llvm_fn_attrs": "unsafe-fp-math=true",
    }
    for name, value in refused.items():
        with pytest.raises(ArgumentError, match=name):
            run(fill, 0, **{name: value})
    assert run(fill, 0, llvm_fn_attrs="amdgpu-sched-strategy=max-ilp")[1] is run(fill, 0)[1]


def compiled_by_inductor(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, options={"cpu_backend": "triton", "compile_threads": 1, **options})


@row("Inductor")
def inductor():
    from torch._inductor import codecache, config

    def function(x):
        fill[(1,)](x, 0, BLOCK=256)
        return x * 3

    launched = []
    with runtime_knobs(launch_exit_hook=lambda launch: launched.append(launch.get()["name"])):
        assert compiled_by_inductor(function)(torch.zeros(256)).tolist() == [3] * 256
    assert launched[0] == "fill" and launched[-1].startswith("triton_")  # the epilogue is a kernel of its own
    assert codecache.triton_key().startswith("treadle-") and not config.use_static_cuda_launcher


@row("C++ wrappers on the CPU")
def cpp_wrappers():
    """tests/compat/test_export.py has those that work."""
    with pytest.raises(Exception, match="cpp_wrapper and AOTInductor need machine code"):
        compiled_by_inductor(torch.sin, cpp_wrapper=True)(torch.ones(4))


@row("Host descriptors")
def host_descriptors():
    @triton.jit
    def corner(x, source):
        tl.store(x, tl.sum(source.load([2, 0])))

    @triton.jit
    def rows_1_and_2(x, source):
        tl.store(x, tl.sum(load_ragged(source, 1, 2, [0, 0])))

    ones = np.ones((3, 8), np.float32)
    for target in "cpu", "sm80", "sm90", "gfx942":
        with runtime_knobs(target=target):
            assert run(corner, TensorDescriptor.from_tensor(ones, [4, 16]))[0][0] == 8
            assert run(rows_1_and_2, create_ragged_descriptor(ones, [4, 16]))[0][0] == 16


@row("Compiling from types")
def compiling_from_types():
    source = triton.compiler.ASTSource(fill, {"x": "*fp32", "n": "i32"})
    assert ".target sm_80" in triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 80, 32)).asm["ptx"]


@row("Device queries")
def device_queries():
    driver = triton.runtime.driver.active
    assert driver.utils.get_device_properties(0)["max_shared_mem"] >= 65536
    assert isinstance(driver.get_current_target(), triton.backends.compiler.GPUTarget)


@row("Launch hooks")
def launch_hooks():
    x, seen = np.zeros(256), []

    def hook(launch):
        seen.append((launch.get()["name"], x.sum()))

    with runtime_knobs(launch_enter_hook=hook, launch_exit_hook=hook):
        fill[(1,)](x, 0)
    assert seen == [("fill", 0), ("fill", 256)]


@row("Clusters")
def clusters():
    @triton.jit
    def positions(x):
        tl.store(x + tl.program_id(0), tl.num_programs(0))

    kernel = positions[(3,)](x := np.zeros(6), num_ctas=2)
    assert x.tolist() == [3, 3, 3, 0, 0, 0] and kernel.metadata.num_ctas == 1


@row("Version")
def version():
    assert triton.__version__ == importlib.metadata.version("triton") and triton.__version__ in ROWS["Version"][1]


@row("CPU arguments")
def cpu_arguments():
    with runtime_knobs(target="cpu"):
        assert run(fill, 4)[0].sum() == 256 and triton.runtime.driver.active.get_current_target().backend == "cpu"


@row("Specialisation")
def specialisation():
    with runtime_knobs(target="sm90"):
        wide, also_wide, narrow = (run(fill, n, dtype=np.float16, num_warps=1)[1] for n in (16, 8, 3))
    assert wide is also_wide is not narrow


@row("Assembly")
def assembly():
    for target, own in ("sm80", {"ptx", "cubin"}), ("gfx942", {"amdgcn", "hsaco", "llir"}):
        with runtime_knobs(target=target):
            texts = run(fill, 0)[1].asm
        assert "store" in texts["ttir"]
        assert {"ptx", "cubin", "amdgcn", "hsaco", "llir", "ttgir"} & set(texts) == own


@row("Ignored options")
def ignored_options():
    assert tuple(re.findall(r"`(\w+)`", ROWS["Ignored options"][1])) == IGNORED
    assert run(fill, 0, **dict.fromkeys(IGNORED, 2))[1] is run(fill, 0)[1]


@row("Scratch memory")
def scratch_memory():
    @triton.jit
    def described(x):
        tl.make_tensor_descriptor(x, [8], [1], [16]).store([0], tl.full([16], 1, tl.float32))

    triton.set_allocator(lambda *request: pytest.fail("asked for memory"))
    assert run(described)[0].sum() == 8


@row("Triton's IR")
def tritons_ir():
    for attempt in lambda: run(fill, 0, ir_override="fill.ttgir"), lambda: triton.compile("fill.ttgir"):
        with pytest.raises(triton.TritonError, match="Triton's IR"):
            attempt()
    with pytest.raises(ArgumentError, match="stages"), runtime_knobs(add_stages_inspection_hook=print):
        pass
    assert triton.knobs.runtime.add_stages_inspection_hook is None


@row("A launch's steps by hand")
def steps_by_hand():
    kernel, x = new_fill(), np.zeros(512, np.float32)
    kernels, keys, target, backend, binder = kernel.device_caches[0]
    named, specialization, options = binder(x, 48, num_warps=2)
    assert list(named) == ["x", "n", "BLOCK"] and options == {"num_warps": 2}
    assert specialization == [("*fp32", "D"), ("i32", "D"), ("constexpr", 256)]
    key_for = {n: triton.runtime.jit.compute_cache_key(keys, *binder(x, n)[1:]) for n in (1, 2, 7, 16, 48, 2**31)}
    assert key_for[2] == key_for[7] and key_for[16] == key_for[48] and len(set(key_for.values())) == 4

    spellings, marks = zip(*specialization, strict=True)
    marked = triton.runtime.jit.find_paths_if(marks, lambda _, mark: isinstance(mark, str))
    attrs = {path: backend.parse_attr(triton.runtime.jit.get_iterable_path(marks, path)) for path in marked}
    source = kernel.ASTSource(kernel, dict(zip(named, spellings, strict=True)), {(2,): 256}, attrs)
    kernels["mine"] = kernel.compile(source, target=target, options=vars(backend.parse_options(options)))
    assert kernels["mine"].hash == kernel[(1,)](x, 48, num_warps=2).hash
    kernel.device_caches.clear()
    assert not kernels and kernel.get_capture_scope()["tl"] is tl


@row("Back ends")
def back_ends():
    for target, vendors in ("cpu", ["interpreter"]), ("sm90", ["nvidia"]), ("gfx942", ["amd"]):
        with runtime_knobs(target=target):
            assert [name for name, one in triton.backends.backends.items() if one.driver.is_active()] == [
                *vendors,
                "cpu",
            ]
    nvidia = triton.backends.nvidia.compiler
    with runtime_knobs(target="sm90"):
        version = nvidia.ptx_get_version(nvidia.get_ptxas(90).version)
        assert f".version {version // 10}.{version % 10}" in run(new_fill(), 0)[1].asm["ptx"]
    sizes = nvidia.min_dot_size(nvidia.GPUTarget("cuda", 90, 32))
    assert [sizes(dtype, dtype)[2] for dtype in (tl.int8, tl.bfloat16, tl.float32)] == [32, 16, 8]


@row("A compiled kernel's warps")
def launched_warps():
    @triton.jit
    def product(a, b, out, K):
        at, k = tl.arange(0, 128), tl.arange(0, 64)
        total = tl.zeros((128, 128), tl.float32)
        for start in range(0, K, 64):
            total += tl.dot(tl.load(a + at[:, None] * K + start + k), tl.load(b + at * K + start + k[:, None]))
        tl.store(out + at[:, None] * 128 + at, total)

    with runtime_knobs(target="sm90"):
        compiled = product.warmup(*(torch.zeros(8, dtype=torch.float16) for _ in range(3)), 1024, grid=(1,))
    assert compiled.metadata.num_warps > 4 and f".reqntid {32 * compiled.metadata.num_warps}" in compiled.asm["ptx"]


@row("Gluon")
def gluon_kernels():
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.hopper import mbarrier

    layout = gl.SliceLayout(0, gl.BlockedLayout([1], [32], [4], [0]))

    @gluon.jit
    def kernel(x, LAYOUT: gl.constexpr = layout):
        mbarrier.init(x, 1)

    assert gl.float32 is tl.float32 and kernel.is_gluon()
    with pytest.raises(triton.CompilationError, match="kernel is written in Gluon") as caught:
        run(kernel)
    assert caught.value.span.line == kernel.starting_line_number


@row("Other languages and internals")
def other_languages():
    for name in names_in("Other languages and internals"):
        with pytest.raises(ModuleNotFoundError, match=r"': \w+"):
            importlib.import_module(name)


@row("Other host tools")
def other_host_tools():
    for name in names_in("Other host tools"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)


@row("Ignored hints")
def ignored_hints():
    @triton.jit(noinline=True)
    def count(x, n):
        tl.assume(n < 0)
        for at in tl.range(n, flatten=True, warp_specialize=True, loop_unroll_factor=2):
            tl.store(x + at, 1)

    assert run(count, 5)[0].sum() == 5


@row("Overflow")
def overflow():
    @triton.jit
    def wrap(x, n):
        tl.store(x, n + n)

    assert run(wrap, 2**30, dtype=np.int64, debug=True, sanitize_overflow=False)[0][0] == -(2**31)
    with pytest.raises(RuntimeError, match="fits in int32"):
        run(wrap, 2**30, dtype=np.int64, debug=True)


@row("Printing")
def printing():
    @triton.jit
    def greet(x):
        tl.device_print("seven", tl.arange(7, 8))

    with contextlib.redirect_stdout(io.StringIO()) as output:
        run(greet)
    assert output.getvalue().count("seven") == 1


@row("Small dots")
def small_dots():
    @triton.jit
    def square(x):
        ones = tl.full((8, 8), 1, tl.float32).to(tl.float8e4b8)
        tl.store(x, tl.max(tl.dot(ones, ones)))

    assert run(square)[0][0] == 8


def refusal(function, dtype=np.int8):
    """The message of the error that this kernel gives in its body."""
    with pytest.raises(triton.CompilationError) as caught:
        run(triton.jit(function), dtype=dtype)
    assert caught.value.span.line > function.__code__.co_firstlineno
    return caught.value.message


@row("A loop's index after the loop")
def index_after_the_loop():
    def late_index(x):
        for at in range(4):  # noqa: B007
            pass
        tl.store(x, at)

    assert "it is the index of the loop" in refusal(late_index)


@row("Other device libraries")
def other_device_libraries():
    symbols = tl.constexpr({(tl.float32,): ("my_function", tl.float32)})

    def foreign(x):
        tl.extern_elementwise("", "", [1.0], symbols, True)

    assert "my_function is not in libdevice" in refusal(foreign)


@row("AMD's CU number")
def cu_number():
    def position(x):
        tl.extra.hip.smid()

    assert "no attribute `smid`" in refusal(position)


@row("Narrow atomics")
def narrow_atomics():
    def store(x):
        tl.atomic_store(x, 1)

    def load(x):
        tl.store(x, tl.atomic_load(x + 1) + 1)

    assert "int16" in refusal(store, np.int16) and "int8" in refusal(load, np.int8)
    assert run(triton.jit(store), dtype=np.int32)[0][0] == run(triton.jit(load), dtype=np.int16)[0][0] == 1


@row("Triton's builder")
def tritons_builder():
    @tl.core.builtin
    def uses_the_builder(_semantic=None):
        return _semantic.builder

    def caller(x):
        uses_the_builder()

    assert "no attribute 'builder'" in refusal(caller)
