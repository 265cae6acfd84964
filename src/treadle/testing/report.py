"""Tables and plots of a benchmark over a range of sizes. Only a plot needs matplotlib, and only a DataFrame pandas."""

from __future__ import annotations

import csv
import html
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import quote


@dataclass
class Benchmark:
    """One plot: a line for each value of the argument `line_arg`, over the values of the arguments `x_names`."""

    x_names: list[str]
    x_vals: list[Any]  # each is one value for every name, or a value for each
    line_arg: str
    line_vals: list[Any]
    line_names: list[str]
    plot_name: str
    args: dict[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Sequence[tuple[str, str]] | None = None  # the colour and the line style of each line


Row = tuple[list[Any], list[tuple[Any, Any, Any]]]  # the x values, and for each line (value, low, high)


class Mark:
    def __init__(self, fn: Callable[..., Any], benchmarks: Benchmark | Sequence[Benchmark]) -> None:
        self.fn, self.benchmarks = fn, benchmarks

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str = "",
        return_df: bool = False,
        diff_col: bool = False,
        save_precision: int = 6,
        **kwargs: Any,
    ) -> Any:
        benchmarks = [self.benchmarks] if isinstance(self.benchmarks, Benchmark) else self.benchmarks
        folder = Path(save_path) if save_path else None
        if folder:
            _write_index(folder, benchmarks)
        frames = []
        for bench in benchmarks:
            rows = [self._measure(bench, x, kwargs) for x in bench.x_vals]
            header, table = _table(bench, rows, diff_col)
            cells = [header, *(_as_text(row, save_precision) for row in table)]
            if print_data:
                _print_table(bench.plot_name, cells)
            if folder:
                with open(folder / f"{bench.plot_name}.csv", "w", newline="", encoding="utf-8") as file:
                    csv.writer(file).writerows(cells)
            if bench.plot_name and (show_plots or folder):
                _plot(bench, rows, show_plots, folder)
            if return_df:
                frames.append(import_module("pandas").DataFrame(table, columns=header))
        if return_df:
            return frames[0] if isinstance(self.benchmarks, Benchmark) else frames
        return None

    def _measure(self, bench: Benchmark, x: Any, kwargs: dict[str, Any]) -> Row:
        xs = list(x) if isinstance(x, list | tuple) else [x] * len(bench.x_names)
        fixed = {**dict(zip(bench.x_names, xs, strict=True)), **bench.args, **kwargs}
        results = [self.fn(**fixed, **{bench.line_arg: line}) for line in bench.line_vals]
        return xs, [tuple(result) if isinstance(result, Sequence) else (result,) * 3 for result in results]


def _write_index(folder: Path, benchmarks: Sequence[Benchmark]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    images = "".join(f'<img src="{html.escape(quote(bench.plot_name))}.png">\n' for bench in benchmarks)
    (folder / "results.html").write_text(f"<html><body>\n{images}</body></html>\n", "utf-8")


def _table(bench: Benchmark, rows: list[Row], with_difference: bool) -> tuple[list[str], list[list[Any]]]:
    """The header, and each row's x values and results."""
    header = [*bench.x_names, *(f"{name} ({bench.ylabel})" for name in bench.line_names)]
    table = [[*xs, *(value for value, _, _ in lines)] for xs, lines in rows]
    if with_difference and len(bench.line_vals) == 2:
        header.append("Diff")
        for row in table:
            row.append(row[-1] - row[-2])
    return header, table


def _as_text(row: list[Any], precision: int) -> list[str]:
    return [f"{value:.{precision}f}" if isinstance(value, float) else str(value) for value in row]


def _print_table(title: str, cells: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"{title}:")
    for row in cells:
        print("  ".join(map(str.rjust, row, widths)))


def _plot(bench: Benchmark, rows: list[Row], show: bool, folder: Path | None) -> None:
    pyplot = import_module("matplotlib.pyplot")
    figure, axes = pyplot.subplots()
    xs = [x[0] for x, _ in rows]
    for at, name in enumerate(bench.line_names):
        colour, style = bench.styles[at] if bench.styles else (None, None)
        values, lows, highs = zip(*(lines[at] for _, lines in rows), strict=True)
        (line,) = axes.plot(xs, values, label=name, color=colour, linestyle=style)
        axes.fill_between(xs, lows, highs, alpha=0.15, color=line.get_color())
    scales = {"xscale": "log" if bench.x_log else "linear", "yscale": "log" if bench.y_log else "linear"}
    axes.set(xlabel=bench.xlabel or bench.x_names[0], ylabel=bench.ylabel, **scales)
    axes.legend()
    if folder:
        figure.savefig(folder / f"{bench.plot_name}.png")
    if show:
        pyplot.show()
    pyplot.close(figure)


def perf_report(benchmarks: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], Mark]:
    """Decorate a function that measures one point, giving a value or (value, low, high); then call `.run()`."""
    return lambda fn: Mark(fn, benchmarks)
