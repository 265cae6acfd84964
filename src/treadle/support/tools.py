"""Runs a tool so that it ends with this process, even if this process is killed."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_WATCH = 'read -r line; kill -9 "$0"'  # nobody writes to its input, so that ends when this process does


def run_tool(command: Sequence[str], folder: str) -> tuple[int, str]:
    """Its status, and what it has written to stderr."""
    # With a single pipe, `communicate` would loop in C, where a Ctrl-C between two reads goes unseen.
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as tool:
        try:
            with _watched(tool.pid):
                _, log = tool.communicate()
        finally:
            tool.kill()  # if an exception, such as Ctrl-C's, has left it running
    return tool.returncode, log


@contextmanager
def _watched(pid: int) -> Iterator[None]:
    """A shell starts in a millisecond. Linux's own way, `prctl` in the child, would need a fork."""
    try:
        watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCH, str(pid)], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except FileNotFoundError:  # some containers have no shell
        watcher = None
    try:
        yield
    finally:
        if watcher:
            watcher.kill()
            watcher.communicate()
