"""Launches a kernel of treadle's through the installed Triton: compiled on a GPU, and interpreted on the CPU."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

import treadle.language as tl
from treadle.abi.contract import Grid
from treadle.abi.options import Options
from treadle.compat.beside import interpreting, loading, tensors
from treadle.compat.beside.twins import Twins
from treadle.errors import CompileTimeAssertionFailure, OutOfResources, PTXASError
from treadle.runtime import JITFunction
from treadle.runtime.aot import ASTSource
from treadle.runtime.drivers import Device
from treadle.runtime.launch.arguments import (
    Constant,
    Descriptor,
    Group,
    Kind,
    Leaf,
    constant_key,
    divisor_bounds,
    spelling_of,
)
from treadle.runtime.launch.arrays import Array

_ONLY_TREADLES = ("without", "schedule")

Start = Callable[[Grid, int], None]
"""Launches on a grid and a stream."""


@dataclass
class Call:
    """All that decides what a launch computes, but its grid."""

    source: JITFunction
    kinds: Sequence[Kind]
    leaves: Sequence[Leaf]
    options: Mapping[str, Any]  # as keywords of a launch
    device: Device | None
    declared: ASTSource | None = None  # if it was compiled from types, as Inductor's kernels are

    @property
    def tritons_options(self) -> dict[str, Any]:
        given = self.options.items()
        return {name: value for name, value in given if value is not None and name not in _ONLY_TREADLES}

    @property
    def leaf_names(self) -> list[str]:
        """For each leaf, the parameter that it belongs to."""
        pairs = zip(self.kinds, self.source.params, strict=True)
        return [parameter.name for kind, parameter in pairs for _ in divisor_bounds(kind, parameter)]


def compile_inductors_kernels_here() -> None:
    """Its workers would send each kernel back without the function, of which Triton's twin is made."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if config := sys.modules.get("torch._inductor.config"):
        config.compile_threads = 1  # type: ignore[attr-defined]


def keywords_of(options: Options) -> dict[str, Any]:
    """Those that would give these options to a launch."""
    usual = Options()
    names = [field.name for field in fields(Options) if getattr(options, field.name) != getattr(usual, field.name)]
    keywords = {name: getattr(options, name) for name in ("num_warps", "num_stages", "enable_fp_fusion", *names)}
    if options.extern_libs:
        keywords["extern_libs"] = {library.name: library.path for library in options.extern_libs}
    return keywords


class Variant:
    """Triton's kernel for calls that are alike."""

    def __init__(self, call: Call, twins: Twins) -> None:
        self.twins, self.triton, self.source = twins, twins.triton, call.source
        self.compiled: Any = None  # on a GPU, Triton's CompiledKernel
        self._descriptor = import_module("triton.tools.tensor_descriptor").TensorDescriptor
        if call.device is None:
            interpreting.mend()
        annotations, settings = declarations(call)
        self._twin = twins.kernel(call.source, annotations, **settings)
        self._options = call.tritons_options
        self._constants: dict[Constant, Any] = {}
        values = self._values(call)
        if call.device:
            self.compiled = self._run(values, grid=(1,), warmup=True)
            self.compiled._init_handles()

    def starter(self, call: Call) -> Start:
        values = self._values(call)

        def interpret(grid: Grid, stream: int) -> None:
            with loading.inside():
                self._run(values, grid=grid, warmup=False)

        def launch(grid: Grid, stream: int) -> None:
            self.triton.set_allocator(_scratch)  # which holds only for this thread
            self.compiled[grid](*values, stream=stream)

        return launch if call.device else interpret

    def _run(self, values: Sequence[object], **how: Any) -> Any:
        """By keyword where that can be: only then is a parameter named `num_warps` the option too."""
        named = dict(zip(self.source.arg_names, values, strict=True))
        signature = self.source.signature
        if all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in signature.parameters.values()):
            return self._twin.run(**how, **self._options | named)
        bound = inspect.BoundArguments(signature, named)
        return self._twin.run(*bound.args, **how, **self._options | bound.kwargs)

    def _values(self, call: Call) -> list[Any]:
        leaves = iter(call.leaves)
        return [self._value(kind, leaves, call.device is not None) for kind in call.kinds]

    def _value(self, kind: Kind, leaves: Iterator[Leaf], on_gpu: bool) -> Any:
        """Triton's argument of this kind, made of the next leaves."""
        if isinstance(kind, Constant):
            return self._constant(kind)
        if isinstance(kind, Group):
            items = [self._value(item, leaves, on_gpu) for item in kind.items]
            return kind.named(*items) if hasattr(kind.named, "_fields") else tuple(items)
        if isinstance(kind, Descriptor):
            base = self._value(tl.pointer_type(kind.dtype), leaves, on_gpu)
            shape = [next(leaves) for _ in kind.block_shape]
            strides = [next(leaves) for _ in kind.block_shape[:-1]]
            return self._descriptor(base, shape, [*strides, 1], list(kind.block_shape), kind.padding)
        leaf = next(leaves)
        if isinstance(leaf, float) and not on_gpu:
            return interpreting.float_argument(self.triton, leaf, is_double=kind == tl.float64)
        if not isinstance(leaf, Array):
            return bool(leaf) if kind == tl.int1 else leaf
        tensor = tensors.tensor_at(leaf, on_gpu)
        if tensors.torch_type(leaf.dtype) is None:
            return self.triton.TensorWrapper(tensor, self._constant(Constant(leaf.dtype)))
        return tensor

    def _constant(self, constant: Constant) -> Any:
        """The first call comes `inside` Triton, and brings all the constants that later ones have."""
        if constant not in self._constants:
            self._constants[constant] = self.twins.of(constant.value)
        return self._constants[constant]


