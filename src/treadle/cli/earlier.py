"""The earlier version that `treadle explain --diff` sets a program's kernels beside."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from treadle.errors import TreadleError
from treadle.explain.model import Kernel
from treadle.explain.report import kernels_in


def earlier_kernels(path: Path, target: str, names: Sequence[str], arguments: Sequence[str]) -> list[Kernel]:
    """A program runs in a process of its own, since the two versions' modules may have the same names."""
    if path.suffix == ".py":
        options = ["--json", "--target", target, *(f"--kernel={name}" for name in names)]
        command = [sys.executable, "-m", "treadle", "explain", *options, "--", str(path), *arguments]
        text = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
        if not text:
            raise click.ClickException(f"there is no report on {path} to compare with")
    else:
        text = path.read_bytes()
    try:
        kernels = kernels_in(text.decode(errors="replace"))
    except TreadleError as error:
        raise click.UsageError(f"cannot compare with {path}: {error}") from None
    return [kernel for kernel in kernels if not names or kernel.name in names]
