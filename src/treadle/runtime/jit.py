"""`jit`, and the general path of a launch: from arguments to a specialisation, to a variant, to a device."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from types import GenericAlias, MethodType, SimpleNamespace
from typing import Any, overload

from treadle.abi.contract import Grid
from treadle.abi.options import Options
from treadle.errors import CompilationError, TreadleError, render
from treadle.frontend import ConstexprFunction, KernelSource, constexpr_function
from treadle.ir import Span
from treadle.runtime import drivers, interception, targets
from treadle.runtime.aot import ASTSource
from treadle.runtime.compiled import CompiledKernel, at_every_scale, covering_variants, variant
from treadle.runtime.errors import ArgumentError, Declined, shown_plainly
from treadle.runtime.hooks import deferral, preloading
from treadle.runtime.hooks.compiling import announced
from treadle.runtime.hooks.device_caches import CompiledKernels, DeviceCaches
from treadle.runtime.launch import arguments, binding, grids, placement
from treadle.runtime.launch.arguments import Constant, Kind, Leaf, Parameter
from treadle.runtime.launch.arrays import MockTensor, TensorWrapper, reinterpret
from treadle.runtime.launch.dependencies import Dependencies
from treadle.runtime.launch.dispatch import Dispatcher, Outcome
from treadle.runtime.launch.options import ALSO_AS_CONSTEXPR, parse_options
from treadle.runtime.launch.sizes import sizes_of
from treadle.runtime.specialization import Specialization, backend_for

__all__ = [
    "ConstexprFunction",
    "JITFunction",
    "KernelInterface",
    "MockTensor",
    "TensorWrapper",
    "constexpr_function",
    "jit",
    "reinterpret",
]


class ChangedGlobal(TreadleError, RuntimeError):
    """A kernel was compiled with another value of a global than it now has."""


class KernelInterface:
    """What can be launched: `kernel[grid](...)` is `kernel.run(..., grid=grid, warmup=False)`."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        raise NotImplementedError

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> Any:
        """Compile and do not launch. A torch dtype may stand for a tensor."""
        return self.run(*map(MockTensor.wrap_dtype, args), grid=grid, warmup=True, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self.run, grid=grid, warmup=False)


