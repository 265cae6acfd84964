"""Keeps docs/compatibility.md true: its names exist or are absent as it says, and each row does what it says."""

import contextlib
import importlib
import importlib.metadata
import io
import re
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from treadle.runtime.launch.options import IGNORED

PAGE = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
ROWS = {row[0]: row[1:] for row in re.findall(r"^\| (.*?) \| (works|differs|refused|absent) \| (.*) \|$", PAGE, re.M)}
CHECKS = {}


def row(subject):
    return lambda check: CHECKS.setdefault(subject, check)


def elsewhere(path, name):
    """A row that a longer test stands for."""

    def check():
        assert f"def {name}(" in (Path(__file__).parents[1] / path).read_text()

    return check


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


CHECKS["Kernels"] = elsewhere("runtime/test_arguments.py", "test_a_kernel_from_a_notebook_cell")
CHECKS["The language"] = elsewhere("runtime/test_yardstick_small.py", "test_on_the_interpreter")
CHECKS["Tuning"] = elsewhere("compat/test_kernel_libraries.py", "test_fla_gated_delta_rule")
CHECKS["Compiling ahead"] = elsewhere("runtime/test_compile_hooks.py", "test_what_is_preloaded_is_not_compiled_again")
CHECKS["Compile hooks"] = elsewhere("runtime/test_compile_hooks.py", "test_hooks_surround_each_new_variant")
CHECKS["Options for other results"] = elsewhere(
    "runtime/test_launch_options.py", "test_an_option_for_other_results_is_refused"
)
CHECKS["Benchmarks"] = elsewhere("runtime/test_autotuner.py", "test_perf_report")
CHECKS["Inductor"] = elsewhere("compat/test_torch_compile.py", "test_inductors_caches_are_keyed_by_treadle")
CHECKS["C++ wrappers"] = elsewhere("compat/test_torch_compile.py", "test_cpp_wrapper_is_refused")


@row("Host descriptors")
def host_descriptors():
    @triton.jit
    def corner(x, source):
        tl.store(x, tl.sum(source.load([2, 0])))

    for target in "cpu", "sm80":
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.target = target
            assert run(corner, TensorDescriptor.from_tensor(np.ones((3, 8), np.float32), [4, 16]))[0][0] == 8


@row("Compiling from types")
def compiling_from_types():
    source = triton.compiler.ASTSource(fill, {"x": "*fp32", "n": "i32"})
    assert ".target sm_80" in triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 80, 32)).asm["ptx"]


@row("Device queries")
def device_queries():
    assert triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"] >= 65536


@row("Launch hooks")
def launch_hooks():
    seen = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.launch_exit_hook = lambda launch: seen.append(launch.get()["name"])
        run(fill, 0)
    assert seen == ["fill"]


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
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.target = "cpu"
        assert run(fill, 4)[0].sum() == 256 and triton.runtime.driver.active.get_current_target().backend == "cpu"


@row("Specialisation")
def specialisation():
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.target = "sm90"
        wide, also_wide, narrow = (run(fill, n, dtype=np.float16, num_warps=1)[1] for n in (16, 8, 3))
    assert wide is also_wide is not narrow


@row("Assembly")
def assembly():
    texts = run(fill, 0)[1].asm
    assert "store" in texts["ttir"]
    with pytest.raises(KeyError):
        texts["ttgir"]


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


def refused(subject):
    """The row's check is that the decorated kernel gives an error in its body."""

    def register(function):
        def check():
            with pytest.raises(triton.CompilationError) as caught:
                run(triton.jit(function), dtype=np.int8)
            assert caught.value.span.line > function.__code__.co_firstlineno + 1

        CHECKS[subject] = check

    return register


@refused("A loop's index after the loop")
def late_index(x):
    for at in range(4):  # noqa: B007
        pass
    tl.store(x, at)


@refused("Other device libraries")
def foreign(x):
    tl.extern_elementwise("", "", [1.0], {(tl.float32,): ("my_function", tl.float32)}, True)


@refused("AMD's processor number")
def processor(x):
    tl.extra.hip.smid()


@refused("Narrow atomics")
def narrow(x):
    tl.atomic_store(x, 1)


@tl.core.builtin
def uses_the_builder(_semantic=None):
    return _semantic.builder


@refused("Triton's builder")
def builder(x):
    uses_the_builder()
