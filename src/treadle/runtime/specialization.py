"""A kernel for one signature, one set of constexprs and options, and one target; and the binaries built from it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

from treadle.binary import Binary
from treadle.compiler import Program
from treadle.frontend import Backend, KernelSource, build_function
from treadle.ir import Function, format_function, serialize
from treadle.options import Options
from treadle.runtime import knobs, store
from treadle.runtime.arguments import Kind, Parameter, divisor_bounds, for_frontend
from treadle.runtime.facts import facts_of
from treadle.runtime.launcher import Memo
from treadle.runtime.targets import GPUTarget
from treadle.targets.nvidia import assembler

Widths = tuple[int, ...]

ordered: ContextVar[list[Future[Binary | None]] | None] = ContextVar("ordered", default=None)


@contextlib.contextmanager
def ordering() -> Iterator[list[Future[Binary | None]]]:
    """Inside, `warmup` hands its variant to a worker, and returns None. Gives the list of those jobs."""
    jobs: list[Future[Binary | None]] = []
    token = ordered.set(jobs)
    try:
        yield jobs
    finally:
        ordered.reset(token)


class Specialization:
    """It takes no lock: two threads that want one variant at once both build it, and get equal binaries."""

    def __init__(
        self,
        source: KernelSource,
        parameters: Sequence[Parameter],
        kinds: Sequence[Kind],
        options: Options,
        target: str,
    ) -> None:
        self.names, self.kinds = [parameter.name for parameter in parameters], tuple(kinds)
        self.options, self.target = options, target
        self.bounds = [pair for kind, p in zip(kinds, parameters, strict=True) for pair in divisor_bounds(kind, p)]
        typed = {name: for_frontend(kind) for name, kind in zip(self.names, kinds, strict=True)}
        self.function: Function = build_function(source, typed, options, _backend(target))
        self.facts = facts_of(parameters, kinds, options)
        if options.schedule:
            from treadle.schedule_file import chosen_for

            self.options = replace(options, schedule=chosen_for(self.function, target, self.facts, options.schedule))

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("names", "kinds", "options", "target", "bounds", "facts")}
        return {**kept, "function": serialize.flatten(self.function)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, function=serialize.rebuild(state["function"]))

    @cached_property
    def program(self) -> Program:
        return Program(self.function, self.options)

    @cached_property
    def digest(self) -> str:
        """The front end's output holds all that was read from called functions, globals and settings."""
        text = format_function(self.function, spans=True)
        return store.digest(text, self.options, self.target, store.source_digest(), assembler_version(self.target))

    @cached_property
    def _widths(self) -> Memo:
        return Memo(self.program.access_widths)

    @cached_property
    def _jobs(self) -> dict[Widths, Future[Binary | None]]:
        return {}

    @cached_property
    def variants(self) -> dict[tuple[Widths, bool], Any]:
        """The compiled kernels, by widths and by whether they are cautious."""
        return {}

    def widths(self, divisors: Sequence[int], values: Sequence[Any] | None = None) -> Widths:
        """`values` are those of the parameters, where they are known. Only the program's `measured` are read."""
        if self.target == "cpu":
            return ()
        pairs = zip(divisors, self.bounds, strict=True)
        facts = [d if d < 0 else max(least, min(d, most)) for d, (least, most) in pairs]
        if values is not None:
            for at, step in self.program.measured:
                facts.append(min(max(-(-values[at] // step), 4), 9) if self.bounds[at][1] > 0 else 0)
        widths: Widths = self._widths[tuple(facts)]
        return widths

    def key(self, widths: Widths, cautious: bool) -> str:
        return store.digest(self.digest, widths, cautious)

    def order(self, widths: Widths, jobs: list[Future[Binary | None]]) -> None:
        from treadle.runtime import workers

        known = self.target == "cpu" or (widths, False) in self.variants or widths in self._jobs
        if not known and self._stored(widths, False) is None:
            jobs.append(self._jobs.setdefault(widths, workers.submit(self.function, self.options, self.target, widths)))

    def binary(self, widths: Widths, cautious: bool) -> Binary:
        if binary := self._stored(widths, cautious):
            return binary
        job = None if cautious else self._jobs.pop(widths, None)
        binary = (job and job.result()) or self.program.compile(self.target, widths, cautious)
        store.write(self.key(widths, cautious), binary)
        return binary

    def _stored(self, widths: Widths, cautious: bool) -> Binary | None:
        return None if knobs.compilation.always_compile else store.read(self.key(widths, cautious))


def _backend(target: str) -> Backend:
    described = GPUTarget.named(target)
    return Backend(*described, knobs.language.fp32_default or ("tf32" if described.backend == "cuda" else "ieee"))


def assembler_version(target: str) -> str:
    if target.startswith("gfx"):
        import importlib.metadata

        return next((found.version for found in importlib.metadata.distributions(name="llvmlite")), "")
    return assembler.version() if target.startswith("sm") and assembler.available() else ""
