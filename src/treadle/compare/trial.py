"""Repeats one of the program's launches on copies: under Triton for its outputs, and under both for their times."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from treadle.abi.contract import Grid
from treadle.analysis.tolerance import leeway_of
from treadle.compare import agreement, clock, rules
from treadle.compare.agreement import Agreement
from treadle.compare.copies import Copies
from treadle.compare.records import Settings
from treadle.compare.rules import NotCompared
from treadle.compat.beside import launching, tensors
from treadle.compat.beside.launching import Call
from treadle.ir import Function
from treadle.runtime import drivers
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.launch import arguments


@contextmanager
def unseen() -> Iterator[None]:
    """What is done with torch in here is hidden from the program's modes, and ends in no error but NotCompared."""
    try:
        torch = tensors.torch()
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
            yield
    except NotCompared:
        raise
    except Exception as error:
        is_memory = isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__
        raise NotCompared("there is no memory for copies of what it writes" if is_memory else gist(error)) from None


def gist(error: BaseException) -> str:
    """Triton's errors quote the source, and have the cause last."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1].strip()}"[:300]


class Trial:
    """Made before the program's launch, and used after it. All of it is to run `unseen`."""

    def __init__(self, call: Call, function: Function, grid: Grid, settings: Settings) -> None:
        rules.check_repeatable(function, call)
        self.call, self.function, self.grid, self.settings = call, function, grid, settings
        self._wait()
        self.copies = Copies(function, call.leaves, settings.max_copy_bytes)
        self._wait()

    def _wait(self) -> None:
        """The program's launch may be on another stream than torch's, on which the rest is done."""
        if self.call.device:
            drivers.gpu().synchronize(self.call.device)

    @property
    def _stream(self) -> int:
        return drivers.current_stream(self.call.device.ordinal) if self.call.device else 0

    def _run_tritons(self) -> partial[None]:
        """Runs it once, and gives a way to run it again."""
        moved = replace(self.call, leaves=self.copies.leaves)
        try:
            launch = partial(launching.variant_for(moved).starter(moved), self.grid, self._stream)
            launch()
        except Exception as error:
            who = "Triton" if self.call.device else "Triton's interpreter"
            raise NotCompared(f"{who} cannot run it: {gist(error)}") from None
        return launch

    def outputs(self) -> Agreement:
        self._wait()
        again = self._run_tritons()
        leeway = leeway_of(self.function)
        found = agreement.agreement(self.copies, self.call.leaf_names, leeway, self.settings.tolerance)
        if found.verdict != "differs":
            return found
        if excuse := rules.excuse_for_difference(self.function, self.call):
            raise NotCompared(f"{excuse} ({found.detail})")
        first = self.copies.with_spare_as_own()
        again()
        if agreement.agreement(first, self.call.leaf_names, leeway, self.settings.tolerance).verdict == "differs":
            raise NotCompared("two runs under Triton give different outputs")
        return found

    def times(self, kernel: CompiledKernel) -> list[float]:
        """In microseconds: of treadle's `kernel`, and of Triton's."""
        assert self.call.device
        slots = arguments.slots_of(self.copies.leaves)
        ours = partial(kernel.launcher(self.call.device), *self.grid, self._stream, *slots)
        self.copies.reset_inputs()
        return clock.microseconds(self.copies.reset_inputs, ours, self._run_tritons())

    def tritons_time(self) -> float:
        return clock.microseconds(self.copies.reset_inputs, self._run_tritons())[0]
