"""Checks of the AMD target on the yardstick. No GPU is needed.

python benchmarks/amd.py order                     how much of the asked order the assembly has
python benchmarks/amd.py check [CHIP...]           simulates every case under every hint
python benchmarks/amd.py objects [CHIP...]         holds each code object against lld's, and has comgr read it
python benchmarks/amd.py solver                    the time that the greedy solver takes
"""

import os
import random
import re
import sys
import time
from pathlib import Path
from unittest import mock

from treadle.abi.hints import HINTS
from treadle.abi.options import Options
from treadle.targets.amd.ordering import groups, recipes, solver
from treadle.targets.amd.timing import TIMINGS

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/amdsim")]

TILES = {
    "256x128x64/8": {"BM": 256, "BN": 128, "BK": 64, "num_warps": 8},
    "128x128x64/4": {"BM": 128, "BN": 128, "BK": 64, "num_warps": 4},
    "256x256x64/8": {"BM": 256, "BN": 256, "BK": 64, "num_warps": 8},
}


def compiled(case, chip, **options):
    """The binary alone: nothing is simulated."""
    os.environ["TREADLE_TARGET"] = chip
    with mock.patch("treadle.simulator.simulate"):
        return case.launch(**case.config | options).binary


def order():
    import torch
    from yardstick_cases import CASES, matmul

    cases = {name: matmul(256, 256, 320, tile, "cpu", torch.float16) for name, tile in TILES.items()}
    cases["attention-d128"] = CASES["attention-d128"]("cpu")
    print(f"| Tile / waves | {' | '.join(TIMINGS)} |\n|-|{'-|' * len(TIMINGS)}")
    for name, case in cases.items():
        cells = []
        for chip in TIMINGS:
            binary = compiled(case, chip, schedule_hint="local-prefetch" if name in TILES else "attention")
            (in_place,) = (decision.choice for decision in binary.decisions if decision.topic == "order")
            spills = f", spills {binary.spills} bytes" if binary.spills else ""
            cells.append(f"{re.search(r'[0-9]+ of [0-9]+', in_place)[0]}, {binary.registers}{spills}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def check(*chips):
    """Without a dot, a kernel's code is the same under every hint."""
    from yardstick_cases import CASES

    for chip in chips or TIMINGS:
        os.environ["TREADLE_TARGET"], count = chip, 0
        for make in CASES.values():
            case = make("cpu")
            has_dots = "v_mfma" in case.check().asm["amdgcn"]
            others = [case.check(schedule_hint=hint) for hint in HINTS if hint != "auto" and has_dots]
            count += 1 + len(others)
        print(f"{chip}: {len(CASES)} cases are right, in {count} launches", flush=True)


def objects(*chips):
    from test_amd_linker import assert_comgr_reads, assert_like_llds
    from yardstick_cases import CASES

    for chip in chips or TIMINGS:
        for make in CASES.values():
            binary = compiled(make("cpu"), chip)
            assert_like_llds(binary.image, binary.assembly, chip)
            assert_comgr_reads(binary)
        print(f"{chip}: {len(CASES)} code objects are like lld's, and comgr reads them", flush=True)


def time_solver():
    """A matmul's loop: 16 chains of MFMAs on fragments that are read, with arithmetic that prepares the reads."""
    generator, classes, predecessors = random.Random(0), [], []

    def add(kind, count, sources):
        start = len(classes)
        for _ in range(count):
            predecessors.append(sources(len(classes) - start))
            classes.append(kind)
        return range(start, len(classes))

    arithmetic = add(groups.VALU, 400, lambda at: [generator.randrange(at)] if at else [])
    reads = add(groups.DS_READ, 400, lambda _: [generator.choice(arithmetic)])
    add(groups.MFMA, 1000, lambda at: [*generator.sample(reads[: 2 + at // 2], 2), *[len(classes) - 16] * (at >= 16)])
    writes = add(groups.DS_WRITE, 100, lambda _: list(reads))
    add(groups.VMEM_READ, 100, lambda at: [writes[at], generator.choice(arithmetic)])
    prefetch = recipes.local_prefetch(1000, [recipes.Operand(100, 100, 0, 1, 400)], ready=1000)
    for name, pipeline in ("local-prefetch", prefetch), ("small-gemm", recipes.small_gemm(1000)):
        start = time.process_time()
        cost = solver.solve(solver.Problem(predecessors, classes, [pipeline]), Options(solver_cutoff=0)).cost
        seconds = time.process_time() - start
        print(f"{name}: {len(classes)} instructions, {len(pipeline)} groups, cost {cost}, {seconds:.2f} s")


if __name__ == "__main__":
    commands = {"check": check, "order": order, "objects": objects, "solver": time_solver}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
