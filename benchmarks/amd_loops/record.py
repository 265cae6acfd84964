"""Compiles the loops' kernels for one chip, with whichever compiler `import triton` gives, and keeps their assembly.

Run it under `treadle run --target CHIP`, or with a Triton on the path. `measure_loops.py` does both.
"""

import argparse
import json
import re
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import torch
import triton
import triton.language as tl

from treadle.simulator import simulate

IS_TREADLE = triton.jit.__module__.startswith("treadle")


@triton.jit
def _warm_up(x):
    tl.store(x, 1.0)


def timed(case):
    """The first call, with nothing simulated."""
    with mock.patch("treadle.simulator.simulate"):
        start = time.perf_counter()
        case.run()
        return {"seconds": time.perf_counter() - start}


def recorded(case):
    """The kernel with the most MFMAs, from a second call, which is checked."""
    from measure import checked

    timing = timed(case)
    reports = []

    def simulate_and_keep(binary, *arguments):
        reports.append((binary, simulate(binary, *arguments)))

    case.reset()
    with mock.patch("treadle.simulator.simulate", simulate_and_keep):
        worst_row = checked(case, case.run())
    binary, report = max(reports, key=lambda pair: pair[0].assembly.count("v_mfma"))
    return timing | {
        "assembly": binary.assembly,
        "threads": binary.threads,
        "lds": binary.shared_bytes,
        "recipes": sorted({each.choice for each in binary.decisions if each.topic == "recipe"}),
        "traffic": {instruction.assembly_line: vars(each) for instruction, each in report.instructions.items()},
        "worst_row": worst_row,
    }


def give_every_launch(**options):
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda kernel, *args, **kwargs: run(kernel, *args, **kwargs | options)


def prepare(options):
    sys.path += [str(options.serving), str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "tests")]
    if not IS_TREADLE:
        import pretend_driver

        pretend_driver.install(options.chip)
    import aiter_cases
    import stubs
    from cases.common import place

    aiter_cases.install(options.aiter)
    stubs.install(options.sources)
    stubs.pretend_gpu(options.sources)
    place.device = "cpu"
    with mock.patch("treadle.simulator.simulate"):
        _warm_up[(1,)](torch.empty(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "aiter", "serving", "sources", "out":
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("chip")
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    parser.add_argument("--hint", help="the `schedule_hint` of every launch, for treadle")
    parser.add_argument("--time-only", action="store_true", help="keep only the time that compiling takes")
    options = parser.parse_args()
    record = timed if options.time_only else recorded
    prepare(options)
    if options.hint:
        give_every_launch(schedule_hint=options.hint)
    from loop_cases import LOOPS

    options.out.mkdir(parents=True, exist_ok=True)
    for name, entry in LOOPS.items():
        if options.chip not in entry.chips or not re.search(options.only, name):
            continue
        records = []
        for settings in ({},) if IS_TREADLE else entry.tritons_settings:
            torch.manual_seed(0)
            try:
                records.append(record(entry.build(**settings)) | {"held_out": entry.held_out})
            except Exception as error:
                print(name, traceback.format_exc(limit=-3)[-1500:], flush=True)
                records.append({"error": f"{type(error).__name__}: {str(error)[-300:]}"})
        (options.out / f"{name.replace('/', '.')}.json").write_text(json.dumps(records))


if __name__ == "__main__":
    main()
