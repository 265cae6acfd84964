"""One variant of a kernel, and the three ways to run it: the interpreter, the simulator and the GPU."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import treadle.language as tl
from treadle.abi.binary import Binary
from treadle.abi.contract import OWN_LAUNCHER, Grid, Guards
from treadle.abi.scale import MANY_TRIPS, SCALES, USUAL_SCALE
from treadle.compiler import Widths
from treadle.errors import TreadleError
from treadle.ir import format_function
from treadle.runtime import drivers, interception, knobs, targets
from treadle.runtime.drivers import Device
from treadle.runtime.errors import ArgumentError, shown_plainly
from treadle.runtime.launch import accesses, arguments, grids, placement
from treadle.runtime.launch.arguments import Constant, Kind, Leaf
from treadle.runtime.launch.arrays import Array, storage_of
from treadle.runtime.launch.dispatch import Dispatcher, FixedSignature, Outcome
from treadle.runtime.launch.launcher import Launcher, make_chooser, make_launcher
from treadle.runtime.launch.sizes import Sizes, sizes_of
from treadle.runtime.notices import mention_unverified
from treadle.runtime.on_cpu import OnCpu
from treadle.runtime.specialization import Specialization
from treadle.runtime.targets import GPUTarget
from treadle.runtime.tuning import trials
from treadle.targets.nvidia.assembler import how_to_install
from treadle.targets.nvidia.disassembler import disassembled


class KernelMetadata(NamedTuple):
    name: str
    hash: str
    target: GPUTarget
    shared: int
    num_warps: int
    num_stages: int
    maxnreg: int | None
    debug: bool
    enable_fp_fusion: bool
    launch_cooperative_grid: bool
    launch_pdl: bool
    num_ctas: int = 1
    cluster_dims: tuple[int, int, int] = (1, 1, 1)
    global_scratch_size: int = 0


@dataclass
class Launch:
    """What the launch hooks are given."""

    kernel: CompiledKernel
    grid: Grid
    stream: int
    arguments: Sequence[object]
    report: Any = None  # the simulator's, once it has run

    def get(self) -> dict[str, Any]:
        kernel = self.kernel
        facts = {"name": kernel.name, "function": kernel.function, "stream": self.stream}
        if describe := getattr(kernel.src.fn, "launch_metadata", None):
            named = dict(zip(kernel.specialization.names, self.arguments, strict=True))
            facts |= describe(self.grid, kernel.metadata, named)
        return facts


class NotPortable(UserWarning):
    """Someone has taken an image that only treadle knows how to launch."""


_ONLY_FOR_TREADLE = "is only for treadle to launch: `triton.compile` gives one that follows Triton's conventions"


class Assembly(dict[str, Any]):
    """A kernel's texts and images by name. The tile IR is printed only on request."""

    def __init__(self, specialization: Specialization) -> None:
        self.specialization = specialization
        self.caveat = ""  # why a launcher that was written for Triton's images cannot start this one

    def __getitem__(self, name: str) -> Any:
        if self.caveat and name in ("cubin", "hsaco") and name in self:
            warnings.warn(f"the {name} of {self.specialization.function.name} {self.caveat}", NotPortable, stacklevel=2)
        return super().__getitem__(name)

    def __missing__(self, name: str) -> Any:
        if name == "cubin" and "ptx" in self:
            raise TreadleError(f"there is only PTX, because NVIDIA's ptxas is not installed: {how_to_install()}")
        if name == "sass" and "ptx" in self:
            return self.setdefault(name, disassembled(self.get("cubin") or self["cubin"]))
        if name not in ("tile", "ttir"):
            raise KeyError(f"no {name!r} for the target {self.specialization.target}, only {['tile', *self]}")
        return format_function(self.specialization.function)

    def __reduce__(self) -> tuple[Any, ...]:
        return Assembly, (self.specialization,), vars(self), None, iter(self.items())


def _listings(binary: Binary) -> dict[str, str | bytes]:
    text_name, image_name = targets.family_of(binary.target).listings
    listings: dict[str, str | bytes] = {text_name: binary.assembly, **binary.listings}
    if binary.image:
        listings[image_name] = binary.image
    return listings


