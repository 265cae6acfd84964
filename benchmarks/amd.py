"""The steady loops of the yardstick's dots on CDNA, beside Triton's. No GPU is needed, and all cycles are modelled.

python benchmarks/amd.py table [CHIP [CASE...]]    needs Triton 3.6 and llvm-mca-22
python benchmarks/amd.py order                     how much of the asked order the assembly has
python benchmarks/amd.py check [CHIP...]           simulates every case under every hint
python benchmarks/amd.py objects [CHIP...]         holds each code object against lld's, and has comgr read it
python benchmarks/amd.py solver                    the time that the greedy solver takes
"""

import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from amd_cycle_model import mca_cycles

from treadle.targets.amd import groups, recipes, solver
from treadle.targets.amd.cycles import model_loops
from treadle.targets.amd.hints import HINTS
from treadle.targets.amd.timing import TIMINGS

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/amdsim")]

LARGE = {"BM": 256, "BN": 128, "BK": 64, "num_warps": 8}
SQUARE = {"BM": 128, "BN": 128, "BK": 64, "num_warps": 4}
HUGE = {"BM": 256, "BN": 256, "BK": 64, "num_warps": 8}
LOOPS = {  # a case of the yardstick, and its tile where that is not the case's own
    "matmul 128x128x64/4": ("matmul", SQUARE),
    "matmul 256x128x64/8": ("matmul", LARGE),
    "matmul 256x256x64/8": ("matmul", HUGE),
    "matmul, B by column 128x128x64/4": ("matmul-weights-by-column", SQUARE),
    "matmul-ragged 128x128x64/4": ("matmul-ragged", SQUARE),
    "matmul-fp8 128x128x128/4": ("matmul-fp8", SQUARE | {"BK": 128}),
    "matmul-decode 16x64x128/4": ("matmul-decode", {}),
    "matmul-int4 16x64x128/4": ("matmul-int4", {"BN": 64}),
    "matmul-descriptors 128x128x64/4": ("matmul-descriptors", SQUARE),
    "swiglu 128x64x64/4": ("swiglu", {"BM": 128}),
    "attention-d128 128x64/4": ("attention-d128", {"num_warps": 4}),
    "attention-d128 128x64/8": ("attention-d128", {}),
    "attention-d64-causal 128x64/4": ("attention-d64-causal", {"num_warps": 4}),
    "attention-dkdv 32x64/4": ("attention-dkdv", {}),
}


def compiled(case, chip, **options):
    """The binary alone: nothing is simulated."""
    os.environ["TREADLE_TARGET"] = chip
    with mock.patch("treadle.simulator.simulate"):
        return case.launch(**case.config | options).binary


def figures(assembly, shared, chip, warps):
    loop = max(model_loops(assembly, chip, warps), key=lambda loop: (loop.matrix_cycles, -loop.line))
    registers, spills = (int(re.search(rf"\.vgpr_{name}: +(\d+)", assembly)[1]) for name in ("count", "spill_count"))
    return {
        "instructions": len(loop.instructions), "registers": registers, "spills": spills, "LDS": shared >> 10,
        "cycles": loop.cycles, "mca": mca_cycles(loop.instructions, chip), "floor": loop.matrix_cycles,
        "s_nop": sum(text.startswith("s_nop") for text in loop.instructions),
        "moves": sum(text.startswith(("v_mov", "v_accvgpr", "v_pk_mov")) for text in loop.instructions),
    }  # fmt: skip


def triton_figures(chip, *names):
    """Runs in a process of its own, where `triton` is Triton. Of its two MFMA sizes, each loop gets the faster."""
    import simulator_on_triton as harness
    import triton

    with mock.patch("treadle.install"):
        import yardstick_cases
    functions = {name: value for name, value in vars(yardstick_cases.kernels).items() if hasattr(value, "arg_names")}
    yardstick_cases.kernels = SimpleNamespace(**{name: harness.Simulated(f, chip) for name, f in functions.items()})
    harness.simulate, original = lambda binary, *_, **__: binary, triton.compile

    def attempt(name, tile, side):
        triton.compile = lambda *a, options, **k: original(*a, options=options | {"matrix_instr_nonkdim": side}, **k)
        case = yardstick_cases.CASES[name]("cpu")
        binary = case.launch(**case.config | tile)
        return figures(binary.assembly, binary.shared_bytes, chip, binary.threads // 64)

    best = {
        name: min((attempt(*LOOPS[name], side) for side in (0, 16)), key=lambda row: row["cycles"]) for name in names
    }
    print(json.dumps(best))


def table(chip="gfx942", *wanted):
    names = [name for name in LOOPS if not wanted or name.startswith(wanted)]
    child = subprocess.run(
        [sys.executable, __file__, "triton_figures", chip, *names], stdout=subprocess.PIPE, check=True
    )
    theirs = json.loads(child.stdout)
    from yardstick_cases import CASES

    columns = "instructions", "registers", "LDS", "floor", "cycles", "mca", "spills", "s_nop", "moves"
    print(f"Triton / none / auto\n| loop (tile/waves) | {' | '.join(columns)} |\n{'|-' * (len(columns) + 1)}|")
    for name in names:
        (case, tile), rows = LOOPS[name], [theirs[name]]
        for hint in "none", "auto":
            binary = compiled(CASES[case]("cpu"), chip, schedule_hint=hint, **tile)
            rows.append(figures(binary.assembly, binary.shared_bytes, chip, binary.threads // 64))
        cells = {column: " / ".join(str(row[column]) for row in rows) for column in columns}
        cells["floor"] = str(rows[-1]["floor"])
        print(f"| {name} | {' | '.join(cells.values())} |", flush=True)


def order():
    import torch
    from yardstick_cases import CASES, matmul

    matmuls = {"256x128x64/8": LARGE, "128x128x64/4": SQUARE, "256x256x64/8": HUGE}
    cases = {name: matmul(256, 256, 320, tile, "cpu", torch.float16) for name, tile in matmuls.items()}
    cases["attention-d128"] = CASES["attention-d128"]("cpu")
    for chip in TIMINGS:
        for name, case in cases.items():
            binary = compiled(case, chip, schedule_hint="local-prefetch" if name in matmuls else "attention")
            row = figures(binary.assembly, binary.shared_bytes, chip, binary.threads // 64)
            notes = [
                f"{d.choice} ({d.reason})" if d.topic == "recipe" else d.choice
                for d in binary.decisions
                if d.topic in ("recipe", "order")
            ]
            print(chip, name, *notes, row, sep="; ", flush=True)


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
        cost = solver.solve(solver.Problem(predecessors, classes, [pipeline]), cutoff=0).cost
        seconds = time.process_time() - start
        print(f"{name}: {len(classes)} instructions, {len(pipeline)} groups, cost {cost}, {seconds:.2f} s")


if __name__ == "__main__":
    commands = {
        "check": check,
        "table": table,
        "order": order,
        "objects": objects,
        "solver": time_solver,
        "triton_figures": triton_figures,
    }
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
