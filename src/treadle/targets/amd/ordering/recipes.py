"""The orders that follow from a loop's counts alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.targets.amd.ordering.groups import DS, DS_READ, DS_WRITE, MFMA, VMEM_READ, Group

_BEFORE_BARRIER = 2  # what the wait for the LDS before a barrier is worth, in accesses


class Operand(NamedTuple):
    """The instructions that one trip spends on a tile."""

    loads: int
    writes: int
    reads: int  # for the next trip
    rate: int  # of reads that one MFMA hides
    late_reads: int = 0  # for this trip


def _shares(total: int, parts: int) -> list[int]:
    """The first parts get the remainder."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def _clusters(reads: int, rate: int) -> list[Group]:
    return [Group(DS_READ, min(rate, reads - start)) for start in range(0, reads, rate)]


def _with_mfmas(groups: Sequence[Group], mfmas: int) -> list[Group]:
    """Each of `groups`, followed by its share."""
    shares = zip(groups, _shares(mfmas, len(groups)), strict=True)
    return [part for group, share in shares for part in (group, Group(MFMA, share))] or [Group(MFMA, mfmas)]


def _refill(operands: Sequence[Operand], mfmas: int) -> list[Group]:
    """Each load follows the writes that free its registers, and has an equal share of the MFMAs."""
    turns = [
        (writes, min(operand.loads, 1))
        for operand in operands
        for writes in _shares(operand.writes, operand.loads or min(operand.writes, 1))
    ]
    groups = []
    for (writes, loads), share in zip(turns, _shares(mfmas, len(turns)), strict=True):
        groups += _with_mfmas([Group(DS_WRITE, 1)] * writes, min(share, writes))
        groups += [Group(VMEM_READ, loads), Group(MFMA, max(share - writes, 0))]
    return groups or [Group(MFMA, mfmas)]


def local_prefetch(mfmas: int, operands: Sequence[Operand], ready: int = 0, tight: bool = False) -> list[Group]:
    """Every instruction is in exactly one group. A barrier comes before the writes, and one after the loads.

    With all of K prefetched, each cluster of reads takes one MFMA, and the loads share the others. With a part of
    it, the late reads go first, among those MFMAs that are `ready` without them. No barrier then waits for the last
    reads, so they may be spread out, and each access to the LDS gets an equal share. Where registers are
    `tight`, reads come later, when more of the fragments before them have had their last use.
    """
    ahead = [cluster for operand in operands for cluster in _clusters(operand.reads, operand.rate)]
    late = [cluster for operand in operands for cluster in _clusters(operand.late_reads, operand.rate)]
    if not late:
        last = min(len(ahead), mfmas)
        groups = _refill(operands, mfmas - last) + _with_mfmas(ahead, last)
    else:
        accesses = len(late) + sum(operand.writes for operand in operands) + len(ahead) + 2 * _BEFORE_BARRIER
        first = min(mfmas // 2 if tight else mfmas * (len(late) + _BEFORE_BARRIER) // accesses, ready)
        waiting = -(-first * _BEFORE_BARRIER // (len(late) + _BEFORE_BARRIER))
        last = mfmas * len(ahead) // accesses // (1 + tight)
        groups = [*_with_mfmas(late, first - waiting), Group(MFMA, waiting)]
        middle = mfmas - first - last
        loads = sum(operand.loads for operand in operands)
        draining = int(0 < middle <= loads)  # or no MFMA would follow the last write
        groups += [*_refill(operands, middle - draining), Group(MFMA, draining), *_with_mfmas(ahead, last)]
    return [group for group in groups if group.size]


def small_gemm(mfmas: int) -> list[Group]:
    return [Group(DS, 2), Group(MFMA, 1)] * (3 * mfmas)
