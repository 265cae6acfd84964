"""Runs a list of passes. A pass is a function that changes the IR in place.

With TREADLE_VERIFY=1, the IR is verified after each. With TREADLE_DUMP naming a folder, it is written there after
each, in the form that `ir/parser.py` reads.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from pathlib import Path

from treadle.ir import Function, format_function, verify
from treadle.ir.verifier import InvalidIR
from treadle.support.switches import is_on

Pass = Callable[[Function], None]

_dumps = count()


def name_of(step: Pass) -> str:
    return (step.func if isinstance(step, partial) else step).__name__


def run_passes(function: Function, passes: Iterable[Pass]) -> None:
    for step in passes:
        step(function)
        observe(function, name_of(step))


def observe(function: Function, step: str) -> None:
    dump(function.name, f"{step}.ir", lambda: format_function(function))
    if is_on(os.environ.get("TREADLE_VERIFY")):
        try:
            verify(function)
        except InvalidIR as error:
            raise InvalidIR(f"after {step}: {error}") from None


def dump(kernel: str, name: str, text: Callable[[], str]) -> None:
    """The files of one process are numbered in the order of their writing."""
    if folder := os.environ.get("TREADLE_DUMP"):
        path = Path(folder).expanduser() / str(os.getpid())
        path.mkdir(parents=True, exist_ok=True)
        label = "".join(character for character in kernel[:40] if character.isalnum() or character == "_")
        (path / f"{next(_dumps):04}-{label}-{name}").write_text(text(), "utf-8", "backslashreplace")
