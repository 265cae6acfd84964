"""Loads and stores that order memory between programs. Each is an atomic exchange, which orders at least as much."""

from __future__ import annotations

from typing import Any

from treadle.language import access, checks
from treadle.language.extra.clock import nanoseconds
from treadle.language.source import KernelSource
from treadle.language.trace import current, method
from treadle.language.values import tensor


@method
def atomic_load(pointer: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> tensor:
    """Read elements of 16 bits or more. `sem` is "acquire" or "relaxed"."""
    return access.atomic("cas", pointer, (0, 0), mask, checks.choice(sem, "`sem`", "acquire", "relaxed"), scope)


@method
def atomic_store(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> None:
    """Write elements of 32 bits or more. `sem` is "release" or "relaxed"."""
    access.atomic("xchg", pointer, (val,), mask, checks.choice(sem, "`sem`", "release", "relaxed"), scope)


@KernelSource
def _poll(pointer: Any, expected: Any, sem: Any, scope: Any, timeout: Any) -> Any:
    deadline = None if timeout is None else nanoseconds() + timeout
    seen: Any = atomic_load(pointer, None, sem, scope) == expected
    while seen.min() == 0 and (deadline is None or nanoseconds() < deadline):
        seen = seen | (atomic_load(pointer, ~seen, sem, scope) == expected)
    return seen


@method
def atomic_poll(pointer: Any, expected_value: Any, sem: Any = None, scope: Any = None, timeout_ns: Any = None) -> Any:
    """Wait until each element has held `expected_value`, or the time is up. Returns which of them have."""
    if not access.pointee(pointer).is_int():
        raise checks.expected("what is polled", "a pointer to integers", pointer)
    return current().call(_poll, [pointer, expected_value, sem, scope, timeout_ns], {})