class PerProcess(dict[Any, Any]):
    """Holds what means nothing in another process, so it is pickled empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, ()


def _may_be_shortcut(arrays: Sequence[Array], device: Device) -> bool:
    """Whether launches like this one may skip the general path, which alone serves hooks, trials and other devices."""
    is_watched = knobs.runtime.launch_enter_hook or knobs.runtime.launch_exit_hook or trials.waiting
    return bool(arrays) and not is_watched and all(array.ordinal == device.ordinal for array in arrays)


def variant(
    specialization: Specialization, src: Any, widths: Widths, failed: Guards = frozenset(), warmup: bool = False
) -> CompiledKernel:
    variants: dict[tuple[Widths, Guards], CompiledKernel] = specialization.variants
    usual = widths._replace(scale=USUAL_SCALE)
    if failed and (widths, failed) not in variants and (usual, specialization.all_guards) in variants:
        widths, failed = usual, failed | specialization.all_guards  # a warm-up has made it, so that no launch need wait
    if (widths, failed) not in variants:
        if known := next((each for each in list(variants.values()) if each.suits(widths, failed)), None):
            return variants.setdefault((widths, failed), known)
        observer = specialization.observer
        with observer(specialization, widths, failed, warmup) if observer else nullcontext():
            variants.setdefault((widths, failed), listened_to(specialization, src, widths, failed))
    return variants[widths, failed]


def covering_variants(specialization: Specialization, src: Any, divisors: Sequence[int]) -> CompiledKernel:
    """Make all that covered launches with these divisors can need. The result is the one for an ordinary launch."""
    ordinary = at_every_scale(specialization, src, specialization.widths(divisors))
    if ordinary.binary is None:
        return ordinary
    narrowest = specialization.variants_for(divisors).narrowest
    specialization.examples.setdefault(narrowest, specialization.examples[ordinary.widths])
    variant(specialization, src, narrowest, warmup=True)
    for kernel in list(specialization.variants.values()):
        if kernel.binary and kernel.binary.contract.has_guards and not kernel.failed:
            usual = kernel.widths._replace(scale=USUAL_SCALE)
            specialization.examples.setdefault(usual, specialization.examples[kernel.widths])
            variant(specialization, src, usual, specialization.all_guards, warmup=True)
    return ordinary


def at_every_scale(specialization: Specialization, src: Any, widths: Widths) -> CompiledKernel:
    """This variant, and those for other sizes and shapes of grid. Most kernels need only the one."""
    kernel = variant(specialization, src, widths, warmup=True)
    if kernel.binary is None or kernel.binary.scales == SCALES or specialization.options.expected_programs:
        return kernel
    for scale in reversed(SCALES):  # a plan for large launches often suits smaller ones
        is_possible = scale.trips == MANY_TRIPS or specialization.prepared.trips
        if is_possible and scale.long_axis in specialization.prepared.axes:
            other = widths._replace(scale=scale)
            specialization.examples.setdefault(other, specialization.examples[widths])
            variant(specialization, src, other, warmup=True)
    return kernel


def listened_to(specialization: Specialization, src: Any, widths: Widths, failed: Guards) -> CompiledKernel:
    listener = knobs.compilation.listener
    if listener is None:
        return CompiledKernel(specialization, src, widths, failed)
    is_stored, start = specialization.stored(widths, failed) is not None, time.perf_counter_ns()
    kernel = CompiledKernel(specialization, src, widths, failed)
    times = knobs.CompileTimes(total=(time.perf_counter_ns() - start) // 1000)
    listener(src=src, metadata=kernel.metadata._asdict(), metadata_group={}, times=times, cache_hit=is_stored)
    return kernel


def with_constexprs(source: Any, values: Sequence[object]) -> Sequence[object]:
    """Callers that were written for some versions of Triton leave the constexprs out of a compiled kernel's launch."""
    declared = [parameter.is_constexpr for parameter in source.params]
    if len(values) == len(declared):
        return values
    if len(values) != declared.count(False):
        raise ArgumentError(f"{source.__name__} takes {len(declared)} arguments, not {len(values)}")
    rest = iter(values)
    return tuple(None if is_constexpr else next(rest) for is_constexpr in declared)