class JITFunction(KernelSource, KernelInterface):
    def __init__(
        self,
        fn: Callable[..., Any],
        version: object = None,
        do_not_specialize: Iterable[int | str] | None = None,
        do_not_specialize_on_alignment: Iterable[int | str] | None = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: Callable[[Any], str] | None = None,
        launch_metadata: Callable[..., dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(fn)
        self.do_not_specialize = list(do_not_specialize or ())
        self.do_not_specialize_on_alignment = list(do_not_specialize_on_alignment or ())
        self.version, self.debug, self.noinline = version, debug, noinline
        self.module = fn.__module__
        self._repr, self.launch_metadata = repr, launch_metadata
        self.pre_run_hooks: list[Callable[..., object]] = []
        self._dependencies: Dependencies | None = None
        self._specializations: dict[Hashable, tuple[Specialization, ASTSource]] = {}

    @cached_property
    def params(self) -> list[Parameter]:
        parameters = []
        for at, declared in enumerate(self.signature.parameters.values()):
            names = at, declared.name  # the lists may have either
            unspecialised = any(name in self.do_not_specialize for name in names)
            unaligned = any(name in self.do_not_specialize_on_alignment for name in names)
            parameters.append(Parameter(at, declared, unspecialised, unaligned))
        return parameters

    @property
    def constexprs(self) -> list[int]:
        return [parameter.num for parameter in self.params if parameter.is_constexpr]

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if getattr(self.run, "__func__", None) is _RUN and grid is not None and not self.pre_run_hooks:
            return MethodType(self._launch, grid)
        return super().__getitem__(grid)

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        if not warmup:
            return self._launch(grid, *args, **kwargs)
        options, values = self._bind(*args, **kwargs)
        with suppress(Declined):
            return self.launch(grid, None, options, values, warmup=True).kernel

    @shown_plainly
    def preload(self, specialization_data: str) -> CompiledKernel | None:
        """Compile the variant that a compile hook was told of, for this process's target."""
        kinds, options, example, failed = preloading.read(self, specialization_data)
        specialization, src = self._specialized(kinds, options, targets.target_for(targets.default_device()))
        with suppress(Declined):
            return variant(specialization, src, specialization.widths(*example), failed, warmup=True)
        return None

    def variants(self) -> dict[str, CompiledKernel]:
        """Those that launches have needed, by their hashes."""
        kernels = [kernel for known in self._known() for kernel in list(known.variants.values())]
        return {kernel.hash: kernel for kernel in kernels}

    def _known(self) -> list[Specialization]:
        """From a copy, since other threads may be adding to them."""
        return [specialization for specialization, _ in list(self._specializations.values())]

    def forget(self) -> None:
        """Trace and compile anew at the next launch."""
        self._specializations.clear()
        self._dependencies = None
        self.used_global_vals.clear()
        self.inlined.clear()
        self.hash = None
        self._dispatcher.clear()

    @property
    def device_caches(self) -> Any:
        if "device_caches" not in vars(self):
            vars(self)["device_caches"] = DeviceCaches(self.create_binder, drivers.current_device())
        return vars(self)["device_caches"]

    @device_caches.setter
    def device_caches(self, caches: Any) -> None:
        """A tool that puts in caches of its own expects them to start empty."""
        self.forget()
        vars(self)["device_caches"] = caches

    def create_binder(self) -> tuple[Any, ...]:
        """An entry of `device_caches`. Under Triton's name, `compat` adds the rest of what Triton has there."""
        return (CompiledKernels(self.variants, self.forget),)

    def add_pre_run_hook(self, hook: Callable[..., object]) -> None:
        self.pre_run_hooks.append(hook)

    @cached_property
    def _bind(self) -> Callable[..., Any]:
        return binding.make_binder(self)

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self, self.__name__, self.constexprs)

    @cached_property
    def _launch(self) -> Callable[..., Any]:
        return binding.make_entry(self, self._dispatcher)

    def kind_at(self, position: int, value: object) -> Kind:
        try:
            return arguments.kind_of(value, self.params[position])
        except ArgumentError as error:
            message = f"the argument `{self.arg_names[position]}` of {self.__name__}: {error}"
            raise type(error)(render(message, self._declaration(self.arg_names[position]))) from None

    def kinds_of(self, values: Sequence[object]) -> list[Kind]:
        return [self.kind_at(at, value) for at, value in enumerate(values)]

    def _declaration(self, name: str) -> Span:
        nodes = ast.walk(self.definition.args)
        return self.span(next(node for node in nodes if isinstance(node, ast.arg) and node.arg == name))

    def specialize(self, kinds: Sequence[Kind], options: Options, target: str) -> Specialization:
        """Trace the kernel."""
        for parameter in self.params:
            if parameter.is_constexpr and parameter.do_not_specialize:
                message = f"{parameter.name} marked as constexpr and listed in do_not_specialize: it cannot be both"
                raise CompilationError(message, self._declaration(parameter.name))
        specialization = Specialization(self, self.params, kinds, options, target)
        if self._repr:
            src = ASTSource.of(self, kinds)
            constants = {self.arg_names[at]: value for (at,), value in src.constants.items()}
            specialization.function.name = self._repr(SimpleNamespace(signature=src.signature, constants=constants))
        return specialization

    @shown_plainly
    @interception.jit_launch
    def launch(
        self, grid: Any, stream: int | None, options: dict[str, Any], values: Sequence[object], warmup: bool = False
    ) -> Outcome:
        kinds = self.kinds_of(values)
        leaves = arguments.all_leaves(values, kinds)
        device = placement.device_for(arguments.arrays_of(leaves))
        specialization, src = self._specialized(kinds, options, targets.target_for(device))
        if warmup:
            is_exact = deferral.is_for_one_launch.get() or placement.has_meta(arguments.arrays_of(leaves))
            if callable(grid) and is_exact:
                grid = grid(dict(zip(self.arg_names, values, strict=True)))
            kernel = _warm_up(specialization, src, leaves, _plain(grid), is_exact)
            if isinstance(kernel, CompiledKernel):
                kernel.sizes = sizes_of(_plain(grid), leaves)
            return Outcome(kernel)
        grid = grids.grid_of(grid)
        divisors, numbers = arguments.divisors_of(leaves), arguments.values_of(leaves)
        kernel = variant(specialization, src, specialization.widths(divisors, numbers, grid))
        return kernel.start(grid, stream, values, leaves, device)

    def _specialized(
        self, kinds: list[Kind], keywords: dict[str, Any], target: str
    ) -> tuple[Specialization, ASTSource]:
        if (dependencies := self._dependencies) and not dependencies.is_unchanged():
            self._catch_up(dependencies)
        also_options = {
            name: kind.value
            for name, parameter, kind in zip(self.arg_names, self.params, kinds, strict=True)
            if name in ALSO_AS_CONSTEXPR and parameter.is_constexpr and isinstance(kind, Constant)
        }
        options = parse_options({"debug": self.debug, **keywords, **also_options}, tuple(self.arg_names))
        key = (*kinds, options, target, backend_for(target, options))
        if known := self._specializations.get(key):
            return known
        specialization = self.specialize(kinds, options, target)
        specialization.observer = partial(announced, self)
        known = self._specializations.setdefault(key, (specialization, ASTSource.of(self, kinds)))
        self._watch()
        return known

    def _watch(self) -> None:
        """Take what the kernel depends on to be what it has been traced with."""
        constants = {id(value): value for known in self._known() for value in arguments.constants_of(known.kinds)}
        self._dependencies = Dependencies([self, *self.inlined.copy()], constants.values())
        self._dispatcher.hold_while(self._dependencies.is_unchanged)

    def _catch_up(self, changed: Dependencies) -> None:
        """A changed constant among the globals is an error, as in Triton. After any other change, trace anew."""
        for (name, _), (value, scope) in self.used_global_vals.copy().items():
            if (now := scope.get(name)) is not value and Constant(now) != Constant(value):
                raise ChangedGlobal(
                    f"Global variable {name} has changed since we compiled this kernel: {value} is now {now}"
                )
        if changed.is_equivalent():
            self._watch()
        else:
            self.forget()

    def _unsafe_update_src(self, new_src: str) -> None:
        super()._unsafe_update_src(new_src)
        self.forget()

    def repr(self, specialization: object) -> str:
        return self._repr(specialization) if self._repr else self.__name__

    def is_gluon(self) -> bool:
        return False

    def __call__(self, *args: object, **kwargs: object) -> Any:
        raise RuntimeError(
            f"Cannot call @triton.jit'd outside of the scope of a kernel: launch it as {self.__name__}[grid](...)"
        )

    def __repr__(self) -> str:
        return f"JITFunction({self.module}:{self.__qualname__})"

    def __getstate__(self) -> dict[str, Any]:
        """Inductor's workers send a kernel back without its function, to stand beside its compiled variants."""
        dropped = {"_launch", "_dispatcher", "_bind", "_file_lines", "definition", "device_caches"}
        if self.fn is None:
            dropped.add("signature")
        kept = {name: value for name, value in vars(self).items() if name not in dropped}
        kept.update(inlined=set(), _dependencies=None, _specializations={})
        return {**kept, "src": self.src, "params": self.params}

    def __deepcopy__(self, memo: object) -> JITFunction:
        return self  # like a function


def _plain(grid: Any) -> Grid | None:
    is_plain = type(grid) in (tuple, list) and 0 < len(grid) < 4 and all(type(n) is int and 0 < n < 2**31 for n in grid)
    return grids.grid_of(grid) if is_plain else None


def _warm_up(
    specialization: Specialization, src: ASTSource, leaves: Sequence[Leaf], grid: Grid | None, is_exact: bool
) -> Any:
    """Placeholders for the tensors stand for every launch that is alike to Triton.

    Unless the grid `is_exact`, it may be a dummy, which Triton never calls. So it stands for one of any size.
    """
    divisors, arrays = arguments.divisors_of(leaves), arguments.arrays_of(leaves)
    if arrays and all(array.is_placeholder for array in arrays):
        specialization.cover(divisors)
        widths = specialization.widths(divisors)
        finish = partial(covering_variants, specialization, src, divisors)
    elif is_exact:
        widths = specialization.widths(divisors, arguments.values_of(leaves), grid)
        finish = partial(variant, specialization, src, widths, warmup=True)
    else:
        widths = specialization.widths(divisors, arguments.values_of(leaves), grid)
        finish = partial(at_every_scale, specialization, src, widths)
    take = deferral.taker.get()
    return take(specialization, widths, finish) if take else finish()


_RUN = JITFunction.run  # tools replace `run` to watch launches; until one does, `kernel[grid]` goes round it


@overload
def jit(fn: Callable[..., Any], **settings: Any) -> JITFunction: ...
@overload
def jit(fn: None = None, **settings: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Make a kernel of a function in the tile language. The settings are those of `JITFunction`."""
    return JITFunction(fn, **settings) if fn else partial(JITFunction, **settings)
