"""In a process of the program: sees every launch, and chooses which to compare and to time.

The launches of a kernel fall into cases. The outputs of a case's launches 1, 2, 4, 8 and so on are compared, since the
first may have only dummy data. Its first launch is also timed.
"""

from __future__ import annotations

import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from treadle.abi.contract import Grid
from treadle.compare import records, replay, rules, tuners
from treadle.compare.records import Case, Check, Timing
from treadle.compare.rules import NotCompared
from treadle.compare.trial import Trial, unseen
from treadle.compat.beside import launching
from treadle.compat.beside.launching import Call
from treadle.ir import Function
from treadle.runtime import JITFunction, interception, targets
from treadle.runtime.autotuner import is_tuning
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.launch import arguments, grids, placement
from treadle.runtime.launch.arguments import Constant, constant_key
from treadle.runtime.launch.dispatch import Outcome


def start(folder: str) -> None:
    if not Path(folder).is_dir():  # this process has outlived the command
        return
    watcher = Watcher(Path(folder))
    os.register_at_fork(after_in_child=watcher.start_afresh)
    launching.compile_inductors_kernels_here()
    tuners.watch_treadles()
    interception.jit_launch.tools.append(watcher.jit_launch)
    interception.direct_launch.tools.append(watcher.direct_launch)
    interception.compilation.tools.append(_compilation)


