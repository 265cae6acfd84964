"""The kernels that the user names in TREADLE_LEAVE_TO_TRITON are compiled and launched by the installed Triton."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from types import SimpleNamespace
from typing import Any

from treadle.abi.contract import Grid
from treadle.compat.beside import launching
from treadle.compat.beside.launching import Call
from treadle.errors import TreadleError
from treadle.runtime import JITFunction, interception, targets
from treadle.runtime.aot import ASTSource
from treadle.runtime.compiled import with_constexprs
from treadle.runtime.launch import arguments, grids, placement
from treadle.runtime.launch.arrays import Array
from treadle.runtime.launch.dispatch import Outcome
from treadle.runtime.launch.options import KNOWN, parse_options
from treadle.runtime.tuning import trials

log = logging.getLogger("treadle")


def open_for(names: str) -> None:
    """`names` has commas between them. Each is a kernel's name, with or without its module's, and may have `*`."""
    patterns = [name.strip() for name in names.split(",")]

    def is_named(source: JITFunction) -> bool:
        spellings = source.__name__, f"{source.__module__}.{source.__name__}"
        return any(fnmatchcase(spelling, pattern) for spelling in spellings for pattern in patterns)

    def launch(proceed: Callable[..., Outcome], source: JITFunction, *args: Any, **kwargs: Any) -> Outcome:
        return (_launch if is_named(source) else proceed)(source, *args, **kwargs)

    def compile_(proceed: Callable[..., Any], src: Any, *args: Any, **kwargs: Any) -> Any:
        is_left = isinstance(src, ASTSource) and is_named(src.fn)
        return (_compile if is_left else proceed)(src, *args, **kwargs)

    launching.compile_inductors_kernels_here()
    interception.jit_launch.tools.append(launch)
    interception.compilation.tools.append(compile_)


def _launch(
    source: JITFunction,
    grid: Any,
    stream: int | None,
    options: dict[str, Any],
    values: Sequence[object],
    warmup: bool = False,
) -> Outcome:
    kinds = source.kinds_of(values)
    kernel = TritonsKernel(Call(source, kinds, (), options, None))
    kernel.start(None if warmup else grids.grid_of(grid), stream, values)
    return Outcome(kernel)


def _compile(src: ASTSource, target: object = None, options: Mapping[str, Any] | None = None) -> TritonsKernel:
    known = parse_options({name: value for name, value in (options or {}).items() if name in KNOWN})
    kinds = [src.kind(parameter) for parameter in src.fn.params]
    return TritonsKernel(Call(src.fn, kinds, (), launching.keywords_of(known), None, declared=src))


class TritonsKernel:
    """Stands where a compiled kernel would. One that was made from types is compiled at its first launch."""

    binary = function = module = packed_metadata = n_regs = n_spills = None

    def __init__(self, call: Call) -> None:
        self._call = call
        self.name = call.source.__name__
        self.src = call.declared or ASTSource.of(call.source, call.kinds)
        self.hash = hashlib.sha256(f"{call.source.src} {self.src.signature} {call.options}".encode()).hexdigest()
        warps = call.options.get("num_warps") or 4
        self.metadata: Any = SimpleNamespace(name=self.name, num_warps=warps, shared=0)
        self._compiled: Any = None

    @property
    def asm(self) -> Any:
        if self._compiled is None:
            raise TreadleError(f"{self.name} is left to Triton, which has not compiled it for a GPU")
        return self._compiled.asm

    @property
    def is_pinned(self) -> bool:
        """Inductor asks before it saves a kernel for its C++, which passes arguments as treadle's kernels take them."""
        raise TreadleError(f"{self.name} is left to Triton, so it cannot be exported, or launched by `cpp_wrapper`")

    def start(self, grid: Grid | None, stream: int | None, values: Sequence[object]) -> None:
        """With no grid, only compile."""
        leaves = arguments.all_leaves(values, self._call.kinds)
        arrays = arguments.arrays_of(leaves)
        device = placement.device_for(arrays)
        call = replace(self._call, leaves=leaves, device=device)
        try:
            variant = launching.variant_for(call, partial(_announce, call))
        except TreadleError as error:
            error.add_note(f"{self.name} is left to Triton, by TREADLE_LEAVE_TO_TRITON")
            raise
        if compiled := variant.compiled:
            self._compiled, self.metadata = compiled, compiled.metadata
            self.n_regs, self.n_spills = compiled.n_regs, compiled.n_spills
        if grid is None:
            return
        if under_way := trials.current.get():
            _keep_for_trials(under_way, call)
        if stream is None:
            stream = placement.stream_for(arrays, device) if device else 0
        variant.starter(call)(grid, stream)

    def run(self, x: int, y: int, z: int, stream: int | None, *rest: Any) -> None:
        """The arguments follow the function, its metadata and the hooks."""
        self.start((x, y, z), stream, with_constexprs(self._call.source, rest[5:]))

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        sizes = grids.grid_of(grid)
        return lambda *values, stream=None: self.run(*sizes, stream, None, None, None, None, None, *values)

    def _init_handles(self) -> None:
        """Triton's kernel is loaded as it is compiled."""

    def launch_metadata(self, *launch: object) -> None:
        """Launch hooks see only treadle's kernels."""


def _announce(call: Call, triton: Any) -> None:
    verb = "compiles" if call.device else "interprets"
    message = "treadle: Triton %s %s %s.%s in process %d, as TREADLE_LEAVE_TO_TRITON asks"
    log.warning(message, triton.__version__, verb, call.source.__module__, call.source.__name__, os.getpid())


def _keep_for_trials(under_way: trials.Trials, call: Call) -> None:
    """If treadle cannot even trace the kernel, it may change any of its arrays."""
    function = None
    with suppress(TreadleError):
        function = call.source._specialized(list(call.kinds), dict(call.options), targets.target_for(call.device))[0]
    if function:
        under_way.before_launch(function.function, call.leaves, call.device)
    else:
        for name, leaf in zip(call.leaf_names, call.leaves, strict=True):
            if isinstance(leaf, Array):
                under_way.keep(leaf, call.device, name)
