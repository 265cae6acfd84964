"""The report on some kernels, in each of its forms."""

from __future__ import annotations

import html
import io
import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console, Group

from treadle import schedule_file
from treadle.abi.wishes import Wishes
from treadle.errors import TreadleError
from treadle.explain import diff, page, terminal
from treadle.explain.gathering import gather
from treadle.explain.model import VERSION, Kernel, Note, Place
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.schedules import schedule_of
from treadle.support import files


class _Printable:
    def __rich__(self) -> Group:
        raise NotImplementedError

    def print(self) -> None:
        """In colour, on a terminal."""
        console = Console()
        if console.is_terminal and not console.options.ascii_only:
            console.print(self)
        else:
            console.out(self._text(console.encoding), end="", highlight=False)

    def __str__(self) -> str:
        return self._text("utf-8")

    def _text(self, encoding: str) -> str:
        text = io.TextIOWrapper(io.BytesIO(), encoding, "replace")
        Console(file=text, width=120, color_system=None, force_jupyter=False).print(self)
        text.seek(0)
        return "".join(f"{line.rstrip()}\n" for line in text)

    __repr__ = __str__


class Diff(_Printable):
    """Two versions of some kernels, side by side."""

    def __init__(self, before: list[Kernel], after: list[Kernel]) -> None:
        self.before, self.after = before, after

    def __rich__(self) -> Group:
        return Group(*diff.render(self.before, self.after))


class Report(_Printable):
    """`str` gives it as text, and a notebook shows it as a page."""

    def __init__(self, launched: Iterable[CompiledKernel]) -> None:
        self._launches = Counter(launched)
        self.kernels: list[Kernel] = [gather(kernel, count) for kernel, count in self._launches.items()]

    @cached_property
    def findings(self) -> list[Note]:
        return [note for kernel in self.kernels for note in kernel.findings]

    def json(self) -> str:
        return json.dumps({"version": VERSION, "kernels": _plain(self.kernels)})

    def diff(self, before: Report | str) -> Diff:
        """Beside an earlier report, or the JSON of one."""
        return Diff(before.kernels if isinstance(before, Report) else kernels_in(before), self.kernels)

    def html(self) -> str:
        return page.render(self.kernels)

    def schedule(self) -> str:
        """The text of a schedule file that gives these kernels' assembly again."""
        return schedule_file.text_of(self._entries())

    def save_schedule(self, path: str | os.PathLike[str]) -> None:
        """Merge these kernels' schedules into a schedule file, which keeps its other entries and its comments."""
        schedule_file.save(Path(path), self._entries())

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the page. The only file that it replaces is such a page."""
        files.update(Path(path), partial(page.replacing, self.html()))

    def _entries(self) -> list[Wishes]:
        """Variants that a file cannot tell apart get one entry, which leaves to the planner what differs."""
        entries: dict[Wishes, Wishes] = {}
        for entry in map(schedule_of, self._launches):
            launches = entry._replace(plan=(), loops=(), statements=())
            known = entries.setdefault(launches, entry)
            if known != entry:
                common_plan = entry.plan if entry.plan == known.plan else ()
                entries[launches] = entry._replace(plan=common_plan, loops=())
        return list(entries.values())

    def __rich__(self) -> Group:
        return Group(*(part for kernel in self.kernels for part in terminal.render(kernel)))

    def _repr_html_(self) -> str:
        """In a frame, so that neither the notebook's styles nor the page's reach the other."""
        style = "width:100%;height:900px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'


def kernels_in(text: str) -> list[Kernel]:
    """Those of a report's JSON."""

    def with_places(fields: dict[str, Any]) -> Any:
        return (fields["file"], fields["line"]) if list(fields) == ["file", "line"] else fields

    try:
        report = json.loads(text, object_hook=with_places)
        return msgspec.convert(report["kernels"], list[Kernel])
    except (ValueError, TypeError, KeyError, msgspec.ValidationError) as error:
        raise TreadleError(f"that is not what `treadle explain --json` prints: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Place):
        return value._asdict()
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return [_plain(item) for item in value] if isinstance(value, list) else value
