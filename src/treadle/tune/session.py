"""Tunes each kernel of a running program just before its first launch, and keeps the schedule file up to date."""

from __future__ import annotations

import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from treadle import schedule_file
from treadle.abi.wishes import Wishes
from treadle.errors import TreadleError
from treadle.runtime.autotuner import is_tuning
from treadle.runtime.compiled import CompiledKernel, Launch
from treadle.runtime.schedules import schedule_of
from treadle.tune.bench import NO_ROOM, Bench, Untunable
from treadle.tune.search import Search


def _out_of_memory() -> type[Exception]:
    torch = sys.modules.get("torch")
    return torch.cuda.OutOfMemoryError if torch else MemoryError


class Session:
    """A launch hook. The launch that it holds up then runs as it would have, on tensors that are as they were."""

    def __init__(self, path: Path, seconds: float, names: tuple[str, ...] = ()) -> None:
        self.path, self.seconds, self.names = path, seconds, names
        self.best: dict[Wishes, Wishes] = {}  # by what a file can tell apart
        self.has_unsaved = False
        self.console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._seen: set[str] = set()
        self._busy = False

    def __call__(self, launch: Launch) -> None:
        kernel = launch.kernel
        if self._busy or is_tuning() or kernel.hash in self._seen or (self.names and kernel.name not in self.names):
            return
        self._seen.add(kernel.hash)
        self._busy = True
        try:
            with Bench(launch) as bench, closing(Search(kernel, self.checked(bench))) as search:
                self._tune(kernel, search)
        except Untunable as reason:
            self.console.print(f"{kernel.name} is not tuned: {reason}", style="yellow")
        except _out_of_memory():
            self.console.print(f"{kernel.name} is not tuned: {NO_ROOM}", style="yellow")
        finally:
            self._busy = False

    def checked(self, bench: Bench) -> Bench:
        if bench.device is None:
            raise Untunable("its arguments are not on the GPU")
        return bench

    def save(self) -> None:
        schedule_file.save(self.path, self.best.values())
        self.has_unsaved = False

    def _keep(self, entry: Wishes) -> None:
        """A file that cannot be written stops neither the search nor the program. Each later gain tries again."""
        launches = entry._replace(plan=(), loops=(), statements=(), lock=None)
        self.best[launches] = entry
        self.has_unsaved = True
        try:
            self.save()
        except TreadleError as error:
            self.console.print(str(error), style="red")

    def _in_file(self, entry: Wishes) -> Wishes | None:
        """The entry that this one would replace, if it is for the same source."""
        with suppress(TreadleError):  # there is no file yet
            for old in schedule_file.read(self.path):
                if schedule_file.is_for_same_launches(old, entry) and old.source in ((), entry.source):
                    return old
        return None

    def _tune(self, kernel: CompiledKernel, search: Search) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}")
        began = time.monotonic()
        kept = None
        with Progress(*columns, console=self.console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(kernel.name, total=self.seconds, state="compiling")

            def update() -> None:
                nonlocal kept
                if search.best is not kept:
                    self._keep(schedule_of(search.best))
                    kept = search.best
                state = f"{search.counts['timed']} timed, {len(search.taken)} gains"
                bar.update(task, completed=time.monotonic() - began, state=state)

            # Before anything is saved: a short search must not put a slower schedule in the place of a tuned one.
            if earlier := self._in_file(schedule_of(search.start)):
                search.try_saved(earlier)
            try:
                update()
                search.run(self.seconds, update)
            finally:
                update()
        self._report(kernel.name, search)

    def _report(self, name: str, search: Search) -> None:
        before, after = search.microseconds()
        counts = search.counts
        if search.taken:
            outcome = f"{before:.1f} -> {after:.1f} us ({before / after:.3f}x)"
        else:
            outcome = f"{before:.1f} us, kept"
        tally = f"{counts['timed']} schedules timed, {counts['refused']} refused, {counts['alike']} gave known code"
        self.console.print(Text.assemble((name, "bold"), f": {outcome}; ", (tally, "dim")))
        for description, gain in search.taken:
            self.console.print(f"  {gain:.3f}x  {description}")
        for failure in search.faults:
            self.console.print(f"  treadle failed to compile a legal schedule, {failure}", style="red")
        if counts["wrong"]:
            fault = "gave another output, and were dropped: the kernel has a race, or treadle a fault"
            self.console.print(f"  {counts['wrong']} schedules {fault}", style="red")
