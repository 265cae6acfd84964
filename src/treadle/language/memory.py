"""The operations on global memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.errors import CompilationError
from treadle.ir import Attributes
from treadle.language import access, checks
from treadle.language.trace import current, method, operation
from treadle.language.values import tensor
from treadle.language.windows import block_pointer


def _policies(cache_modifier: Any, caches: tuple[str, ...], eviction_policy: Any) -> Attributes:
    """The op's attributes, of which the defaults are left out."""
    cache = checks.choice(cache_modifier, "`cache_modifier`", "", *caches)
    eviction = checks.choice(eviction_policy, "`eviction_policy`", "evict_normal", "evict_first", "evict_last")
    attrs: Attributes = {"cache": cache} if cache else {}
    if eviction != "evict_normal":
        attrs["eviction"] = eviction
    return attrs


def _check_kind(pointer: Any, masked: bool, bounded: bool) -> None:
    if isinstance(pointer, block_pointer) and masked:
        raise CompilationError("a block pointer takes `boundary_check`, not `mask` or `other`")
    if not isinstance(pointer, block_pointer) and bounded:
        raise CompilationError("`boundary_check` and `padding_option` are for block pointers: use a mask")


@operation
def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> tensor:
    """Read through a pointer, a tile of pointers or a block pointer. Where `mask` is false: `other`, or 0."""
    attrs = _policies(cache_modifier, (".ca", ".cg", ".cs", ".cv"), eviction_policy)
    if checks.flag(volatile, "`volatile`"):
        attrs["volatile"] = True
    _check_kind(pointer, mask is not None or other is not None, bool(boundary_check or padding_option))
    if isinstance(pointer, block_pointer):
        return pointer.read(boundary_check, padding_option, attrs)
    return access.read(pointer, mask, other, attrs)


@method
def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    """Write `value`, cast to the element type and broadcast to the pointers, where `mask` holds."""
    attrs = _policies(cache_modifier, (".wb", ".cg", ".cs", ".wt"), eviction_policy)
    _check_kind(pointer, mask is not None, bool(boundary_check))
    if isinstance(pointer, block_pointer):
        pointer.write(value, boundary_check, attrs)
    else:
        access.write(pointer, value, mask, attrs)


for _method in (load, store):
    setattr(block_pointer, _method.__name__, _method)


def _atomic(kind: str) -> Callable[..., tensor]:
    def function(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> tensor:
        """Update memory with `val` in one indivisible step for each element, and return the old values."""
        return access.atomic(kind, pointer, (val,), mask, sem, scope)

    function.__name__ = function.__qualname__ = f"atomic_{kind}"
    return method(function)


atomic_add, atomic_min, atomic_max, atomic_xchg = map(_atomic, ("add", "min", "max", "xchg"))
atomic_and, atomic_or, atomic_xor = map(_atomic, ("and", "or", "xor"))


@method
def atomic_cas(pointer: Any, cmp: Any, val: Any, sem: Any = None, scope: Any = None) -> tensor:
    """Write `val` where memory holds the bits of `cmp`, and return the old values."""
    return access.atomic("cas", pointer, (cmp, val), None, sem, scope)


@operation
def debug_barrier() -> None:
    """Make what each thread of this program has stored visible to the others."""
    current().op("barrier")
