"""Sets the cycle model of CDNA loops beside llvm-mca: `python benchmarks/amd_cycle_model.py CHIP FILE.s...`.

Needs `llvm-mca-22`. It knows one wave and no shared bandwidth, so the model is run for one wave too.
"""

import math
import re
import subprocess
import sys
from itertools import combinations
from pathlib import Path
from statistics import median

from treadle.targets.amd.cycles import model_loops

TRIPS = 20
MCA_SECONDS = 5  # it needs a tenth of that, but never ends on some loops


def mca_cycles(instructions, chip):
    """For one trip, in shader clocks. llvm-mca charges a barrier 500 of its cycles and `s_nop N` only one."""
    lines = []
    for text in instructions:
        if text.startswith("s_nop"):
            lines += ["s_nop 0"] * (int(text.split()[1], 0) + 1)
        elif re.match("v_mad_[iu]64", text):  # it can hang on an instruction of two micro-ops
            lines += ["s_nop 0"] * 2
        else:
            lines.append("s_nop 0" if re.match("s_barrier|s_c?branch", text) else text)
    command = ["llvm-mca-22", "-mtriple=amdgcn", f"-mcpu={chip}", "-all-views=0", "-summary-view"]
    text = "\n".join(lines)

    def total(trips):
        report = subprocess.check_output([*command, f"-iterations={trips}"], input=text, text=True, timeout=MCA_SECONDS)
        return int(re.search(r"Total Cycles: +(\d+)", report)[1])

    try:
        return round(4 * (total(TRIPS + 2) - total(2)) / TRIPS)
    except subprocess.TimeoutExpired:
        return math.nan


if __name__ == "__main__":
    chip, *files = sys.argv[1:]
    pairs = []
    print(f"{'instructions':>12} {'MFMA':>6} {'model':>6} {'mca':>6}  loop")
    for file in files:
        for loop in model_loops(Path(file).read_text(), chip, waves=1):
            pairs.append((loop.cycles, mca_cycles(loop.instructions, chip)))
            figures = " ".join(f"{figure:>6}" for figure in (loop.matrix_cycles, *pairs[-1]))
            print(f"{len(loop.instructions):>12} {figures}  {Path(file).name} {loop.label}")
    ratios = [model / mca for model, mca in pairs]
    alike = [(a[0] - b[0]) * (a[1] - b[1]) >= 0 for a, b in combinations(pairs, 2)]
    print(f"model / mca: median {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")
    print(f"{sum(alike)} of {len(alike)} pairs of loops are ranked alike")
