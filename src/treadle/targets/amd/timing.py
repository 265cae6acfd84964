"""The machine table: what instructions cost on each generation of CDNA, in shader clocks on one SIMD.

The scheduling recipes and the cycle model share it. The MFMA figures for CDNA2 and CDNA3 are those of AMD's matrix
instruction calculator, and those for CDNA4 are from LLVM's scheduling model. Which instructions cannot run
beside an MFMA is from LLVM's `isNeverCoissue`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from treadle.hardware.amd import LDS_BANKS

_MFMA = re.compile(r"mfma[._](?:scale[._])?[fi]\d+[._](\d+)x\d+x(\d+)[._]?(f8f6f4|xf32|bf16|[bf][fp]8|f\d\d|i8)")
_NARROW = re.compile(r"cbsz:[234] blgp:[234]|v4i32\.v4i32")  # both formats of an `f8f6f4` MFMA are under 8 bits


@dataclass(frozen=True)
class Timing:
    generation: str
    # By the inputs' type, then by the side of the square result and K. "fp8" stands for every pair of 8-bit floats.
    mfmas: Mapping[str, Mapping[tuple[int, int], int]]
    exclusive: frozenset[str]  # inputs whose MFMAs keep the vector ALU busy for all their cycles
    lds_banks: int = LDS_BANKS["gfx942"]
    mfma_issue: int = 4
    mfma_start: int = 4  # for which any MFMA keeps the vector ALU from other instructions
    shares_packed_unit: bool = True  # whether packed f32 arithmetic and `v_dot` wait until no MFMA runs
    lds_paths: int = 2
    issue: int = 4  # of any other instruction
    transcendental: int = 16
    cache_bytes: int = 64  # that the vector cache moves in a cycle, for all four SIMDs
    # Latencies, which only the cycle model uses. Memory's is LLVM's figure, about that of a hit in L2.
    lds_latency: int = 64
    scalar_latency: int = 64
    memory_latency: int = 320

    def mfma_cycles(self, name: str) -> int:
        """How long an MFMA holds the matrix core. `name` is its assembly, or its LLVM intrinsic."""
        inputs, side, k = parse_mfma(name)
        return self.mfmas[inputs][side, k]

    def idle_alu_cycles(self, name: str) -> int:
        """For how long other vector instructions can run beside an MFMA."""
        inputs, _, _ = parse_mfma(name)
        return 0 if inputs in self.exclusive else self.mfma_cycles(name) - self.mfma_start

    def lds_read_issue(self, width: int) -> int:
        """For a read of `width` bytes in each lane."""
        return 8 if width >= 16 else 4

    def reads_per_mfma(self, name: str, width: int) -> int:
        """How many LDS reads of `width` bytes one MFMA hides."""
        idle = self.mfma_cycles(name) - self.mfma_issue
        return math.ceil(idle / (self.lds_paths * self.lds_read_issue(width)))


def parse_mfma(name: str) -> tuple[str, int, int]:
    """The inputs' type, the result's side and K, of an MFMA with one block."""
    found = _MFMA.search(name)
    if found is None:
        raise KeyError(name)
    side, k, inputs = found.groups()
    if inputs == "bf8":
        inputs = "fp8"
    if inputs == "f8f6f4" and _NARROW.search(name):
        inputs = "f6f4"
    return inputs, int(side), int(k)


def _pair(k: int, cycles: int) -> dict[tuple[int, int], int]:
    """A 16x16 MFMA, and the 32x32 one that takes half its K in twice its time."""
    return {(16, k): cycles, (32, k // 2): 2 * cycles}


CDNA2 = Timing(
    "CDNA2",
    {
        "f16": _pair(16, 32),
        "bf16": _pair(16, 32) | _pair(8, 32),
        "i8": _pair(16, 32),
        "f32": _pair(4, 32),
        "f64": {(16, 4): 32},
    },
    frozenset({"f64"}),
    shares_packed_unit=False,
)
CDNA3 = Timing(
    "CDNA3",
    {
        "f16": _pair(16, 16),
        "bf16": _pair(16, 16),
        "fp8": _pair(32, 16),
        "i8": _pair(32, 16),
        "xf32": _pair(8, 16),
        "f32": _pair(4, 32),
        "f64": {(16, 4): 32},
    },
    frozenset({"f32", "f64"}),
)
CDNA4 = Timing(
    "CDNA4",
    {
        "f16": _pair(16, 16) | _pair(32, 16),
        "bf16": _pair(16, 16) | _pair(32, 16),
        "fp8": _pair(32, 16),
        "f8f6f4": _pair(128, 32),
        "f6f4": _pair(128, 16),
        "i8": _pair(32, 16) | _pair(64, 16),
        "f32": _pair(4, 32),
        "f64": {(16, 4): 64},
    },
    frozenset({"f32", "f64"}),
    lds_banks=LDS_BANKS["gfx950"],
    mfma_start=8,
    transcendental=8,
)
TIMINGS = {"gfx90a": CDNA2, "gfx942": CDNA3, "gfx950": CDNA4}
