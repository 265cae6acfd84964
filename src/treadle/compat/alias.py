"""Makes `import triton` give treadle."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

import treadle

VERSION = "3.9.0"  # the release whose interface this is; libraries choose code by it
SITE = os.path.join(os.path.dirname(__file__), "site")

# Triton's modules that are treadle's own, with everything below them.
SHARED = ("language", "tools", "testing", "errors")

_NO_PASSES = "treadle has no MLIR, so a program that drives Triton's passes itself, as jax-triton does, needs Triton"
ABSENT = {
    "triton.language.extra.tlx": "TLX schedules a kernel by hand, which treadle's schedules do instead",
    "triton._C": _NO_PASSES,
    "triton.compiler.code_generator": _NO_PASSES,
    "triton.profiler": "treadle has no Proton",
}


def environment() -> dict[str, str]:
    """The variables under which a new interpreter has the alias."""
    import_path = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry and entry != SITE]
    return {"PYTHONPATH": os.pathsep.join([SITE, *(os.path.abspath(entry) for entry in import_path)])}


def install() -> None:
    """From here on, `import triton` and its submodules give treadle, whether or not Triton is installed."""
    present = sys.modules.get("triton")
    if present is not None:
        if getattr(present, "install", None) is install:
            return
        raise treadle.TreadleError(
            "Triton has already been imported: call treadle.install() before that, or start with `treadle run`"
        )
    from treadle.compat import inductor, modules

    if SITE not in sys.path:
        sys.path.insert(0, SITE)  # for importlib.metadata, and for the workers that inherit the path
    sys.meta_path.insert(0, _Finder())
    sys.modules.update(modules.tree(VERSION))
    modules.add_internals()
    inductor.adapt()


class _Finder(Loader):
    """Finds the submodules that `install` has not already put in place."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("triton."):
            return None
        if name.split(".")[1] in SHARED and find_spec(_ours(name)):
            return ModuleSpec(name, self)
        # An import is told why. A library that only asks, through `find_spec`, expects None.
        if name in ABSENT and sys._getframe(2).f_code is not find_spec.__code__:
            raise ModuleNotFoundError(f"No module named {name!r}: {ABSENT[name]}", name=name)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, ours = module.__name__, import_module(_ours(module.__name__))
        sys.modules[name] = ours
        vars(module).update(vars(ours))  # for a caller that has built the module from its spec, and keeps it


def _ours(name: str) -> str:
    return f"treadle{name.removeprefix('triton')}"
