"""Two packages named `triton` in one process.

Triton finds its own parts by name, from Python and from native code. So its modules wait in a table here, and take the
alias's places in `sys.modules` for as long as Triton works:

    with inside():
        triton = importlib.import_module("triton")   # the installed one
"""

from __future__ import annotations

import atexit
import builtins
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from treadle.compat.choice import SITE
from treadle.errors import TreadleError

_waiting: dict[str, ModuleType] = {}  # the modules of whichever side is not in `sys.modules`
_turn = threading.RLock()
os.register_at_fork(after_in_child=_turn._at_fork_reinit)  # type: ignore[attr-defined]


def is_tritons(name: str) -> bool:
    return name == "triton" or name.startswith("triton.")


def installed() -> ModuleSpec | None:
    """Where `import triton` would lead if there were no alias."""
    spec = PathFinder.find_spec("triton", [folder for folder in sys.path if folder != SITE])
    return spec if spec and spec.origin else None


def swap() -> None:
    """Exchange the modules that are named `triton` with those that wait."""
    leaving = {name: module for name, module in sys.modules.copy().items() if is_tritons(name)}
    sys.modules.update(_waiting)
    for name in leaving.keys() - _waiting.keys():
        del sys.modules[name]
    _waiting.clear()
    _waiting.update(leaving)


@atexit.register
def _hand_over_for_cleaning() -> None:
    """Python empties only the modules in `sys.modules` as it ends. Triton's library reports the rest as leaks."""
    sys.modules.update({f"beside.{name}": module for name, module in _waiting.items()})


class _Finder:
    """Comes before the alias's finder, which must not answer for Triton's submodules."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not is_tritons(name):
            return None
        if spec := installed() if name == "triton" else PathFinder.find_spec(name, path):
            return spec
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)


@contextmanager
def inside() -> Iterator[None]:
    """Here `triton` is the installed Triton. Another thread that imports it meanwhile waits, and gets the alias."""
    if _turn._is_owned():  # type: ignore[attr-defined]
        yield
        return
    with _turn:
        finder, plain_import = _Finder(), builtins.__import__

        def import_in_turn(name: str, *args: Any, **kwargs: Any) -> Any:
            if not is_tritons(name):
                return plain_import(name, *args, **kwargs)
            with _turn:
                return plain_import(name, *args, **kwargs)

        builtins.__import__ = import_in_turn
        sys.meta_path.insert(0, finder)
        swap()
        try:
            yield
        finally:
            swap()
            sys.meta_path.remove(finder)
            builtins.__import__ = plain_import


def alias_modules() -> dict[str, ModuleType]:
    """The alias's modules by Triton's names. Only for use `inside`."""
    return dict(_waiting)


def load(interpreted: bool) -> Any:
    """The installed Triton. Whether it interprets or compiles is settled as it is imported, once in a process."""
    with inside():
        if "triton" not in sys.modules:
            _import(interpreted)
        triton = sys.modules["triton"]
        if not hasattr(triton, "knobs"):
            raise TreadleError(f"Triton {triton.__version__} is too old to run beside treadle: install 3.6 or newer")
        if triton.knobs.runtime.interpret != interpreted:
            place = "the CPU" if interpreted else "a GPU"
            raise TreadleError(f"Triton runs on the CPU or on GPUs in one process, and was not started for {place}")
        return triton


def _import(interpreted: bool) -> None:
    if installed() is None:
        raise TreadleError("Triton is not installed: pip install triton")
    path, setting = sys.path, os.environ.get("TRITON_INTERPRET")
    sys.path = [folder for folder in path if folder != SITE]  # whose metadata would hide Triton's list of back ends
    os.environ["TRITON_INTERPRET"] = str(int(interpreted))
    try:
        triton = import_module("triton")
        if knobs := getattr(triton, "knobs", None):
            vars(knobs.runtime)["interpret"] = interpreted  # an assignment would also set the variable
    finally:
        sys.path = path
        del os.environ["TRITON_INTERPRET"]
        if setting is not None:
            os.environ["TRITON_INTERPRET"] = setting
