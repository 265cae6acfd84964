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

from treadle.compat.choice import SITE

VERSION = "3.9.0"  # the release whose interface this is; libraries choose code by it

# Triton's modules that are treadle's own, with everything below them.
SHARED = ("language", "tools", "testing", "errors")

_NO_PASSES = "treadle has no MLIR, so a program that drives Triton's passes itself, as jax-triton does, needs Triton"
ABSENT = {
    "triton.language.extra.tlx": "TLX schedules a kernel by hand, which treadle's schedules do instead",
    "triton._C": _NO_PASSES,
    "triton.compiler.code_generator": _NO_PASSES,
    "triton.profiler": "treadle has no Proton",
}


def install() -> None:
    """From here on, `import triton` gives treadle, in child processes too, whether or not Triton is installed."""
    present = sys.modules.get("triton")
    if getattr(present, "install", None) is install:
        return
    from treadle.compat import children, inductor, late, modules

    tritons_objects = late.set_aside() if present else None
    if SITE not in sys.path:  # or else whoever put it there has seen to the children
        sys.path.insert(0, SITE)  # for importlib.metadata
        children.inherit()
    sys.meta_path.insert(0, _Finder())
    sys.modules.update(modules.tree(VERSION))
    modules.add_internals()
    if tritons_objects:
        late.point_at_alias(tritons_objects)
    inductor.adapt()
    _start_tools()


def _start_tools() -> None:
    """Those that the environment asks for. `treadle compare` is above this package, so it is found by name."""
    if folder := os.environ.get("TREADLE_COMPARISON"):
        import_module("treadle.compare.watching").start(folder)
    if names := os.environ.get("TREADLE_LEAVE_TO_TRITON"):
        from treadle.compat.beside import way_out

        way_out.open_for(names)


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
