"""Tunes each kernel of a running program just before its first launch, and keeps the schedule file up to date."""

from __future__ import annotations

import time
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from treadle.outline import Pinned
from treadle.runtime.autotuner import is_tuning
from treadle.runtime.compiled import CompiledKernel, Launch
from treadle.runtime.schedules import schedule_of
from treadle.schedule_file import text_of
from treadle.tune.bench import Bench, Untunable
from treadle.tune.search import Search


class Session:
    """A launch hook. The launch that it holds up then runs as it would have, on tensors that are as they were."""

    def __init__(self, path: Path, seconds: float, names: tuple[str, ...] = ()) -> None:
        self.path, self.seconds, self.names = path, seconds, names
        self.best: dict[str, Pinned] = {}  # by the hash of the kernel that was launched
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
            with Bench(launch) as bench:
                self._tune(kernel, Search(kernel, self.checked(bench)))
        except Untunable as reason:
            self.console.print(f"{kernel.name} is not tuned: {reason}", style="yellow")
        finally:
            self._busy = False

    def checked(self, bench: Bench) -> Bench:
        if bench.device is None:
            raise Untunable("its arguments are not on the GPU")
        if bench.torch.cuda.is_current_stream_capturing():
            raise Untunable("its first launch is inside a graph's capture")
        return bench

    def _tune(self, kernel: CompiledKernel, search: Search) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}")
        began, saved = time.monotonic(), None
        with Progress(*columns, console=self.console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(kernel.name, total=self.seconds, state="compiling")

            def update() -> None:
                nonlocal saved
                if search.best is not saved:
                    self.best[kernel.hash], saved = schedule_of(search.best), search.best
                    self.path.write_text(text_of(self.best.values()), "utf-8")
                state = f"{search.counts['timed']} timed, {len(search.taken)} gains"
                bar.update(task, completed=time.monotonic() - began, state=state)

            try:
                update()
                search.run(self.seconds, update)
            finally:
                saved = None  # an interrupt may have cut the last write short
                update()
        self._report(kernel.name, search)

    def _report(self, name: str, search: Search) -> None:
        (before, after), counts = search.microseconds(), search.counts
        outcome = (
            f"{before:.1f} -> {after:.1f} us ({before / after:.3f}x)" if search.taken else f"{before:.1f} us, kept"
        )
        tally = f"{counts['timed']} schedules timed, {counts['refused']} refused, {counts['alike']} gave known code"
        self.console.print(Text.assemble((name, "bold"), f": {outcome}; ", (tally, "dim")))
        for description, gain in search.taken:
            self.console.print(f"  {gain:.3f}x  {description}")
        for failure in search.faults:
            self.console.print(f"  treadle failed to compile a legal schedule, {failure}", style="red")
        if counts["wrong"]:
            fault = "gave another output, and were dropped: the kernel has a race, or treadle a fault"
            self.console.print(f"  {counts['wrong']} schedules {fault}", style="red")
