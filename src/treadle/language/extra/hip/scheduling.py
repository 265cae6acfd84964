"""Directives for the order of instructions on AMD's GPUs. They never change a result, and other targets ignore them."""

from __future__ import annotations

from typing import Any, Unpack

from treadle.errors import CompilationError
from treadle.ir import Attributes
from treadle.language import checks
from treadle.language.trace import current, operation

_ALL_CLASSES = 0x7FF


def _mask(mask: Any) -> int:
    number = checks.integer(mask, "the mask")
    if not 0 <= number <= _ALL_CLASSES:
        raise CompilationError(f"the mask {number:#x} has bits that name no class of instructions: they end at 0x400")
    return number


def _direct(**attrs: Unpack[Attributes]) -> None:
    if current().backend.backend == "hip":
        current().op("directive", **attrs)


@operation
def sched_barrier(mask: int = 0) -> None:
    """Only instructions of the classes in `mask` may cross this point.

    The classes are ALU 0x1, VALU 0x2, SALU 0x4, MFMA 0x8, VMEM 0x10, VMEM read 0x20, VMEM write 0x40, DS 0x80,
    DS read 0x100, DS write 0x200 and TRANS 0x400.
    """
    _direct(kind="sched_barrier", mask=_mask(mask))


@operation
def sched_group_barrier(mask: int, size: int, sync_id: int = 0) -> None:
    """A group of up to `size` instructions of those classes, from above. Groups with one `sync_id` run in order."""
    count = checks.integer(size, "`size`")
    if not 0 <= count < 2**31:
        raise CompilationError(f"the size of a group must be from 0 to {2**31 - 1}, not {count}")
    _direct(kind="sched_group_barrier", mask=_mask(mask), size=count, pipeline=checks.integer(sync_id, "`sync_id`"))


@operation
def iglp_opt(strategy: int = 0) -> None:
    """Order this block by a strategy. The only one is 0, for small GEMMs: two LDS accesses before each MFMA."""
    if checks.integer(strategy, "the strategy") != 0:
        raise CompilationError(
            'the only strategy is 0; for loops with chained dots, launch with schedule_hint="attention"'
        )
    _direct(kind="iglp_opt")
