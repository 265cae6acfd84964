"""What the cycle model and llvm-mca say of a recorded kernel's steady loop."""

import re
import sys
from pathlib import Path
from statistics import median_high

from treadle.hardware import amd as chips
from treadle.simulator import Traffic
from treadle.targets.amd.cycles import Spread, model_loops

sys.path.insert(0, str(Path(__file__).parents[1]))
from amd_cycle_model import mca_cycles


def spreads_of(traffic):
    return {
        line: Spread(each.bank_conflicts / max(each.shared_requests, 1), each.sectors / max(each.global_requests, 1))
        for line, each in traffic.items()
    }


def trips_of(loop, traffic):
    """Of all waves together: as many as the requests of its typical access."""
    accesses = [
        traffic[line]
        for line, text in zip(loop.lines, loop.instructions, strict=True)
        if line in traffic and not text.startswith(("ds_read2", "ds_write2"))
    ]
    return median_high([max(each.shared_requests, each.global_requests) for each in accesses] or [0])


def figures(record, chip, with_mca):
    """Of the loop in which the matrix core worked longest in the simulation."""
    assembly, waves = record["assembly"], record["threads"] // chips.LANES
    traffic = {int(line): Traffic(**each) for line, each in record["traffic"].items()}
    registers, spills = (int(re.search(rf"\.vgpr_{name}: +(\d+)", assembly)[1]) for name in ("count", "spill_count"))
    waves_per_simd = min(chips.REGISTERS_PER_SIMD // (registers + -registers % 8), chips.MAX_WAVES)
    blocks = min(waves_per_simd * chips.SIMDS // waves, chips.machine_of(chip).shared_per_sm // max(record["lds"], 1))
    loops = model_loops(assembly, chip, waves, blocks, spreads_of(traffic))
    loop = max(loops, key=lambda loop: loop.matrix_cycles * trips_of(loop, traffic))
    return {
        "registers": registers,
        "spills": spills,
        "loop_spills": sum(text.startswith("scratch_") for text in loop.instructions),
        "lds": record["lds"],
        "waves": blocks * waves / chips.SIMDS,
        "instructions": len(loop.instructions),
        "trips": trips_of(loop, traffic) // waves,
        "mfma_cycles": loop.matrix_cycles,
        "cycles": loop.cycles,
        "mca_cycles": mca_cycles(loop.instructions, chip) if with_mca else None,
        "seconds": round(record["seconds"], 2),
        "worst_row": round(record["worst_row"], 5),
        "recipes": record["recipes"],
        "held_out": record["held_out"],
    }
