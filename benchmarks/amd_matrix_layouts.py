"""Holds the simulator's MFMAs, and the machine table's cycles, against AMD's matrix instruction calculator.

`python benchmarks/amd_matrix_layouts.py DIRECTORY`, with a checkout of ROCm/amd_matrix_instruction_calculator.
"""

import re
import sys
from functools import partial
from pathlib import Path

from treadle.targets.amd.timing import TIMINGS, parse_mfma

TYPES = {"fp16": "f16", "fp32": "f32", "fp64": "f64", "int8": "i8", "int32": "i32", "amd_fp8": "fp8", "amd_bf8": "bf8"}


def place(calculation, bits, matrix, block, row, column):
    i, j, k = {"a": (row, 0, column), "b": (0, column, row)}.get(matrix, (row, column, 0))
    _, register, (lane,) = calculation._get_reg_lanes(matrix, i, j, k, block, 0, 0, 0, 0)
    number, low = re.fullmatch(r"v(?:\[\d+:)?(\d+)\]?(?:\.\[\d+:(\d+)\])?", register).groups()
    return lane, (32 * int(number) + int(low or 0)) // bits[matrix]


if __name__ == "__main__":
    sys.path[:0] = sys.argv[1], str(Path(__file__).parents[1] / "tests/amdsim")
    import matrix_calculator
    from mfma_probe import multiplies

    for chip, generation in (("gfx90a", "cdna2"), ("gfx942", "cdna3")):
        dense = {name: facts for name, facts in matrix_calculator.dict_insts[generation].items() if not facts["sparse"]}
        wrong, timed = [], 0
        for name, facts in dense.items():
            types = [facts[key] for key in ("in_type", "in_type_src1", "out_type", "out_type")]
            bits = {m: matrix_calculator.dict_math_types[type]["size"] for m, type in zip("abcd", types, strict=True)}
            rule = partial(place, matrix_calculator.InstCalcGfx9(generation, facts, 64), bits)
            shape = facts["blocks"], facts["m"], facts["k"]
            if not multiplies(chip, name, [TYPES.get(type, type) for type in types[:3]], shape, rule):
                wrong.append(f"the layout of {name}")
            if facts["blocks"] == 1:
                timed, timing = timed + 1, TIMINGS[chip]
                shares_alu = parse_mfma(name)[0] not in timing.exclusive
                if (timing.mfma_cycles(name), shares_alu) != (facts["cycles"], facts["coexec"]):
                    wrong.append(f"the timing of {name}")
        print(f"{chip}: {len(dense)} layouts and {timed} timings; wrong: {', '.join(wrong) or 'none'}")
