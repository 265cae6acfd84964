"""Settings, grouped as in `triton.knobs`. Each lives in an environment variable, so child processes share it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from treadle.runtime.errors import ArgumentError
from treadle.support.switches import is_on

T = TypeVar("T")
Hook = Callable[..., object]

shortcuts: list[Callable[[], None]] = []
"""Each of these forgets what lets repeated launches skip the general path, which alone reads settings."""


def refresh_knobs() -> None:
    """Make the next launches read the environment again."""
    for forget in shortcuts:
        forget()


class Variable(Generic[T]):
    def __init__(self, name: str, parse: Callable[[str], T]) -> None:
        self.name, self.parse = name, parse

    def __get__(self, group: object, owner: type | None = None) -> T:
        text = os.environ.get(self.name, "")
        try:
            return self.parse(text)
        except ValueError:
            raise ArgumentError(f"{self.name} must be a number from 0 up, not {text!r}") from None

    def __set__(self, group: object, value: T | None) -> None:
        if value is None:
            self.__delete__(group)
        else:
            os.environ[self.name] = str(int(value) if isinstance(value, bool) else value)

    def __delete__(self, group: object) -> None:
        os.environ.pop(self.name, None)


def _amount(text: str, default: float) -> float:
    if not 0 <= (amount := float(text or default)) < math.inf:
        raise ValueError
    return amount


def _worker_count(text: str) -> int:
    cores = os.cpu_count() or 1
    return int(_amount(text, default=min(cores, 16)))


def _cache_folder(text: str) -> str:
    """No shell expands the `~` that a .env file or a Dockerfile sets."""
    return os.path.expanduser(text or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "treadle"))


class Refused:
    """A setting of Triton's that may be read, and be given its default, but whose other values cannot be honoured."""

    def __init__(self, default: object, reason: str) -> None:
        self.default, self.reason = default, reason

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, group: object, owner: type | None = None) -> object:
        return self.default

    def __set__(self, group: object, value: object) -> None:
        if value != self.default:
            raise ArgumentError(f"the knob `{self.name}` cannot be set: {self.reason}")


class CompileTimes(NamedTuple):
    total: int  # microseconds


class HookChain:
    """Hooks that are called in the order in which they were added, or in the reverse."""

    def __init__(self, calls: Iterable[Hook] = (), reversed: bool = False) -> None:
        self.calls, self.reversed = list(calls), reversed

    def add(self, hook: Hook) -> None:
        if hook not in self.calls:
            self.calls.append(hook)
            refresh_knobs()

    def remove(self, hook: Hook) -> None:
        self.calls = [other for other in self.calls if other != hook]

    def __bool__(self) -> bool:
        return bool(self.calls)

    def __call__(self, *args: Any) -> None:
        calls = self.calls.copy()  # a hook may add or remove one
        for hook in reversed(calls) if self.reversed else calls:
            hook(*args)


class Group:
    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        refresh_knobs()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        refresh_knobs()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Undo, on leaving, whatever was set in this group."""
        variables = [variable for variable in vars(type(self)).values() if isinstance(variable, Variable)]
        texts = {variable: os.environ.get(variable.name) for variable in variables}
        attributes = dict(vars(self))
        try:
            yield
        finally:
            for variable, text in texts.items():
                variable.__set__(self, text)
            vars(self).clear()
            vars(self).update(attributes)
            refresh_knobs()


class Runtime(Group):
    target = Variable("TREADLE_TARGET", str)
    without = Variable("TREADLE_WITHOUT", str)
    unverified = Variable("TREADLE_UNVERIFIED", is_on)
    schedule = Variable("TREADLE_SCHEDULE", os.path.expanduser)
    simulate = True  # if not, a launch on the CPU is compiled for the named GPU, and then interpreted
    skips_meta = False  # whether a launch with meta tensors is compiled and left at that, and not refused
    debug = Variable("TRITON_DEBUG", is_on)
    interpret = False  # where the arguments live decides that
    as_python = Variable("TRITON_INTERPRET", is_on)  # whether the interpreter has `print`, `assert` and `breakpoint`
    dots_as = Variable("TREADLE_DOTS_AS", str)  # the chip whose f32 dots the interpreter imitates
    check_races = Variable("TREADLE_CHECK_RACES", lambda text: is_on(text or "1"))
    launch_enter_hook: Hook | None = HookChain()
    launch_exit_hook: Hook | None = HookChain(reversed=True)
    kernel_load_start_hook: Hook | None = HookChain()
    kernel_load_end_hook: Hook | None = HookChain(reversed=True)
    jit_cache_hook: Hook | None = None  # before a variant is made; if it returns true, none is
    jit_post_compile_hook: Hook | None = None
    add_stages_inspection_hook = Refused(None, "treadle does not have Triton's stages of compilation")


class Cache(Group):
    dir = Variable("TREADLE_CACHE_DIR", _cache_folder)
    is_named = Variable("TREADLE_CACHE_DIR", bool)
    megabytes = Variable("TREADLE_CACHE_MB", lambda text: _amount(text, 1024))


class Compilation(Group):
    always_compile = Variable("TRITON_ALWAYS_COMPILE", is_on)
    instrumentation_mode = Refused("", "treadle does not instrument code, but its simulator checks it")
    fpsan_homomorphic_casts = Refused(False, "treadle does not have fpsan's arithmetic")
    listener: Hook | None = None  # after each variant is compiled or read from the disk
    workers = Variable("TREADLE_WORKERS", _worker_count)


class Autotuning(Group):
    print = Variable("TRITON_PRINT_AUTOTUNING", is_on)
    cache = Variable("TRITON_CACHE_AUTOTUNING", is_on)
    check_configs = Variable("TREADLE_CHECK_CONFIGS", is_on)  # on the CPU, run every configuration and compare


class Language(Group):
    fp32_default = Variable("TRITON_F32_DEFAULT", lambda text: text or None)
    default_fp_fusion = Variable("TRITON_DEFAULT_FP_FUSION", lambda text: is_on(text or "1"))
    force_disable_fp_fusion = Variable("TRITON_FORCE_DISABLE_FP_FUSION", is_on)


class Vendor(Group):
    """Libraries set these for Triton's back ends. The two switches choose among instructions, as the planner does."""

    libdevice_path = Variable("TRITON_LIBDEVICE_PATH", lambda text: text or None)  # torch sets it, for eager's bits
    use_async_copy = use_buffer_ops = False


runtime = Runtime()
cache = Cache()
compilation = Compilation()
autotuning = Autotuning()
language = Language()
nvidia = Vendor()
amd = Vendor()
