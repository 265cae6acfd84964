"""What reaches the driver, on the general path and on the shortcut, with a stand-in for the GPU and the back end."""

import gc
import math
import os
import random
import struct
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from stand_in_gpu import Library, on_gpu

import treadle
import treadle.language as tl
from treadle.abi.binary import Binary
from treadle.abi.contract import Contract, TensorMapRecipe
from treadle.compiler import Widths
from treadle.runtime import drivers, knobs
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.drivers.cuda import CudaDriver
from treadle.runtime.errors import ArgumentError, DriverError
from treadle.runtime.generated import Memo
from treadle.runtime.specialization import Specialization
from treadle.runtime.tuning import timing
from treadle.runtime.tuning.trials import NotTuned
from treadle.targets.nvidia import assembler
from treadle.tools.tensor_descriptor import TensorDescriptor


@pytest.fixture
def gpu(monkeypatch):
    """`gpu.asks` are the fields of each binary that is no fallback. A variant's widths are the divisors."""
    library = Library()
    library.asks, library.general, library.current = {}, 0, threading.local()
    driver = CudaDriver(library)

    def binary(specialization, widths, failed):
        function, target = specialization.function, specialization.target
        types = tuple(str(parameter.dtype) for parameter in function.params)
        threads, asks = 32 * specialization.options.num_warps, {} if failed else library.asks
        contract = Contract(**{name: value for name, value in asks.items() if name != "shared_bytes"})
        shared = asks.get("shared_bytes", 256)
        made = Binary(function.name, target, types, repr(widths.accesses), b"", threads, shared, contract=contract)
        with library.lock:
            if made not in library.binaries:
                library.binaries.append(made)
            return replace(made, image=b"%d" % library.binaries.index(made))

    def variants(target, divisors, unspecialised):
        return SimpleNamespace(choose=lambda values, grid: Widths((), divisors), positions=(), reads_grid=False)

    def launch(*args, original=treadle.JITFunction.launch, **kwargs):
        library.general += 1
        return original(*args, **kwargs)

    queries = lambda: getattr(library.current, "device", 0), lambda _: getattr(library.current, "stream", 7 << 32)
    monkeypatch.delenv("TREADLE_TARGET", raising=False)
    monkeypatch.setattr(drivers, "_opened", lambda process=os.getpid(): (driver, process))  # noqa: B008
    monkeypatch.setattr(drivers, "device", driver.device)
    monkeypatch.setattr(drivers, "torch_queries", lambda: queries)
    monkeypatch.setattr(assembler, "version", lambda: "13.0.88")
    monkeypatch.setattr(Specialization, "binary", binary)
    monkeypatch.setattr(Specialization, "prepared", SimpleNamespace(variants=variants))
    monkeypatch.setattr(treadle.JITFunction, "launch", launch)
    return library


@pytest.fixture
def kernel():
    @treadle.jit(do_not_specialize=["free"])
    def kernel(x, y, n=5, free=1, BLOCK: tl.constexpr = 16):
        pass

    return kernel


def floats(count=256):
    return on_gpu(torch.zeros(count))


def test_a_launch_reaches_the_driver_and_its_repeat_takes_the_shortcut(gpu, kernel):
    x, y = floats(), floats()
    first, second = (kernel[2, 3](x, y, 48, num_warps=8) for _ in range(2))
    assert first is second and gpu.general == 1
    assert gpu.launches[0] == gpu.launches[1]
    started = gpu.launches[1]
    assert (started.grid, started.block, started.shared, started.stream) == ((2, 3, 1), (256, 1, 1), 256, 7 << 32)
    assert started.values == [x.data_ptr(), y.data_ptr(), 48, 1]
    assert first.asm["ptx"] == "(16, 16, 16, 1)"


def test_an_object_that_wraps_a_tensor_takes_the_shortcut(gpu, kernel):
    x = floats()
    for offset in 0, 16, 4, 20:
        kernel[(1,)](SimpleNamespace(base=x, dtype=x.dtype, data_ptr=partial(int, x.data_ptr() + offset)), x)
        assert gpu.launches[-1].values[0] == x.data_ptr() + offset
    assert gpu.general == 2  # once for each alignment
    with pytest.raises(ArgumentError, match="host memory"):
        kernel[(1,)](SimpleNamespace(dtype=x.dtype, data_ptr=torch.zeros(4).data_ptr), x)


