"""Cache modifiers and eviction policies in PTX.

    tl.load(p, eviction_policy="evict_last")
    ld.global.L1::evict_last.L2::cache_hint.b32 %r1, [%d1], %evict_last;

L1 is told by a qualifier, and L2 by an operand. That is a register named as the policy, which the kernel sets first.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir import Attributes
from treadle.ir.attributes import only
from treadle.targets.nvidia import assembler

_POLICIES = ("evict_first", "evict_last")


class Hint(NamedTuple):
    """What an instruction's name ends with, and what its operands end with."""

    qualifiers: str = ""
    operand: str = ""


def attributes(attrs: Attributes) -> Attributes:
    """Those of a tile's access that each thread's access needs."""
    return only(attrs, "cache", "eviction")


def of_second_level(attrs: Attributes) -> Hint:
    """All that TMA takes."""
    policy = attrs.get("eviction")
    return Hint(".L2::cache_hint", f", %{policy}") if policy else Hint()


def of_access(attrs: Attributes) -> Hint:
    """Of `ld` and `st`. PTX allows a volatile access no hint, and a modifier no policy for L1 beside it."""
    if attrs.get("volatile"):
        return Hint()
    first_level = attrs.get("cache") or (f".L1::{attrs['eviction']}" if attrs.get("eviction") else "")
    qualifiers, operand = of_second_level(attrs)
    return Hint(first_level + qualifiers, operand)


def of_copy(attrs: Attributes, size: int) -> Hint:
    """Of `cp.async`, with its state spaces. Only a copy of 16 bytes can bypass L1."""
    level = ".cg" if size == 16 and attrs.get("cache") != ".ca" else ".ca"
    # An older ptxas may leave the policy's register unset, and the copy then stops as an illegal instruction.
    qualifiers, operand = of_second_level(attrs) if assembler.release() >= (13, 4) else Hint()
    return Hint(f"{level}.shared.global{qualifiers}", operand)


def policies_for(code: str) -> list[str]:
    """The lines that set the registers which `code` reads."""
    return [
        f".reg .b64 %{policy}; createpolicy.fractional.L2::{policy}.b64 %{policy}, 1.0;"
        for policy in _POLICIES
        if f"%{policy}" in code
    ]