class CompiledKernel:
    """What a launch returns. Inductor pickles its `__dict__`, with `module`, `function` and `run` cleared."""

    sizes: Sizes | None = None  # of the last launch or warm-up that took the general path
    has_fixed_signature = False  # whether whoever calls `run` vouches for the arguments' types and their device
    keeps_scale = False  # whether launches of any size through `run` get the plan for this one's

    def __init__(self, specialization: Specialization, src: Any, widths: Widths, failed: Guards) -> None:
        self.specialization, self.src = specialization, src
        self.widths, self.failed = widths, failed  # `failed` are the guards that a fallback variant does without
        self.name = specialization.function.name
        target, options = specialization.target, specialization.options
        self.binary = binary = None if target == "cpu" else specialization.binary(widths, failed)
        mention_unverified(specialization)
        if options.schedule and binary and binary.summary:
            from treadle.schedule_file import warn_of_impossible_widths

            warn_of_impossible_widths(options.schedule, len(binary.summary.widths))
        self.hash = specialization.key(widths, failed)
        self.n_regs = self.n_spills = shared = 0
        self.asm = Assembly(specialization)
        if binary:
            self.n_regs, shared = binary.registers, binary.shared_bytes
            self.n_spills = binary.spills // 4  # Triton counts registers
            self.asm.update(_listings(binary))
        entry = self.name
        if binary and OWN_LAUNCHER in failed:
            entry = binary.name  # by which its launcher looks it up
        else:
            self.asm.caveat = _ONLY_FOR_TREADLE
        self.is_pinned = False  # whether each direct launch runs this very variant
        chosen = {name: value for name, value in vars(options).items() if name in KernelMetadata._fields}
        gpu = GPUTarget.named(target)
        if binary:  # programs work out from this how many blocks fit
            chosen["num_warps"] = binary.threads // gpu.warp_size
        self.metadata = KernelMetadata(entry, self.hash, gpu, shared, **chosen)
        self.packed_metadata = (self.metadata.num_warps, 1, shared)
        self.module: None = None
        self.function: int | None = None
        self._loaded = PerProcess()

    def suits(self, widths: Widths, failed: Guards) -> bool:
        """Whether it is the variant with these widths, or differs only in a scale for which it would do."""
        is_alike = failed == self.failed and widths._replace(scale=self.widths.scale) == self.widths
        return is_alike and (widths == self.widths or self.binary is None or widths.scale in self.binary.scales)

    def start(
        self, grid: Grid, stream: int | None, values: Sequence[object], leaves: list[Leaf], device: Device | None
    ) -> Outcome:
        """Run on `device` or, if that is None, on the CPU. `leaves` are those of the arguments `values`."""
        arrays, hooks = arguments.arrays_of(leaves), knobs.runtime
        threads = grids.threads_of_a_program(self.binary, self.specialization.options) if self.binary else 0
        grids.check_limits(grid, self.specialization.target, threads)
        if placement.has_meta(arrays):
            return self._pretend(grid, values, leaves)
        if any(array.read_only for array in arrays):
            self._refuse_writes(leaves)
        if stream is None:
            stream = placement.stream_for(arrays, device) if device else 0
        if under_way := trials.current.get():
            under_way.before_launch(self.specialization.function, leaves, device)
        launch = Launch(self, grid, stream, values)
        if hooks.launch_enter_hook:
            hooks.launch_enter_hook(launch)
        if device:
            launch.kernel = self.launcher(device)(*grid, stream, *arguments.slots_of(leaves))
        else:
            launch.kernel = self._fitting(leaves, grid)
            launch.report = launch.kernel._run_on_cpu(grid, leaves)
        launch.kernel.sizes = sizes_of(grid, leaves)
        if hooks.launch_exit_hook:
            hooks.launch_exit_hook(launch)
        if device and _may_be_shortcut(arrays, device):
            return Outcome(launch.kernel, self.specialization.kinds, partial(self._repeater, device, leaves))
        return Outcome(launch.kernel)

    def _pretend(self, grid: Grid, values: Sequence[object], leaves: list[Leaf]) -> Outcome:
        if not knobs.runtime.skips_meta:
            advice = "`warmup` and `treadle explain` take them"
            raise ArgumentError(f"{self.name} cannot run on tensors on the device meta, which have no memory: {advice}")
        launch = Launch(self._fitting(leaves, grid), grid, 0, values)
        launch.kernel.sizes = sizes_of(grid, leaves)
        if hook := knobs.runtime.launch_exit_hook:
            hook(launch)
        return Outcome(launch.kernel)

    def _refuse_writes(self, leaves: Sequence[Leaf]) -> None:
        function = self.specialization.function
        for at in accesses.written(function):
            if getattr(leaves[at], "read_only", False):
                raise ArgumentError(f"{self.name} stores to `{function.params[at].name}`, which is a read-only array")

    def fallback(self, failed: Guards) -> CompiledKernel:
        """The variant for launches that fail these guards too. It may have others of its own."""
        return variant(self.specialization, self.src, self.widths, self.failed | failed)

    def _fitting(self, leaves: Sequence[Leaf], grid: Grid) -> CompiledKernel:
        """This variant if the launch passes its guards, or else the first fallback whose guards it passes."""
        if self.binary is None:
            return self
        values = arguments.values_of(leaves)
        failed = self.binary.contract.failed_guards(values, lambda at: storage_of(leaves[at]), grid)
        return self.fallback(failed)._fitting(leaves, grid) if failed else self

    def _run_on_cpu(self, grid: Grid, leaves: Sequence[Leaf]) -> Any:
        if "cpu" not in self._loaded:
            self._loaded["cpu"] = OnCpu(self.specialization.function, self.specialization.options, self.binary)
        return self._loaded["cpu"].run(grid, leaves)

    def handle(self, device: Device) -> int:
        if self.binary is None:
            raise ArgumentError(f"{self.name} was compiled for the CPU, but its arguments are on {device.name}")
        if device.ordinal not in self._loaded:
            self._call_load_hook(knobs.runtime.kernel_load_start_hook)
            self._loaded[device.ordinal] = self.function = drivers.gpu().load(self.binary, device)
            self._call_load_hook(knobs.runtime.kernel_load_end_hook)
        return int(self._loaded[device.ordinal])

    def unload(self) -> None:
        """Free this variant's code on the GPU. Only for one that no launch of the program's has been given."""
        handles = {key: handle for key, handle in self._loaded.items() if isinstance(key, int)}
        self._loaded.clear()
        self.function = None
        for ordinal, handle in handles.items():
            drivers.gpu().unload(handle, drivers.device(ordinal))

    def _call_load_hook(self, hook: knobs.Hook | None) -> None:
        if hook:
            hook(self.module, self.function, self.name, {}, self.hash)  # in Triton, the dict names the cache's files

    def launcher(self, device: Device, ignored: Sequence[int] = ()) -> Launcher:
        drivers.gpu()  # which refuses after a fork
        key = (device.ordinal, *ignored)
        if key not in self._loaded:
            function = self.handle(device)
            assert self.binary is not None

            def fallback(failed: Guards) -> Launcher:
                return self.fallback(failed).launcher(device, ignored)

            options = self.specialization.options
            self._loaded[key] = make_launcher(self, self.binary, options, device, function, ignored, fallback)
        launcher: Launcher = self._loaded[key]
        return launcher

    def _repeater(self, device: Device, leaves: Sequence[Leaf], ignored: Sequence[int]) -> Launcher:
        """The launcher for arguments with the divisors of these leaves. Their values may choose the variant."""
        specialization, divisors = self.specialization, arguments.divisors_of(leaves)
        variants = specialization.variants_for(divisors) if self.binary and not self.is_pinned else None
        if self.binary is None or variants is None:
            return self.launcher(device, ignored)
        if not (variants.positions or variants.reads_grid) and (self.keeps_scale or self.binary.scales == SCALES):
            return self.launcher(device, ignored)

        def choose(key: tuple[int, ...]) -> Launcher:
            values = dict(zip(variants.positions, key, strict=False))
            grid = key[len(variants.positions) :]
            widths = self._widths_for(divisors, values, grid)
            return variant(specialization, self.src, widths).launcher(device, ignored)

        return make_chooser(self.binary, ignored, variants.positions, choose)

    def _widths_for(self, divisors: Sequence[int], values: Any, grid: Sequence[int]) -> Widths:
        return self.specialization.widths(divisors, values, grid, self.widths.scale if self.keeps_scale else None)

    # Launching a compiled kernel directly. Its callers know only of Triton's coarser specialisation, so the
    # variant is chosen anew from the arguments.

    def kind_at(self, position: int, value: object) -> Kind:
        return self.specialization.kinds[position]

    @shown_plainly
    @interception.direct_launch
    def launch(self, grid: Any, stream: int | None, options: dict[str, Any], values: Sequence[object]) -> Outcome:
        specialization = self.specialization
        leaves = arguments.all_leaves(values, specialization.kinds)
        grid = grids.grid_of(grid)
        widths = self._widths_for(arguments.divisors_of(leaves), arguments.values_of(leaves), grid)
        is_chosen = self.is_pinned or self.suits(widths, frozenset())
        kernel = self if is_chosen else variant(specialization, self.src, widths)
        kernel.keeps_scale = self.keeps_scale
        device = placement.device_for(arguments.arrays_of(leaves))
        return kernel.start(grid, stream, values, leaves, device)

    @cached_property
    def run(self) -> Callable[..., None]:
        kinds, names = self.specialization.kinds, self.specialization.names
        if self.has_fixed_signature and all(isinstance(kind, Constant | tl.dtype) for kind in kinds):
            return FixedSignature(self, self.name, kinds).run
        unused = [at for at, kind in enumerate(kinds) if isinstance(kind, Constant)]
        dispatcher = Dispatcher(self, self.name, unused=unused)
        count = len(names)

        def run(x: int, y: int, z: int, stream: int | None, *rest: Any) -> None:
            """The arguments follow the function, its metadata and the hooks, which this kernel knows itself."""
            values: Sequence[object] = rest[5:]
            if len(values) != count:
                values = with_constexprs(self.src.fn, values)
            dispatcher[tuple(map(type, values))]((x, y, z), stream, (), {}, *values)

        return run

    def _init_handles(self) -> None:
        if "run" in vars(self) and vars(self)["run"] is None:  # Inductor has cleared it
            del self.run
        if self.binary and not self.function and (device := targets.default_device()):
            self.function = self.handle(device)

    def launch_metadata(self, grid: Grid, stream: int, *values: object) -> Launch:
        return Launch(self, grid, stream, values)

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        self._init_handles()
        sizes = grids.grid_of(grid)
        return lambda *values, stream=None: self.run(*sizes, stream, None, None, None, None, None, *values)