def test_a_wrapper_is_tested_for_overlap_by_the_tensor_that_holds_its_address(gpu, kernel):
    gpu.asks = {"disjoint": ((0, 1),)}
    x, y = floats(), floats()
    alone = kernel[(1,)](SimpleNamespace(base=y, dtype=y.dtype, data_ptr=y.data_ptr), x)
    assert alone.binary.contract.disjoint
    overlapping = kernel[(1,)](SimpleNamespace(base=y, dtype=x.dtype, data_ptr=x.data_ptr), x)
    assert not overlapping.binary.contract.disjoint
    assert gpu.launches[-1].values[:2] == [x.data_ptr()] * 2


def test_the_shortcut_always_agrees_with_the_general_path(gpu, kernel):
    rng, x = random.Random(0), floats()
    pointers = [x, on_gpu(x[1:]), on_gpu(x[2:]), on_gpu(x.half()), treadle.reinterpret(x, tl.int32)]
    descriptors = [TensorDescriptor(x, [8, width], [16, 1], [8, 16]) for width in (16, 12)]
    numbers = [0, 1, 2, 3, 16, 24, -16, -1, 2**31 - 1, 2**31, -(2**31) - 16, 2**63, True, False, 1.0, 1e300, None]
    others = [(x, 1), (x, 2), (x, (None, 32)), "text", tl.constexpr(3), *descriptors]
    constants = [1, True, 1.0, 2, (1,), (True,), None, tl.float16, [1], tl.constexpr(1)]
    pools = [pointers, pointers + numbers + others, numbers + others, [1, 16, 1.5], constants]
    arguments = [pool[0] for pool in pools]
    for _ in range(800):
        at = rng.randrange(len(pools))
        arguments[at] = rng.choice(pools[at])
        options = rng.choice([{}, {}, {}, {"num_warps": 2}, {"num_stages": 2}])
        kernel[(3,)](*arguments, **options)
        before = gpu.general
        quick = kernel[(3,)](*arguments, **options)
        assert gpu.general == before
        assert quick is kernel.launch((3,), None, options, arguments).kernel
        assert gpu.launches[-3] == gpu.launches[-2] == gpu.launches[-1]


def test_scalars_are_packed_by_their_annotations(gpu):
    @treadle.jit
    def scalars(x, flag, half: tl.float16, big: tl.int64, exact: "fp64", huge):  # noqa: F821
        pass

    for _ in range(2):
        scalars[(1,)](floats(), True, 1.5, 1, 0.1, 1e300)
        assert gpu.launches[-1].values[1:] == [True, 1.5, 1, 0.1, float("inf")]


def test_tensor_maps_are_encoded_once_and_give_way_to_the_fallback_variant(gpu, kernel):
    gpu.asks = {"tensor_maps": (TensorMapRecipe(0, 4, (((1, (2,)),), ((9, ()),)), (((4, (2,)),),), (32, 8), 128),)}
    x, y = floats(), floats()
    for _ in range(3):
        eager = kernel[(1,)](x, y, 48)
    assert gpu.encoded == [(x.data_ptr(), 2, (48, 9), (192,), (32, 8), 3)] == gpu.launches[-1].values[-1:]
    assert kernel[(1,)](x, y, 80) is eager and gpu.launches[-1].values[-1][2] == (80, 9)
    for _ in range(2):
        assert kernel[(1,)](x, y, 0).failed and gpu.launches[-1].values[2:] == [0, 1]


def test_arguments_that_share_storage_take_the_fallback_variant(gpu, kernel):
    gpu.asks = {"disjoint": ((0, 1),)}
    x, y = floats(), floats()
    assert [bool(kernel[(1,)](x, other, 1).failed) for other in (y, on_gpu(x[64:]), y, x)] == [False, True, False, True]
    assert gpu.general == 1


