"""Gives buffers their offsets. Those that never live at the same time may share bytes."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.memory.buffers import Buffer


def pack(buffers: Iterable[Buffer]) -> int:
    """First fit, the most aligned and then the largest first. Returns the bytes used."""
    placed: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: (-buffer.alignment, -buffer.bytes)):
        buffer.offset = 0
        for other in sorted(filter(buffer.meets, placed), key=lambda other: other.offset):
            if buffer.overlaps(other):
                buffer.offset = -(-(other.offset + other.bytes) // buffer.alignment) * buffer.alignment
        placed.append(buffer)
    return max((buffer.offset + buffer.bytes for buffer in placed), default=0)
