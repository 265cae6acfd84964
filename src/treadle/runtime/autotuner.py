"""`autotune` and `heuristics`. Libraries subclass these, so their attributes and methods have Triton's names."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, as_completed
from functools import cached_property, partial
from itertools import chain, takewhile
from typing import Any

from treadle.compiler import Widths
from treadle.errors import CompileTimeAssertionFailure, OutOfResources, TreadleError
from treadle.runtime import knobs, targets
from treadle.runtime.cache import store
from treadle.runtime.drivers import Device
from treadle.runtime.errors import ArgumentError, AutotunerError, PTXASError, UnknownKeyword, shown_plainly
from treadle.runtime.generated import Memo, define
from treadle.runtime.hooks.deferral import ahead_of_its_launch, deferring_to
from treadle.runtime.jit import JITFunction, KernelInterface
from treadle.runtime.launch import placement
from treadle.runtime.launch.arrays import Array, as_array
from treadle.runtime.specialization import Specialization
from treadle.runtime.tuning import restoring, timing, trials
from treadle.runtime.tuning.checking import Comparison
from treadle.runtime.tuning.config import Config
from treadle.runtime.tuning.progress import progress
from treadle.runtime.tuning.snapshots import CannotRestore, Snapshot
from treadle.support import workers
from treadle.support.signatures import signature_of

__all__ = ["Autotuner", "Config", "Heuristics", "OutOfResources", "PTXASError", "autotune", "heuristics"]

UNFIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError)  # a configuration that raises these is skipped
RESULTS_FORMAT = 1

Timings = dict[Config, Any]  # milliseconds: a number, or quantiles that start with the median

# Kernels are tuned one at a time, or they would be timed beside each other.
_tuning = threading.RLock()
os.register_at_fork(after_in_child=_tuning._at_fork_reinit)  # type: ignore[attr-defined]
_dtype_names = Memo(lambda dtypes: tuple(str(dtype) for dtype in dtypes if dtype is not None))


def is_tuning() -> bool:
    """Whether this thread's launches are only trials of configurations."""
    return bool(_tuning._is_owned() or trials.current.get())  # type: ignore[attr-defined]