def test_a_persistent_kernel_gets_the_grid_as_parameters(gpu, kernel):
    gpu.asks = {"resident_blocks": 2}
    for grid, blocks in ((50, 2, 1), 100), ((50, 4, 3), 264):
        kernel[grid](floats(), None)
        assert (gpu.launches[-1].grid, gpu.launches[-1].values[-3:]) == ((blocks, 1, 1), list(grid))
    with pytest.raises(ArgumentError, match="grid"):
        kernel[-1, -1](floats(), None)


def test_blocks_with_several_programs_are_fewer_and_get_the_grid_as_parameters(gpu, kernel):
    gpu.asks = {"programs_per_block": (1, 8, 1), "is_dependent": True}
    kernel[3, 17, 2](floats(), None)
    started = gpu.launches[-1]
    assert (started.grid, started.values[-3:], started.attributes) == ((3, 3, 2), [3, 17, 2], {6: 1})
    with pytest.raises(ArgumentError, match="grid"):
        kernel[1, 65536](floats(), None)


def test_a_fixed_signature_still_tells_alignments_and_sizes_apart(gpu, kernel):
    x = floats()
    compiled = kernel[(1,)](x, None, 32, 7)
    compiled.has_fixed_signature = True
    for tensor, n in [(x, 32), (on_gpu(x[1:]), 32), (x, 34)] * 2:
        compiled.run(2, 1, 1, 9, *[None] * 5, tensor, None, n, 7, 16)
    assert gpu.launches[1:4] == gpu.launches[4:]
    assert [started.binary.assembly for started in gpu.launches[4:]] == ["(16, 16, 1)", "(4, 16, 1)", "(16, 2, 1)"]
    assert (gpu.launches[-1].stream, gpu.launches[-1].values) == (9, [x.data_ptr(), 34, 7])