def declarations(call: Call) -> tuple[dict[str, str], dict[str, Any]]:
    """The annotations and the settings of `jit` under which Triton specialises as `compile` was told to."""
    if call.declared is None:
        return {}, {}
    annotations, unaligned = {}, []
    for parameter, kind in zip(call.source.params, call.kinds, strict=True):
        if isinstance(kind, tl.dtype):
            if not kind.is_ptr():
                annotations[parameter.name] = "u1" if kind == tl.int1 else spelling_of(kind)
            if not call.declared.attrs.get((parameter.num,)):
                unaligned.append(parameter.name)
        elif isinstance(kind, Constant):
            annotations[parameter.name] = "constexpr"
    return annotations, {"do_not_specialize": [], "do_not_specialize_on_alignment": unaligned}


def _scratch(size: int, alignment: int, stream: int | None) -> Any:
    """For the descriptors that a kernel makes. torch aligns its memory to 512 bytes."""
    torch = tensors.torch()
    return torch.empty(size, dtype=torch.uint8, device="cuda")


# No variant is ever dropped: Triton would unload it, and a captured graph may still launch it.
_known: dict[JITFunction, tuple[Twins, dict[Hashable, Variant]]] = {}
_outdated: list[Variant] = []


def variant_for(call: Call, announce: Callable[[Any], None] = lambda triton: None) -> Variant:
    """`announce` is called before a new one is made. Errors that a tuner skips are raised as treadle's own."""
    twins, variants = _known.get(call.source, (None, {}))
    key = _key(call)
    if twins and not twins.is_current():
        _outdated.extend(variants.values())
        twins, variants = None, {}
    if key in variants:
        return variants[key]
    tensors.torch()  # Triton asks it for the device and the stream only if it is imported first
    triton = loading.load(interpreted=call.device is None)
    announce(triton)
    twins = twins or Twins(triton)
    with loading.inside():
        try:
            variants[key] = Variant(call, twins)
        except triton.OutOfResources as error:
            raise OutOfResources(error.required, error.limit, error.name) from error
        except triton.compiler.errors.CompileTimeAssertionFailure as error:
            raise CompileTimeAssertionFailure(str(error)) from error
        except triton.runtime.errors.PTXASError as error:
            raise PTXASError(str(error)) from error
    _known[call.source] = twins, variants
    return variants[key]


def _key(call: Call) -> Hashable:
    """Tells apart all calls that Triton would."""
    is_amd = call.device is not None and call.device.target.startswith("gfx")
    facts = tuple(_specialised_on(leaf, is_amd) for leaf in call.leaves)
    return call.source.src, *call.kinds, facts, constant_key(call.tritons_options), call.device, call.declared


def _specialised_on(leaf: Leaf, is_amd: bool) -> Hashable:
    if isinstance(leaf, Array):
        return leaf.address % 16 == 0, leaf.dtype, is_amd and leaf.end - leaf.start < 2**31  # the reach of a buffer
    if isinstance(leaf, float):
        return None
    return leaf % 16 == 0, leaf == 1, -(2**31) <= leaf < 2**31
