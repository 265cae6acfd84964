"""A report as a table."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from treadle.compare import wording
from treadle.compare.report import Kernel, Report

_STYLES = {"differs": "bold red", "identical": "green", "close": "green"}


def show(report: Report) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)  # a log keeps a kernel's name on one line
    console.print()
    console.print(wording.setting(report), style="bold")
    if report.kernels:
        console.print(_table(report))
    for kernel in report.kernels:
        if kernel.notes or kernel.replays:
            console.print(f"{kernel.name} ({kernel.place})", style="bold", soft_wrap=True)
            for note in kernel.notes:
                console.print(Padding(Text(note), (0, 0, 0, 2), expand=False))
            for script in kernel.replays:
                console.print(f"  replay: {script}", soft_wrap=True)
    for sentence in wording.summary(report):
        console.print(sentence, style="bold", soft_wrap=True)


def _table(report: Report) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("Kernel", overflow="fold")
    table.add_column("Outputs")
    is_timed = report.speedup is not None
    time_titles = ["Share", "Triton", "treadle", "Speed"] if is_timed else []
    for title in "Compared", "Launches", *time_titles:
        table.add_column(title, justify="right", no_wrap=True)
    for kernel in report.kernels:
        outputs = Text(wording.outputs(kernel), _STYLES.get(kernel.outputs, "yellow"))
        times = _times(kernel) if is_timed else []
        table.add_row(Text(kernel.name), outputs, f"{kernel.compared:,}", f"{kernel.launches:,}", *times)
    return table


def _times(kernel: Kernel) -> list[Text]:
    cells = [wording.share(kernel.share), wording.duration(kernel.triton_us), wording.duration(kernel.treadle_us)]
    speed = wording.ratio(kernel.speedup)
    return [*map(Text, cells), Text(f"slower {speed}", "bold red") if kernel.slower else Text(speed)]