def _compilation(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tuners.watch_inductors()  # which compiles before it times
    return proceed(*args, **kwargs)


@dataclass
class _Launches:
    """Those of one case."""

    number: int
    count: int = 0
    is_settled: bool = False  # it differs or cannot be compared, so that further launches would add nothing
    is_timed: bool = False


class Watcher:
    def __init__(self, folder: Path) -> None:
        self.folder, self.settings = folder, records.read_settings(folder)
        self.start_afresh()

    def start_afresh(self) -> None:
        self._log, self._lock = records.Log(self.folder), threading.RLock()
        self._cases: dict[Hashable, _Launches] = {}
        self._case_counts: Counter[str] = Counter()  # by a kernel's place
        self._differing: set[str] = set()  # the places of those that have a replay for it
        self._losses: dict[str, float] = {}  # by a kernel's place, the most microseconds that a replay shows
        self._rivals: dict[Hashable, dict[Hashable, float]] = {}  # Triton's times for a tuner's configurations

    def jit_launch(
        self,
        proceed: Callable[..., Outcome],
        source: JITFunction,
        grid: Any,
        stream: int | None,
        options: dict[str, Any],
        values: Sequence[object],
        warmup: bool = False,
    ) -> Outcome:
        if warmup:
            return proceed(source, grid, stream, options, values, warmup)
        kinds = source.kinds_of(values)
        call = _call(source, kinds, values, options)
        specialization, _ = source._specialized(kinds, options, targets.target_for(call.device))
        grid = grids.grid_of(grid)
        return self._watch(call, specialization.function, grid, partial(proceed, source, grid, stream, options, values))

    def direct_launch(
        self,
        proceed: Callable[..., Outcome],
        kernel: CompiledKernel,
        grid: Any,
        stream: int | None,
        options: dict[str, Any],
        values: Sequence[object],
    ) -> Outcome:
        specialization = kernel.specialization
        call = _call(kernel.src.fn, specialization.kinds, values, launching.keywords_of(specialization.options))
        if specialization not in kernel.src.fn._known():  # it is from `compile`, and not from a launch or a warm-up
            call.declared = kernel.src
        grid = grids.grid_of(grid)
        return self._watch(call, specialization.function, grid, partial(proceed, kernel, grid, stream, options, values))

    def _watch(self, call: Call, function: Function, grid: Grid, launch: Callable[[], Outcome]) -> Outcome:
        if purpose := tuners.timing.get():
            if purpose == "configuration" and call.device:
                self._time_rival(call, function, grid)
            return launch()
        if is_tuning() or 0 in grid:
            return Outcome(launch().kernel)
        with self._lock:
            case = self._case_of(call, grid)
            case.count += 1
            if case.is_settled or case.count.bit_count() > 1:
                kernel = launch().kernel
            else:
                kernel = self._compare(case, call, function, grid, launch)
            self._log.count_launch(case.number)
        return Outcome(kernel)  # with no launcher, so that the next one comes here too

    def _case_of(self, call: Call, grid: Grid) -> _Launches:
        place = place_of(call.source)
        key: Hashable = (_configuration(call), _shapes(call), grid, call.device, rules.is_capturing(call))
        is_surplus = key not in self._cases and self._case_counts[place] >= self.settings.max_cases
        if is_surplus:
            key = place
        if key not in self._cases:
            self._case_counts[place] += 1
            case = self._cases[key] = _Launches(len(self._cases), is_settled=is_surplus)
            description = "all further cases" if is_surplus else _described(call, grid)
            device = f"{call.device.name} ({call.device.target})" if call.device else ""
            self._log.write(Case(case.number, call.source.__name__, place, description, device))
            if is_surplus:
                self._log.write(Check(case.number, "not compared", "the kernel has more cases than --max-cases"))
        return self._cases[key]

    def _compare(
        self, case: _Launches, call: Call, function: Function, grid: Grid, launch: Callable[[], Outcome]
    ) -> Any:
        """Does the program's launch too, whatever else happens, and gives its kernel."""
        try:
            with unseen():
                trial = Trial(call, function, grid, self.settings)
        except NotCompared as reason:
            self._give_up(case, reason)
            return launch().kernel
        kernel = launch().kernel
        try:
            with unseen():
                self._check(case, trial)
        except NotCompared as reason:
            self._give_up(case, reason)
        if call.device and not case.is_timed:
            case.is_timed = True
            with suppress(NotCompared), unseen():  # the report counts the launches that have no time
                self._time(case, trial, kernel)
        return kernel

    def _give_up(self, case: _Launches, reason: NotCompared) -> None:
        case.is_settled = True
        self._log.write(Check(case.number, "not compared", str(reason)))

    def _check(self, case: _Launches, trial: Trial) -> None:
        found, place = trial.outputs(), place_of(trial.call.source)
        check = Check(case.number, found.verdict, found.detail, found.error)
        if found.verdict == "differs":
            case.is_settled = True
            if place not in self._differing:
                self._differing.add(place)
                check.replay = replay.save(self.folder, trial, f"The outputs differ. {found.detail}.")
        self._log.write(check)

    def _time(self, case: _Launches, trial: Trial, kernel: CompiledKernel) -> None:
        ours, theirs = trial.times(kernel)
        rivals = self._rivals.pop((trial.call.source, _shapes(trial.call)), {})
        rivals.pop(_configuration(trial.call), None)
        best = min(rivals.values(), default=math.inf)
        timing = Timing(case.number, ours, min(theirs, best), triton_tuned=best < theirs)
        place, loss = place_of(trial.call.source), ours - timing.triton_us
        if self.settings.is_slower(ours, timing.triton_us) and loss > self._losses.get(place, 0):
            self._losses[place] = loss
            finding = f"It takes {ours:.1f} us under treadle, and {theirs:.1f} us under Triton."
            if timing.triton_tuned:
                finding += f" Triton takes {best:.1f} us with another configuration."
            timing.replay = replay.save(self.folder, trial, finding)
        self._log.write(timing)

    def _time_rival(self, call: Call, function: Function, grid: Grid) -> None:
        """Triton's own tuner might choose another configuration than treadle's does, so it is timed on each."""
        with self._lock:
            rivals = self._rivals.setdefault((call.source, _shapes(call)), {})
            if _configuration(call) not in rivals:
                rivals[_configuration(call)] = math.inf
                with suppress(NotCompared), unseen():
                    rivals[_configuration(call)] = Trial(call, function, grid, self.settings).tritons_time()


def _call(source: JITFunction, kinds: Sequence[Any], values: Sequence[object], options: dict[str, Any]) -> Call:
    leaves = arguments.all_leaves(values, kinds)
    return Call(source, kinds, leaves, options, placement.device_for(arguments.arrays_of(leaves)))


def place_of(source: JITFunction) -> str:
    return f"{os.fsencode(source.file).decode(errors='replace')}:{source.starting_line_number}"


def _configuration(call: Call) -> Hashable:
    return call.source, *call.kinds, constant_key(call.tritons_options)


def _shapes(call: Call) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(getattr(array.owner, "shape", ())) for array in arguments.arrays_of(call.leaves))


def _described(call: Call, grid: Grid) -> str:
    """As in "grid 4 x 2; x fp16[128, 64]; BLOCK=64, num_warps=8"."""
    sizes = list(grid)
    while len(sizes) > 1 and sizes[-1] == 1:
        sizes.pop()
    arrays = []
    for name, leaf in zip(call.leaf_names, call.leaves, strict=True):
        for array in arguments.arrays_of([leaf]):
            arrays.append(f"{name} {array.dtype.name}{list(getattr(array.owner, 'shape', ()))}")
    constants = {}
    for parameter, kind in zip(call.source.params, call.kinds, strict=True):
        if parameter.is_constexpr and isinstance(kind, Constant):
            constants[parameter.name] = getattr(kind.value, "__name__", kind.value)
    settings = ", ".join(f"{name}={value}" for name, value in (constants | call.tritons_options).items())
    captured = "in a graph" if rules.is_capturing(call) else ""
    return "; ".join(filter(None, [f"grid {' x '.join(map(str, sizes))}", ", ".join(arrays), settings, captured]))
