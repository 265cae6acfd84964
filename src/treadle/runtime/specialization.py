"""A kernel for one signature, one set of constexprs and options, and one target; and the binaries built from it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from treadle.abi.binary import Binary
from treadle.abi.contract import Guards, guards_on
from treadle.abi.options import Options
from treadle.abi.scale import Scale
from treadle.compiler import PreparedKernel, Variants, Widths
from treadle.frontend import Backend, KernelSource, build_function
from treadle.hardware.amd import SCALED_MFMAS
from treadle.ir import Function, format_function
from treadle.ir.matrix import ScaledDots
from treadle.ir.parser import parse_function
from treadle.runtime import knobs
from treadle.runtime.cache import store, workers
from treadle.runtime.facts import facts_of
from treadle.runtime.generated import Memo
from treadle.runtime.launch.arguments import Kind, Parameter, divisor_bounds, for_frontend
from treadle.runtime.targets import GPUTarget, family_of
from treadle.targets import target_named

NO_WIDTHS = Widths((), ())  # the interpreter has one variant


class Example(NamedTuple):
    """What a launch knew of its arguments when it chose a variant."""

    divisors: Sequence[int]
    values: Mapping[int, int] | None = None  # of the parameters that had a say, by position
    grid: Sequence[int] | None = None


class Specialization:
    """It takes no lock: two threads that want one variant at once both build it, and get equal binaries."""

    observer: Callable[..., AbstractContextManager[None]] | None = None  # surrounds the making of each variant

    def __init__(
        self,
        source: KernelSource,
        parameters: Sequence[Parameter],
        kinds: Sequence[Kind],
        options: Options,
        target: str,
    ) -> None:
        self.names = [parameter.name for parameter in parameters]
        self.kinds = tuple(kinds)
        self.options, self.target = options, target
        self.bounds = [pair for kind, p in zip(kinds, parameters, strict=True) for pair in divisor_bounds(kind, p)]
        typed = {name: for_frontend(kind) for name, kind in zip(self.names, kinds, strict=True)}
        self.function: Function = build_function(source, typed, options, backend_for(target, options))
        self.facts = facts_of(parameters, kinds, options)
        if options.schedule:
            from treadle.schedule_file import chosen_for

            self.options = replace(options, schedule=chosen_for(self.function, target, self.facts, options.schedule))

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("names", "kinds", "options", "target", "bounds", "facts")}
        return {**kept, "function": format_function(self.function, spans=True)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, function=parse_function(state["function"]))

    @cached_property
    def prepared(self) -> PreparedKernel:
        return PreparedKernel(self.function, self.options)

    @cached_property
    def digest(self) -> str:
        """The front end's output holds all that was read from called functions, globals and settings."""
        text = format_function(self.function, spans=True)
        return store.digest(text, self.options, self.target, store.source_digest(), family_of(self.target).tools())

    @cached_property
    def _variants_by_divisors(self) -> Memo:
        unspecialised = {at for at, (_, max_divisor) in enumerate(self.bounds) if not max_divisor}
        return Memo(partial(self.prepared.variants, self.target, unspecialised=unspecialised))

    @cached_property
    def _jobs(self) -> dict[tuple[int, Widths], workers.Job]:
        """By process too: after a fork, nobody is left to finish the parent's."""
        return {}

    @cached_property
    def examples(self) -> dict[Widths, Example]:
        """By widths, the first launch that gave them."""
        return {}

    @cached_property
    def variants(self) -> dict[tuple[Widths, Guards], Any]:
        """The compiled kernels, by widths and by the guards that they do without."""
        return {}

    @cached_property
    def _covered(self) -> set[tuple[int, ...]]:
        return set()

    @cached_property
    def all_guards(self) -> Guards:
        return guards_on([at for at, parameter in enumerate(self.function.params) if parameter.dtype.pointee])

    def cover(self, divisors: Sequence[int]) -> None:
        """From here on, the launches that Triton would not tell from this one choose among a few variants."""
        self._covered.add(self._as_in_triton(divisors))

    def _usable(self, divisors: Iterable[int]) -> tuple[int, ...]:
        pairs = zip(divisors, self.bounds, strict=True)
        return tuple(max(low, min(divisor, high)) for divisor, (low, high) in pairs)

    def _as_in_triton(self, divisors: Sequence[int]) -> tuple[int, ...]:
        return self._usable(16 if divisor == 16 else 1 for divisor in divisors)

    def _is_covered(self, divisors: Sequence[int]) -> bool:
        return bool(self._covered) and self._as_in_triton(divisors) in self._covered

    def variants_for(self, divisors: Sequence[int]) -> Variants:
        usable = self._as_in_triton(divisors) if self._is_covered(divisors) else self._usable(divisors)
        variants: Variants = self._variants_by_divisors[usable]
        return variants

    def widths(
        self, divisors: Sequence[int], values: Any = None, grid: Sequence[int] | None = None, scale: Scale | None = None
    ) -> Widths:
        """`values` has the parameters' values by position. It and the grid are None where they are not known.

        A `scale` stands in place of the launch's own.
        """
        widths = NO_WIDTHS
        positions: Sequence[int] = ()
        if self.target != "cpu":
            variants = self.variants_for(divisors)
            choose = variants.choose_of_two if self._is_covered(divisors) else variants.choose
            widths, positions = choose(values, grid), variants.positions
            widths = widths._replace(scale=scale) if scale else widths
        if widths not in self.examples:
            read = None if values is None else {at: values[at] for at in positions}
            self.examples[widths] = Example(divisors, read, grid)
        return widths

    def key(self, widths: Widths, failed: Guards) -> str:
        return store.digest(self.digest, widths, sorted(failed))

    def order(self, widths: Widths) -> workers.Job | None:
        """Have a worker start on a variant, unless it is known. `binary` takes the result."""
        key = (os.getpid(), widths)
        known = self.target == "cpu" or (widths, frozenset()) in self.variants or key in self._jobs
        if known or knobs.compilation.workers <= 1 or self.stored(widths, frozenset()):
            return None
        return self._jobs.setdefault(key, workers.submit(self.function, self.options, self.target, widths))

    def binary(self, widths: Widths, failed: Guards) -> Binary:
        job = None if failed else self._jobs.pop((os.getpid(), widths), None)
        if binary := self.stored(widths, failed):
            return binary
        binary = workers.binary_from(job) if job else None
        binary = binary or self._compiled(widths, failed)
        store.write(self.key(widths, failed), binary)
        return binary

    def _compiled(self, widths: Widths, failed: Guards) -> Binary:
        """Programs compile in threads, since Triton's compiler lets those run side by side. Here workers do."""
        with workers.turn() as is_alone:
            binary = None
            if not is_alone and knobs.compilation.workers > 1:
                binary = workers.binary_from(workers.submit(self.function, self.options, self.target, widths, failed))
            return binary or self.prepared.compile(self.target, widths, failed)

    def stored(self, widths: Widths, failed: Guards) -> Binary | None:
        if knobs.compilation.always_compile:
            return None
        return store.read(self.key(widths, failed), Binary)


def backend_for(target: str, options: Options) -> Backend:
    """With all the settings that the front end's output depends on."""
    is_cpu = target == "cpu"
    family = family_of((is_cpu and knobs.runtime.dots_as) or target)
    precision = options.default_dot_input_precision or knobs.language.fp32_default or family.fp32_default
    as_python = is_cpu and knobs.runtime.as_python
    return Backend(*GPUTarget.named(target), precision, _scaled_dots(target, options), as_python)


def _scaled_dots(target: str, options: Options) -> ScaledDots | None:
    if options.unverified and target.startswith("sm"):
        return target_named(target).configured(options).machine.scaled_dots(options.num_warps)
    return ScaledDots(mixes_widths=True) if target in SCALED_MFMAS else None
