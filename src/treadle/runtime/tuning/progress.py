"""Shows how far tuning has come."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def progress(name: str) -> Iterator[Callable[..., Any]]:
    """Gives `track(items, count, activity)`, which shows a bar while its items are taken, on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda items, count, activity: items
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        yield lambda items, count, activity: bars.track(items, count, description=f"{name}: {activity}")