class Autotuner(KernelInterface):
    def __init__(
        self,
        fn: Any,
        arg_names: Sequence[str],
        configs: list[Config],
        key: Sequence[str],
        reset_to_zero: Sequence[str] | None,
        restore_value: Sequence[str] | None,
        pre_hook: Callable[..., object] | None = None,
        post_hook: Callable[..., object] | None = None,
        prune_configs_by: Mapping[str, Any] | None = None,
        warmup: int | None = None,
        rep: int | None = None,
        use_cuda_graph: bool = False,
        do_bench: Callable[..., Any] | None = None,
        cache_results: bool = False,
    ) -> None:
        self.fn, self.arg_names, self.keys = fn, arg_names, key
        self.configs = configs or [Config({})]
        self.cache: dict[Hashable, Config] = {}
        self._untimed: dict[Hashable, str] = {}  # the keys of `cache` that were chosen on the CPU, and for what target
        self.cache_results = cache_results or knobs.autotuning.cache
        self.reset_to_zero, self.restore_value = _names(reset_to_zero), _names(restore_value)
        for option, names in ("reset_to_zero", self.reset_to_zero), ("restore_value", self.restore_value):
            if unknown := [name for name in names if name not in arg_names]:
                raise UnknownKeyword(
                    f"`{option}` names `{unknown[0]}`, which is none of the parameters {', '.join(arg_names)}"
                )
        self.restore_copies: dict[str, list[Snapshot]] = {}
        self.pre_hook = pre_hook or self._prepare_arguments
        self.post_hook = post_hook or self._restore_arguments
        self.user_defined_pre_hook, self.user_defined_post_hook = bool(pre_hook), bool(post_hook)
        pruning = prune_configs_by or {}
        self.perf_model = pruning.get("perf_model")
        self.configs_top_k = pruning.get("top_k", 1.0)
        self.early_config_prune = pruning.get("early_config_prune")
        self.num_warmups, self.num_reps = warmup, rep
        self.use_cuda_graph, self._do_bench = use_cuda_graph, do_bench
        self.nargs: Any = None  # the positional arguments by name, while tuning
        self.base_fn = fn
        while not inspect.isfunction(self.base_fn):
            self.base_fn = self.base_fn.fn

    def run(self, *args: Any, grid: Any = None, warmup: bool = False, **kwargs: Any) -> Any:
        if len(self.configs) > 1:
            key = self._keys[len(args), *kwargs](*args, *kwargs.values())
            config = self.cache.get(key)
            if config is None or (self._untimed and key in self._untimed):
                config = self._tune(key, args, {**kwargs, "grid": grid, "warmup": warmup})
        else:
            config = self.configs[0]
        self.best_config = config
        settings = config.all_kwargs()
        if config.pre_hook:
            config.pre_hook({**self._named(args), **kwargs, **settings})
        if self.fn.__class__ is JITFunction and not warmup:
            return self.fn[grid](*args, **kwargs, **settings)
        return self.fn.run(*args, grid=grid, warmup=warmup, **kwargs, **settings)

    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        with _tuning:
            self.nargs = self._named(args)
            configs = self.prune_configs(kwargs)
            self.nargs = None
        return [self.fn.warmup(*args, **kwargs, **config.all_kwargs()) for config in configs]

    def _named(self, args: Sequence[object]) -> dict[str, Any]:
        return dict(zip(self._positional, args, strict=False))

    @cached_property
    def _positional(self) -> list[str]:
        starred = [p.name for p in signature_of(self.base_fn).parameters.values() if p.kind is p.VAR_POSITIONAL]
        return list(takewhile(lambda name: name not in starred, self.arg_names))

    @cached_property
    def _keys(self) -> Memo:
        """By the count of positional arguments and the names of the rest, a function of their values.

        It gives the key of `cache`: the values named in `keys`, then the type of each tensor, in the order passed.
        """

        def generate(call: tuple[Any, ...]) -> Callable[..., Any]:
            count, *keywords = call
            starred = ["*"] * (count - len(self._positional))
            names = [*self._positional[:count], *starred, *keywords]
            values = [f"a{at}" for at in range(len(names))]
            chosen = "".join(f"{values[names.index(name)]}, " for name in self.keys if name in names)
            dtypes = "".join(f"getattr({value}, 'dtype', None), " for value in values)
            body = [f"return ({chosen}) + spelled[({dtypes})]"]
            return define(self.base_fn.__name__, values, body, {"spelled": _dtype_names})

        return Memo(generate)

    @shown_plainly
    def _tune(self, key: Hashable, args: Sequence[object], kwargs: dict[str, Any]) -> Config:
        with _tuning, deferring_to(None):
            device = _device_of(_arrays_in(args, kwargs))
            untimed_for = None if device or self._do_bench else targets.target_for(None)
            # Another thread may have been first. A choice that was not timed holds only where it was made.
            if key in self.cache and self._untimed.get(key, untimed_for) == untimed_for:
                return self.cache[key]
            start = time.perf_counter()
            self.nargs = self._named(args)
            try:
                best = self._choose(key, device, args, kwargs, can_time=not untimed_for)
            finally:
                self.bench_time = time.perf_counter() - start
                self.nargs = None
            if knobs.autotuning.print:
                print(f"Autotuned {self.base_fn.__name__} for {key} in {self.bench_time:.2f} s: {best}")
            self._untimed.pop(key, None)
            if untimed_for:
                self._untimed[key] = untimed_for
            self.cache[key] = best
            return best

    def _choose(
        self, key: Hashable, device: Device | None, args: Sequence[object], kwargs: dict[str, Any], can_time: bool
    ) -> Config:
        tuned_names = {name for config in self.configs for name in config.kwargs}
        if clash := tuned_names & {*kwargs, *self.nargs}:
            raise ArgumentError(f"Conflicting meta-parameters: `autotune` sets {', '.join(sorted(clash))}")
        configs = self.prune_configs(kwargs)
        self.configs_timings: Timings = {}
        if len(configs) <= 1:  # as if there had been only one
            return configs[0]
        if knobs.autotuning.check_configs and _runs_on_cpu(device, args, kwargs):
            self._compare(configs, args, kwargs)
        if can_time:
            self.configs_timings = self._timings(key, device, configs, args, kwargs)
        best = _fastest(self.configs_timings) or self._first_that_fits(configs, args, kwargs)
        self.pre_hook({**self.nargs, **kwargs, **best.all_kwargs()}, reset_only=True)
        return best

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Config]:
        configs = list(self.configs)
        if self.early_config_prune:
            configs = list(self.early_config_prune(self.configs, self.nargs, **kwargs))
            if not configs:
                raise AutotunerError(
                    "No valid autotuner configs after pruning. `early_config_prune` should return at least one config."
                )
        if model := self.perf_model:
            count = self.configs_top_k
            if isinstance(count, float) and count <= 1:
                count = max(int(len(self.configs) * count), 1)
            if not isinstance(count, int):
                raise ArgumentError(f"`top_k` is a count, or a fraction up to 1.0, not {count!r}")
            if len(configs) > count:
                configs = sorted(configs, key=lambda c: model(**self.nargs, **kwargs, **c.all_kwargs()))[:count]
        return configs

    def _compile(self, config: Config, args: Sequence[object], kwargs: dict[str, Any]) -> None:
        settings = {**kwargs, **config.all_kwargs(), "warmup": True}
        if config.pre_hook:  # which may set a descriptor's block shape
            config.pre_hook({**self.nargs, **settings})
        with ahead_of_its_launch():
            self.fn.run(*args, **settings)

    def _first_that_fits(self, configs: list[Config], args: Sequence[object], kwargs: dict[str, Any]) -> Config:
        """Where nothing could be timed. If none fits, launching the first will say why."""
        for config in configs:
            with contextlib.suppress(*UNFIT):
                self._compile(config, args, kwargs)
                return config
        return configs[0]

    def _timings(
        self,
        key: Hashable,
        device: Device | None,
        configs: list[Config],
        args: Sequence[object],
        kwargs: dict[str, Any],
    ) -> Timings:
        entry = self._entry(key, device, configs) if self.cache_results and device else None
        if entry and (kept := store.read(entry, list[list[float]])):
            return dict(zip(configs, kept, strict=True))
        with progress(self.base_fn.__name__) as track:
            if knobs.compilation.workers > 1:
                self._compile_side_by_side(configs, args, kwargs, track)
            tracked = track(configs, len(configs), "timing")
            timings = {config: self._bench(*args, config=config, **kwargs) for config in tracked}
        if entry and _fastest(timings):
            store.write(entry, [[float(_median(timings[config]))] for config in configs])
        return timings

    def _compile_side_by_side(
        self, configs: list[Config], args: Sequence[object], kwargs: dict[str, Any], track: Callable[..., Any]
    ) -> None:
        jobs: list[Future[Any]] = []

        def order(specialization: Specialization, widths: Widths, finish: object) -> None:
            if job := specialization.order(widths):
                jobs.append(job)

        try:
            with deferring_to(order):
                for config in configs:
                    with contextlib.suppress(TreadleError):  # timing raises it again, in its turn
                        self._compile(config, args, kwargs)
            list(track(as_completed(jobs), len(jobs), "compiling"))
        finally:  # after Ctrl-C
            workers.cancel(jobs)

    def _entry(self, key: Hashable, device: Device, configs: list[Config]) -> str:
        kernel = self.fn
        while not isinstance(kernel, JITFunction):
            kernel = kernel.fn
        where = (device.name, targets.target_for(device), knobs.runtime.without, store.source_digest())
        return store.digest("autotune", RESULTS_FORMAT, kernel.cache_key, key, [*map(str, configs)], where)

    @cached_property
    def do_bench(self) -> Callable[..., Any]:
        if self._do_bench:
            return self._do_bench
        if self.use_cuda_graph:
            return partial(timing.do_bench_cudagraph, rep=self.num_reps or 20)
        # A fifth of what a benchmark takes is enough for a median, and the first step waits for all of it.
        return partial(timing.do_bench, warmup=self.num_warmups or 5, rep=self.num_reps or 20)

    def _trial(
        self, config: Config, args: Sequence[object], meta: dict[str, Any], then: Callable[[], None] = lambda: None
    ) -> Callable[[], None]:
        """One run between its hooks. `then` sees the arguments as the kernel leaves them."""
        settings = {**meta, **config.all_kwargs()}
        named = {**self.nargs, **settings}

        def call() -> None:
            if config.pre_hook:
                config.pre_hook(named)
            self.pre_hook(named)
            try:
                self.fn.run(*args, **settings)
                then()
            except BaseException as error:
                self.post_hook(named, exception=error)
                raise
            self.post_hook(named, exception=None)

        return call

    def _compare(self, configs: list[Config], args: Sequence[object], kwargs: dict[str, Any]) -> None:
        name = self.base_fn.__name__
        with Comparison() as comparison:
            for config in configs:
                try:
                    self._trial(config, args, kwargs, partial(comparison.record, config))()
                except CannotRestore as reason:
                    message = f"the configurations of {name} are not compared, because {reason}"
                    warnings.warn(message, trials.NotTuned, stacklevel=1)
                    return
                except UNFIT:
                    pass
                except TreadleError as error:
                    error.add_note(f"That was {name} with {config}")
                    raise
                comparison.restore()
        if finding := comparison.finding(name):
            finding.issue()

    def _bench(self, *args: Any, config: Config, **meta: Any) -> Any:
        call, named = self._trial(config, args, meta), {**self.nargs, **meta, **config.all_kwargs()}
        try:
            with self._trials(named) as under_way:
                return self.do_bench(timing.Prepared(under_way.restore, call), quantiles=(0.5, 0.2, 0.8))
        except CannotRestore as reason:
            trials.warn_not_tuned(self.base_fn.__name__, reason)
        except UNFIT as error:
            if knobs.autotuning.print:
                print(f"Autotuning skips {config}: {error}")
        return [math.inf] * 3

    def _trials(self, named: dict[str, Any]) -> trials.Trials:
        """A hook of the user's takes the place of ours, which see to the arguments that are named."""
        if self.user_defined_pre_hook or self.user_defined_post_hook:
            return trials.Trials(has_hooks=True)
        return trials.Trials(restoring.arrays_named(self.reset_to_zero + self.restore_value, named))

    def _prepare_arguments(self, named: dict[str, Any], reset_only: bool = False) -> None:
        for array in restoring.arrays_named(self.reset_to_zero, named):
            restoring.zero(array)
        if not reset_only:
            self.restore_copies = {
                name: [restoring.copy_of(array, name) for array in restoring.arrays_in(named.get(name))]
                for name in self.restore_value
            }

    def _restore_arguments(self, named: dict[str, Any], exception: BaseException | None) -> None:
        for copy in chain.from_iterable(self.restore_copies.values()):
            copy.restore()
        self.restore_copies = {}