def test_values_and_the_grid_may_choose_the_variant(gpu, kernel):
    def choose(values, grid):
        return Widths((), (values[1] // 128, grid[0] > 2))

    Specialization.prepared.variants = lambda *_, **__: SimpleNamespace(choose=choose, positions=(1,), reads_grid=True)
    x, launches = floats(), [(1, 16), (1, 528), (3, 528), (2, 16)]
    variants = [kernel[(programs,)](x, 1, n, 600).asm["ptx"] for programs, n in launches]
    assert variants == ["(0, False)", "(4, False)", "(4, True)", "(0, False)"] and gpu.general == 1


def test_launch_attributes(gpu, kernel):
    kernel[(1,)](floats(), None, launch_pdl=True, launch_cooperative_grid=True)
    gc.collect()
    kernel[(1,)](floats(), None, launch_pdl=True, launch_cooperative_grid=True)
    assert [started.attributes for started in gpu.launches] == [{2: 1, 6: 1}] * 2


def test_grids(gpu, kernel):
    x = floats()
    for _ in range(2):
        kernel[lambda meta: [meta["n"] // meta["BLOCK"], torch.tensor(2)]](x, x, 64)
        assert gpu.launches.pop().grid == (4, 2, 1)
        kernel[(4, 0)](x, x, 64)
        assert not gpu.launches
        for bad in (1, 1, 1, 1), (), 4, (1.5,), (-1,):
            with pytest.raises(ArgumentError, match="grid"):
                kernel[bad](x, x, 64)


def test_threads_keep_their_own_arguments_devices_and_streams(gpu, kernel):
    def work(number):
        x = on_gpu(torch.zeros(4), number % 2)
        gpu.current.device, gpu.current.stream = number % 2, number
        for step in range(200):
            kernel[(number,)](x, x, 16 * number, step)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(1, 9)))
    finally:
        sys.setswitchinterval(interval)
    seen = sorted((s.grid[0], s.stream, s.device, *s.values[2:]) for s in gpu.launches)
    assert seen == [(n, n, n % 2, 16 * n, step) for n in range(1, 9) for step in range(200)]


def launch_on(gpu, device, kernel, grid=(1000,), shared=False):
    gpu.current.device = device
    x, y = (on_gpu(torch.zeros(256), device) for _ in range(2))
    return kernel[grid](x, x if shared else y, 48)


def test_each_device_gets_its_own_code_function_and_grid(gpu, kernel):
    """The thread's context is sometimes none, and sometimes another device's. It must be left as it was."""
    recipe = TensorMapRecipe(0, 4, (((1, (2,)),),), (), (32,), 0)
    gpu.asks = {"resident_blocks": 1, "tensor_maps": (recipe,), "disjoint": ((0, 1),)}
    rng, chips = random.Random(0), [("sm90", 132), ("sm90", 114), ("sm80", 108)]
    for _ in range(200):
        device, context, shared = rng.randrange(3), rng.randrange(4), rng.random() < 0.3
        gpu.contexts[:] = [context]
        assert bool(launch_on(gpu, device, kernel, shared=shared).failed) == shared
        started, (target, processors) = gpu.launches.pop(), chips[device]
        assert (started.device, started.binary.target) == (device, target) and not gpu.launches
        assert started.grid[0] == (1000 if shared else processors)
        assert gpu.contexts == [context or int(device == 0)]
    assert (len(gpu.binaries), len(gpu.functions), gpu.general) == (4, 6, 3)


def test_a_compiled_kernel_follows_the_current_device(gpu, kernel):
    compiled = launch_on(gpu, 0, kernel)
    for device in 1, 0, 1:
        gpu.current.device, x = device, on_gpu(torch.zeros(4), device)
        compiled[(1,)](x, x, 48, 1, 16)
        assert gpu.launches[-1].device == device


def test_each_device_has_its_own_limits(gpu, kernel):
    gpu.asks = {"shared_bytes": 200_000}
    launch_on(gpu, 0, kernel)
    with pytest.raises(treadle.OutOfResources, match="the limit is 166912"):
        launch_on(gpu, 2, kernel)
    properties = treadle.runtime.driver.active.utils.get_device_properties
    devices = None, torch.device("cuda"), torch.device("cuda:1"), 0
    assert [properties(device)["multiprocessor_count"] for device in devices] == [108, 108, 114, 132]


def test_a_kernel_that_is_defined_again_is_not_loaded_again(gpu, kernel):
    for _ in range(3):
        treadle.jit(kernel.fn)[(1,)](floats(), None)
    assert (len(gpu.launches), len(gpu.functions)) == (3, 1)


def test_another_gpus_tensor_needs_peer_access(gpu, kernel):
    x, far = floats(), on_gpu(torch.zeros(4), 1)
    kernel[(1,)](x, x)
    gpu.peer_access = True
    kernel[(1,)](x, far)
    assert (gpu.launches[-1].device, gpu.launches[-1].values[1]) == (0, far.data_ptr())
    gpu.peer_access = False
    with pytest.raises(ArgumentError, match="on GPU 1, which GPU 0 cannot reach"):
        kernel[(1,)](x, far)


def test_a_forked_child_is_refused(gpu, kernel):
    x = floats()
    kernel[(1,)](x, x)
    if (child := os.fork()) == 0:
        try:
            kernel[(1,)](x, x)
        except DriverError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_child_of_a_process_in_which_only_torch_used_the_gpu_is_told_why(gpu):
    gpu.failure = 3
    with pytest.raises(DriverError, match="'spawn'"):
        CudaDriver(gpu)


def test_launches_leak_nothing(gpu, kernel):
    gpu.asks = {"tensor_maps": (TensorMapRecipe(0, 4, (((1, (2,)),),), (), (32,), 0),), "disjoint": ((0, 1),)}
    x, y = floats(), floats()
    references = sys.getrefcount(x)

    def held_after(sizes):
        for size in sizes:
            kernel[(1,)](x, y, 16 * size)
        assert len(gpu.encoded) == len(sizes)
        gpu.launches.clear(), gpu.encoded.clear()
        # For a subclass of Tensor, torch looks up "__torch_function__" by a new string at every call, and CPython's
        # cache of attributes keeps as many of those as happen to have different addresses.
        sys._clear_type_cache()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        # The remembered tensor maps are as many after each of these.
        before, after = held_after(range(1, Memo.SIZE + 10)), held_after(range(10_000, 10_000 + Memo.SIZE))
    finally:
        tracemalloc.stop()
    assert after - before < 2 * Memo.SIZE  # the least leak is a pointer for each launch
    assert sys.getrefcount(x) == references


def test_settings_and_hooks_are_seen_by_the_shortcut(gpu, kernel, monkeypatch):
    x, seen = floats(), []
    plain = kernel[(1,)](x, x)
    monkeypatch.setenv("TREADLE_WITHOUT", "tma, roles")
    assert kernel[(1,)](x, x).specialization.options.without == ("roles", "tma")
    monkeypatch.delenv("TREADLE_WITHOUT")
    with knobs.runtime.scope():
        knobs.runtime.launch_enter_hook = lambda launch: seen.append(launch.get()["name"])
        assert kernel[(1,)](x, x) is kernel[(1,)](x, x) is plain
    kernel[(1,)](x, x)
    assert seen == ["kernel"] * 2


def test_hooks_surround_a_load(gpu, kernel):
    calls = []
    with knobs.runtime.scope():
        knobs.runtime.kernel_load_start_hook = knobs.runtime.kernel_load_end_hook = lambda *facts: calls.append(facts)
        compiled, _ = (kernel[(1,)](floats(), None) for _ in range(2))
    assert calls == [(None, function, "kernel", {}, compiled.hash) for function in (None, 1 << 40)]


def test_a_setting_that_is_undone_is_not_remembered(gpu, kernel, monkeypatch):
    monkeypatch.delenv("TRITON_DEBUG", raising=False)
    x = floats()
    with knobs.runtime.scope():
        knobs.runtime.debug = True
        assert kernel[(1,)](x, x).metadata.debug
    assert not kernel[(1,)](x, x).metadata.debug and "TRITON_DEBUG" not in os.environ
    knobs.runtime.debug = True
    assert kernel[(1,)](x, x).metadata.debug
    del knobs.runtime.debug
    assert not kernel[(1,)](x, x).metadata.debug
    monkeypatch.setenv("TRITON_DEBUG", "1")
    knobs.refresh_knobs()
    assert kernel[(1,)](x, x).metadata.debug


def test_a_function_argument_whose_source_is_replaced_is_traced_again(gpu, kernel):
    x, function = floats(), treadle.jit(kernel.fn)
    first = kernel[(1,)](x, x, BLOCK=function)
    function._unsafe_update_src(function.src.replace("pass", "return"))
    assert kernel[(1,)](x, x, BLOCK=function) is not first


def test_compile_hooks_hear_of_variants_that_the_shortcut_needs(gpu, kernel):
    gpu.asks, heard = {"disjoint": ((0, 1),)}, []
    x, y = floats(), floats()
    with knobs.runtime.scope():
        knobs.runtime.jit_cache_hook = lambda compile, **_: heard.append(compile) or len(heard) == 2
        plain, declined, fallback = (kernel[(1,)](x, other) for other in (y, x, x))
    assert (bool(plain.failed), declined, bool(fallback.failed), gpu.general, len(gpu.launches)) == (
        False,
        None,
        True,
        1,
        2,
    )
    assert kernel.preload(heard[-1]["specialization_data"]) is fallback


def test_a_compiled_kernel_chooses_its_variant_anew(gpu, kernel):
    x = floats()
    compiled = kernel[(1,)](x, None, 8)
    for values in (x, None, 6, 1, 16), (x, None, 6, 1), (x, None, 6, 1, 16):
        compiled[(5,)](*values, stream=3)
        started = gpu.launches[-1]
        assert (started.binary.assembly, started.stream, started.values[1:]) == ("(16, 2, 1)", 3, [6, 1])


def test_gpu_arguments_never_fall_back_to_the_cpu(gpu, kernel, monkeypatch):
    with pytest.raises(ArgumentError, match="not pinned"):
        kernel[(1,)](floats(), torch.zeros(4).numpy())
    monkeypatch.setenv("TREADLE_TARGET", "cpu")
    with pytest.raises(ArgumentError, match="the arguments are on Stand-in"):
        kernel[(1,)](floats(), None)


def test_a_failed_launch_says_why(gpu, kernel):
    gpu.failure = 700
    with pytest.raises(DriverError, match=r"kernel on the grid \(2, 1, 1\): an illegal memory access"):
        kernel[(2,)](floats(), None)


def test_an_array_with_the_cuda_interface_keeps_its_device_and_stream(gpu, kernel):
    def array(stream):
        interface = {"shape": (8,), "typestr": "<f2", "data": (4096, False), "version": 3, "stream": stream}
        return SimpleNamespace(__cuda_array_interface__=interface)

    kernel[(1,)](array(11), array(None))
    started = gpu.launches[-1]
    assert (started.device, started.stream, started.binary.parameters[0], started.values[0]) == (1, 11, "*f16", 4096)
    kernel[(1,)](SimpleNamespace(**vars(array(13)), __dlpack__=None), None)  # CuPy's arrays have both
    assert gpu.launches[-1].stream == 13
    kernel[(1,)](array(11), array(12))
    assert gpu.launches[-2] == "synchronize 1"


def test_a_choice_on_the_cpu_does_not_keep_the_gpu_from_tuning(gpu, kernel, monkeypatch):
    monkeypatch.setenv("TREADLE_WORKERS", "1")
    monkeypatch.setattr(CompiledKernel, "_run_on_cpu", lambda *_: None)
    monkeypatch.setattr(timing, "do_bench", lambda call, **_: call() or 1 / gpu.launches[-1].block[0])
    tuned = treadle.autotune([treadle.Config({}, num_warps=warps) for warps in (2, 8)], [])(kernel)
    assert [tuned[(1,)](x, None).metadata.num_warps for x in (torch.zeros(4), floats(), floats())] == [2, 8, 8]
    assert len(gpu.launches) == 2 + 2


def test_tuning_results_are_kept_on_disk(gpu, kernel, monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TREADLE_WORKERS", "1")

    def bench(call, quantiles):
        call()
        return [1 / gpu.launches[-1].block[0]]

    def launches_to_tune(n):
        configs = [treadle.Config({}, num_warps=warps) for warps in (2, 8, 4)]
        tuned = treadle.autotune(configs, ["n"], do_bench=bench, cache_results=True)(kernel)
        gpu.launches.clear()
        assert tuned[(1,)](floats(), None, n).metadata.num_warps == 8
        return len(gpu.launches) - 1

    assert [launches_to_tune(n) for n in (16, 16, 32)] == [3, 0, 3]
    monkeypatch.setattr(treadle.runtime.autotuner, "RESULTS_FORMAT", 0)
    assert launches_to_tune(16) == 3


def test_a_float_beyond_its_type_is_infinity_whatever_struct_makes_of_it(gpu, monkeypatch):
    @treadle.jit
    def scalars(x, plain, half: tl.float16):
        pass

    class Strict(struct.Struct):
        """As from Python 3.14 on."""

        def pack_into(self, memory, offset, *values):
            struct.pack("=f", values[1])
            super().pack_into(memory, offset, *values)

    monkeypatch.setattr(struct, "Struct", Strict)
    largest = float(np.finfo(np.float32).max)
    with warnings.catch_warnings(action="error"):
        for value, packed in (-1e39, -math.inf), (1e308, math.inf), (largest * (1 + 2**-26), largest):
            scalars[(1,)](floats(), value, value)
            assert gpu.launches[-1].values[1:] == [packed, math.copysign(math.inf, value)]


@pytest.mark.parametrize("asks", [{}, {"resident_blocks": 1}], ids=["plain", "persistent"])
def test_a_grid_beyond_the_limits_is_refused_on_either_path(asks, gpu, kernel):
    gpu.asks, x = asks, floats()
    for _ in range(2):
        gpu.failure = 0 if asks else 1  # the driver sees the grid only if it is not persistent
        with pytest.raises(ArgumentError, match="at most 65,535 programs"):
            kernel[1, 1, 65536](x, x)
        gpu.failure = 0
        kernel[1, 65535](x, x)


def test_a_launch_stays_in_a_context_of_the_callers(gpu, kernel):
    x, contexts = floats(), []
    for context, gpu.generation in (11, 0), (11, 0), (1, 0), (12, 0), (11, 100):  # the last takes a dead one's address
        gpu.contexts[:] = [context]
        kernel[(1,)](x, x)
        assert gpu.contexts == [context]
        contexts.append(gpu.launches[-1].device + 1)
    assert contexts == [11, 11, 1, 1, 11]  # 12 is on another device
    assert [context for _, context in gpu.functions] == [1, 11, 11]
    drivers.gpu().synchronize(drivers.device(0))
    assert gpu.launches[-2:] == ["synchronize 10", "synchronize 0"]


def test_code_is_unloaded_once_nobody_has_it(gpu, kernel):
    first, second = (treadle.jit(kernel.fn)[(1,)](floats(), None) for _ in range(2))
    first.unload()
    assert not gpu.unloaded
    second.unload()
    assert len(gpu.unloaded) == 1 and gpu.launches[-1] == "synchronize 0"
    second[(1,)](floats(), None, 5, 1, 16)
    assert len(gpu.functions) == 2


def test_the_shortcut_sees_what_a_kernel_depends_on(gpu):
    settings = ModuleType("settings")
    settings.VALUE = tl.constexpr(1)

    @treadle.jit
    def put(x):
        tl.store(x, settings.VALUE)

    x = floats()
    first = put[(1,)](x)
    settings.VALUE = tl.constexpr(1)
    assert put[(1,)](x) is put[(1,)](x) is first and gpu.general == 2
    settings.VALUE = tl.constexpr(2)
    assert put[(1,)](x).hash != first.hash


@pytest.mark.parametrize("library", ["torch", "another"])
def test_tuning_puts_back_what_a_kernel_updates_on_the_gpu(library, gpu, monkeypatch):
    @treadle.jit
    def bump(x):
        tl.store(x, tl.load(x) + 1)

    class Running(list):
        """Does what the kernel would."""

        def append(self, started):
            if not isinstance(started, str):
                seen.append(memory.item())
                memory.add_(1)

    monkeypatch.setenv("TREADLE_WORKERS", "1")
    memory, seen, gpu.launches = torch.zeros(1), [], Running()
    interface = {"shape": (1,), "typestr": "<f4", "data": (memory.data_ptr(), False), "version": 3}
    x = on_gpu(memory) if library == "torch" else SimpleNamespace(__cuda_array_interface__=interface)
    configs = [treadle.Config({}, num_warps=warps) for warps in (4, 8)]
    bump[(1,)](x, **configs[0].all_kwargs())  # so there is a shortcut already
    treadle.autotune(configs, [], do_bench=lambda call, quantiles: call() or call() or 1)(bump)[(1,)](x)
    assert seen == [0, *[1] * 5] and not gpu.allocated
    if library == "another":
        gpu.room = 0
        with pytest.warns(NotTuned, match="`x`, whose storage of 0 MB cannot be copied"):
            treadle.autotune(configs, [], do_bench=lambda call, quantiles: call() or 1)(bump)[(1,)](x)
        assert memory.item() == 3


@pytest.mark.parametrize(("hip", "vendor"), [(None, "cuda"), ("6.4.0", "hip")])
@pytest.mark.parametrize("is_imported", [True, False])
def test_with_two_vendors_the_driver_is_torchs(hip, vendor, is_imported, monkeypatch, tmp_path):
    monkeypatch.setattr(drivers, "VENDORS", [lambda: "cuda", lambda: "hip"])
    if is_imported:
        monkeypatch.setattr(torch.version, "hip", hip)
    else:
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch/__init__.py").write_text("raise ImportError")
        (tmp_path / "torch/version.py").write_text(f"hip = {hip!r}")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "torch")
    assert drivers._opened.__wrapped__()[0] == vendor


def test_the_driver_gets_the_arguments_as_the_grids_function_leaves_them(gpu, kernel):
    first, second = floats(), floats()

    def grid(meta):
        meta["x"], meta["n"], meta["BLOCK"] = second, 48, 2
        return (1,)

    for _ in range(2):
        compiled = kernel[grid](first, first, 64)
        assert gpu.launches.pop().values == [second.data_ptr(), first.data_ptr(), 48, 1]
    assert gpu.general == 1
    assert compiled is kernel[(1,)](second, first, 48)  # a constexpr stays as it was passed
