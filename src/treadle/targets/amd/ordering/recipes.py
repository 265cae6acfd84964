"""The orders that follow from a loop's counts alone.

One trip through a matmul's loop loads tiles from global memory, writes the tiles of the trip before to the LDS, reads
fragments from the LDS, and multiplies. `local_prefetch` deals the MFMAs out between the accesses, so that the matrix
core works while each of those issues. Take 128 MFMAs, 8 loads, 8 writes, and 24 reads of which an MFMA hides one:

    barrier, 8 x [write 1, MFMA 1, load 1, MFMA 12], barrier, 24 x [read 1, MFMA 1]

The reads take 24 MFMAs. That leaves 104, which is 13 for each load and the write that frees its registers.
"""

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


def local_prefetch(mfmas: int, operands: Sequence[Operand], ready: int = 0, tight: bool = False) -> list[Group]:
    """Every instruction is in exactly one group. A barrier comes before the writes, and one after the loads.

    `ready` counts the MFMAs that need no late read, and `tight` says that registers are short.
    """
    ahead: list[Group] = []
    late: list[Group] = []
    for operand in operands:
        ahead += _clusters(operand.reads, operand.rate)
        late += _clusters(operand.late_reads, operand.rate)
    if late:
        groups = _with_part_of_k(mfmas, operands, ahead, late, ready, tight)
    else:
        groups = _with_all_of_k(mfmas, operands, ahead)
    return [group for group in groups if group.size]


def ping_pong(mfmas: int, operands: Sequence[Operand], ready: int) -> list[Group]:
    """Accesses and MFMAs keep apart, since another wave does the one while this does the other."""
    loads, writes, ahead, _, late = map(sum, zip(*operands, strict=True))
    first = ready if late else 0
    refill = _refill(operands, 0)
    if writes:  # a barrier stands on each side of them
        second, third = (Group(MFMA, share) for share in _shares(mfmas - first, 2))
        rest = [second, *refill, third]
    else:
        rest = [Group(MFMA, mfmas - first), Group(VMEM_READ, loads)]
    groups = [Group(MFMA, first), Group(DS_READ, late), *rest, Group(DS_READ, ahead)]
    return [group for group in groups if group.size]


def small_gemm(mfmas: int) -> list[Group]:
    return [Group(DS, 2), Group(MFMA, 1)] * (3 * mfmas)


def _with_all_of_k(mfmas: int, operands: Sequence[Operand], ahead: list[Group]) -> list[Group]:
    """All fragments were read a trip ahead. Each cluster of reads takes one MFMA, and the loads share the rest."""
    among_reads = min(len(ahead), mfmas)
    return _refill(operands, mfmas - among_reads) + _with_mfmas(ahead, among_reads)


def _with_part_of_k(
    mfmas: int, operands: Sequence[Operand], ahead: list[Group], late: list[Group], ready: int, tight: bool
) -> list[Group]:
    """The trip has three parts: the late reads, the refill, and the reads for the next trip.

    No barrier waits for the last reads, so they may be spread out, and each access to the LDS gets an equal share of
    the MFMAs. Where registers are `tight`, reads come later, when more of the fragments before them are dead.
    """
    writes = sum(operand.writes for operand in operands)
    loads = sum(operand.loads for operand in operands)
    accesses = len(late) + writes + len(ahead) + 2 * _BEFORE_BARRIER
    first_accesses = len(late) + _BEFORE_BARRIER
    in_first = mfmas * first_accesses // accesses
    in_last = mfmas * len(ahead) // accesses
    if tight:
        in_first = mfmas // 2
        in_last //= 2
    in_first = min(in_first, ready)
    in_refill = mfmas - in_first - in_last
    before_first_barrier = (in_first * _BEFORE_BARRIER + first_accesses - 1) // first_accesses
    # With so few, no MFMA would follow the last write, unless one is kept back.
    before_second_barrier = 1 if 0 < in_refill <= loads else 0
    return [
        *_with_mfmas(late, in_first - before_first_barrier),
        Group(MFMA, before_first_barrier),
        *_refill(operands, in_refill - before_second_barrier),
        Group(MFMA, before_second_barrier),
        *_with_mfmas(ahead, in_last),
    ]


def _refill(operands: Sequence[Operand], mfmas: int) -> list[Group]:
    """Each load follows the writes that free its registers, and has an equal share of the MFMAs."""
    steps = []  # the writes of each, and its loads: one or none
    for operand in operands:
        if operand.loads:
            steps += [(writes, 1) for writes in _shares(operand.writes, operand.loads)]
        elif operand.writes:
            steps.append((operand.writes, 0))
    if not steps:
        return [Group(MFMA, mfmas)]
    groups = []
    for (writes, loads), share in zip(steps, _shares(mfmas, len(steps)), strict=True):
        among_writes = min(share, writes)
        groups += _with_mfmas([Group(DS_WRITE, 1)] * writes, among_writes)
        groups += [Group(VMEM_READ, loads), Group(MFMA, share - among_writes)]
    return groups


def _clusters(reads: int, rate: int) -> list[Group]:
    """As many reads in each as one MFMA hides."""
    return [Group(DS_READ, min(rate, reads - start)) for start in range(0, reads, rate)]


def _with_mfmas(groups: Sequence[Group], mfmas: int) -> list[Group]:
    """Each of `groups`, followed by its share."""
    if not groups:
        return [Group(MFMA, mfmas)]
    result = []
    for group, share in zip(groups, _shares(mfmas, len(groups)), strict=True):
        result += [group, Group(MFMA, share)]
    return result


def _shares(total: int, parts: int) -> list[int]:
    """The first parts get the remainder: 7 in 3 parts is [3, 2, 2]."""
    share, remainder = divmod(total, parts)
    return [share + 1] * remainder + [share] * (parts - remainder)