def _names(given: Sequence[str] | None) -> list[str]:
    if not given:
        return []
    return [given] if isinstance(given, str) else list(given)


def _median(times: Any) -> Any:
    return times[0] if isinstance(times, Sequence) else times


def _fastest(timings: Timings) -> Config | None:
    timed = [config for config, times in timings.items() if _median(times) < math.inf]
    return min(timed, key=lambda config: _median(timings[config]), default=None)


def _arrays_in(args: Sequence[object], kwargs: dict[str, Any]) -> list[Array]:
    return [array for array in map(as_array, restoring.arrays_in((*args, *kwargs.values()))) if array]


def _device_of(arrays: Sequence[Array]) -> Device | None:
    """Where the configurations can be timed."""
    return None if placement.has_meta(arrays) else placement.device_for(arrays)


def _runs_on_cpu(device: Device | None, args: Sequence[object], kwargs: dict[str, Any]) -> bool:
    return not (device or kwargs["warmup"] or placement.has_meta(_arrays_in(args, kwargs)))


def autotune(
    configs: list[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
) -> Callable[[Any], Autotuner]:
    """Time each of `configs` whenever the arguments named in `key`, or a tensor's type, are new; keep the fastest.

    The kernel then runs many times. What it both reads and writes is put back after each run, as is what
    `restore_value` names; what `reset_to_zero` names is zeroed before each. `cache_results` keeps the timings on disk.
    """
    return lambda fn: Autotuner(
        fn,
        fn.arg_names,
        configs,
        key,
        reset_to_zero,
        restore_value,
        pre_hook,
        post_hook,
        prune_configs_by,
        warmup,
        rep,
        use_cuda_graph,
        do_bench,
        cache_results,
    )


class Heuristics(KernelInterface):
    def __init__(self, fn: Any, arg_names: Sequence[str], values: Mapping[str, Callable[..., object]]) -> None:
        self.fn, self.arg_names, self.values = fn, arg_names, values

    def run(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self.arg_names, args), **kwargs)  # noqa: B905
        for name, rule in self.values.items():
            named[name] = kwargs[name] = rule(named)
        return self.fn.run(*args, **kwargs)


def heuristics(values: Mapping[str, Callable[..., object]]) -> Callable[[Any], Heuristics]:
    """Compute some arguments, in order, each by a function of the dict of all the others."""
    return lambda fn: Heuristics(fn, fn.arg_names, values)
