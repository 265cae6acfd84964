"""Settings, grouped as in `triton.knobs`. Each lives in an environment variable, so child processes share it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")

shortcuts: list[Callable[[], None]] = []
"""Each of these forgets what lets repeated launches skip the general path, which alone calls hooks."""


class Variable(Generic[T]):
    def __init__(self, name: str, parse: Callable[[str], T]) -> None:
        self.name, self.parse = name, parse

    def __get__(self, group: object, owner: type | None = None) -> T:
        return self.parse(os.environ.get(self.name, ""))

    def __set__(self, group: object, value: T | None) -> None:
        os.environ[self.name] = "" if value is None else str(int(value) if isinstance(value, bool) else value)

    def __delete__(self, group: object) -> None:
        os.environ.pop(self.name, None)


def _switch(text: str) -> bool:
    return text.lower() in ("1", "true", "on", "yes", "y")


def _cache_folder(text: str) -> str:
    return text or str(Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "treadle"))


class HookChain(list[Callable[..., object]]):
    def add(self, hook: Callable[..., object]) -> None:
        self.append(hook)
        for forget in shortcuts:
            forget()

    def __call__(self, *args: Any) -> None:
        for hook in self:
            hook(*args)


class Group:
    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        for forget in shortcuts:
            forget()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Undo, on leaving, whatever was set in this group."""
        names = [variable.name for variable in vars(type(self)).values() if isinstance(variable, Variable)]
        variables, attributes = {name: os.environ.get(name, "") for name in names}, dict(vars(self))
        try:
            yield
        finally:
            os.environ.update(variables)
            vars(self).clear()
            vars(self).update(attributes)


class Runtime(Group):
    target = Variable("TREADLE_TARGET", str)
    without = Variable("TREADLE_WITHOUT", str)
    schedule = Variable("TREADLE_SCHEDULE", str)
    simulate = True  # if not, a launch on the CPU is compiled for the named GPU, and then interpreted
    debug = Variable("TRITON_DEBUG", _switch)
    interpret = False  # where the arguments live decides that
    launch_enter_hook: Callable[..., object] | None = HookChain()
    launch_exit_hook: Callable[..., object] | None = HookChain()


class Cache(Group):
    dir = Variable("TREADLE_CACHE_DIR", _cache_folder)
    megabytes = Variable("TREADLE_CACHE_MB", lambda text: float(text or 1024))


class Compilation(Group):
    always_compile = Variable("TRITON_ALWAYS_COMPILE", _switch)
    instrumentation_mode = ""
    workers = Variable("TREADLE_WORKERS", lambda text: int(text or min(os.cpu_count() or 1, 16)))


class Autotuning(Group):
    print = Variable("TRITON_PRINT_AUTOTUNING", _switch)
    cache = Variable("TRITON_CACHE_AUTOTUNING", _switch)


class Language(Group):
    fp32_default = Variable("TRITON_F32_DEFAULT", lambda text: text or None)
    default_fp_fusion = Variable("TRITON_DEFAULT_FP_FUSION", lambda text: _switch(text or "1"))


class Vendor(Group):
    """Libraries set these for Triton's back ends. treadle reads none of them."""

    libdevice_path = None


runtime, cache, compilation, autotuning, language = Runtime(), Cache(), Compilation(), Autotuning(), Language()
nvidia, amd = Vendor(), Vendor()
