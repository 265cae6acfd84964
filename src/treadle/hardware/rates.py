"""The peak rates of one well-known card for each architecture, as its maker states them."""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir import DType


class Card(NamedTuple):
    name: str
    processors: int
    gigahertz: float
    gigabytes_per_second: float  # of its memory
    matrix_operations: int  # in a cycle of one processor, on 16-bit floats; a multiply-add is two

    def matrix_rate(self, operand: DType, is_rounded: bool) -> float:
        """Operations a cycle. `is_rounded` says that an f32 is taken as a tf32."""
        if operand.bits == 64 or (operand.bits == 32 and not is_rounded):
            return min(self.matrix_operations / 4, 256)
        return self.matrix_operations * 16 / operand.bits


_NVIDIA = {
    80: Card("A100 SXM", 108, 1.41, 2039, 2048),
    86: Card("RTX 3090", 82, 1.70, 936, 512),
    89: Card("RTX 4090", 128, 2.52, 1008, 512),
    90: Card("H100 SXM", 132, 1.83, 3350, 4096),
    100: Card("B200", 148, 1.86, 8000, 8192),
    120: Card("RTX 5090", 170, 2.41, 1792, 512),
}
_AMD = {
    "gfx90a": Card("MI250X (one die)", 110, 1.7, 1638, 1024),
    "gfx942": Card("MI300X", 304, 2.1, 5300, 2048),
    "gfx950": Card("MI355X", 256, 2.4, 8000, 4096),
}


def card_for(target: str) -> Card:
    """A chip that is not listed gets the latest before it."""
    if target in _AMD:
        return _AMD[target]
    capability = int(target.removeprefix("sm"))
    return _NVIDIA[max(number for number in _NVIDIA if number <= capability)]
