"""What one instruction of a warp asks of a processor's units, in cycles of the whole processor.

An SM starts four instructions a cycle, and a compute unit one vector instruction. Both move 128 bytes of shared memory
a cycle. PTX is not yet the chip's own code, so its moves count for nothing, and what ptxas expands counts for more.
"""

from __future__ import annotations

import re
from functools import cache

from treadle.explain.model import Line

ISSUE, SPECIAL, SHARED = "instructions", "special functions", "shared memory"
STARTS = {"PTX": 4, "AMDGCN": 1}  # instructions in a cycle
_SHARED_BYTES = 128

# How many of the chip's instructions, for the first pattern that matches.
_PTX_COUNTS = (
    (r"mov|ld\.param|cvta|(neg|abs)\..*f32|cvt\.[su]\d+\.[su]\d+", 0),
    (r"(div|rem)\.[su]|(div|sqrt|rcp).*f64", 20),
    (r"(div|sqrt|rcp)\.rn", 8),
    (r"div\.full", 8),
    (r"ex2\.approx\.f32", 4),
    (r"div\.|.*\.f64|(add|sub|shl|shr|setp|mul\.lo).*\.[sub]64", 2),
)


def demands_of(dialect: str, line: Line) -> dict[str, float]:
    if line.mnemonic == "div.full.f32" and line.text.rpartition(" ")[2].startswith("0f"):
        return _demands(dialect, "mul.f32", "float")  # ptxas multiplies by the constant's reciprocal
    return _demands(dialect, line.mnemonic, line.kind)


@cache
def _demands(dialect: str, mnemonic: str, kind: str) -> dict[str, float]:
    if dialect == "PTX":
        count = next((count for pattern, count in _PTX_COUNTS if re.match(pattern, mnemonic)), 1)
        demands = {ISSUE: count / STARTS[dialect], SPECIAL: 2.0 * (kind == "special")}  # 16 lanes a cycle
        if kind == "shared":
            demands[SHARED] = max(32 * shared_bytes_of(mnemonic) / _SHARED_BYTES, 1)
        return demands
    if mnemonic.startswith("s_"):  # the scalar unit works beside the others
        return {}
    demands = {ISSUE: 4.0 if kind == "special" else 1.0}  # those hold the vector unit for four passes
    if kind == "shared":
        demands[SHARED] = 64 * max(shared_bytes_of(mnemonic), 4) / _SHARED_BYTES
    return demands


def shared_bytes_of(mnemonic: str) -> int:
    """That one lane moves."""
    if matrices := re.search(r"matrix.*\.x(\d)", mnemonic):
        return 4 * int(matrices[1])
    bits = re.search(r"[._][bfisu](8|16|32|64|96|128)(?![0-9])", mnemonic)
    parts = re.search(r"\.v(\d)|(?:read|write)(2)", mnemonic)
    return (int(bits[1]) // 8 if bits else 4) * (int(parts[1] or parts[2]) if parts else 1)
