"""The timings of plans, as they are committed: each launch's workload, each plan's outline, and no source.

    python benchmarks/plans/plan_records.py FOLDER [TIMINGS.jsonl]

That makes them from what measure_plans.py has left in the folder. It needs no GPU.
"""

import json
import pickle
import sys
from bisect import bisect_left
from pathlib import Path

from treadle.abi.binary import Code
from treadle.abi.scale import MOST_TRIPS, TRIPS
from treadle.explain.executions import Executions
from treadle.hardware.rates import Card
from treadle.ir.opcodes import LOOPS
from treadle.planner import outlines
from treadle.planner.cost import Outline
from treadle.planner.strategy import Strategy
from treadle.planner.workload import Stretch, workload_of

COMMITTED = Path(__file__).parents[1] / "results/plans.jsonl"
CARDS = {  # at their usual clock under load
    "H100": Card("H100", 132, 1.755, 3350, 4096),
    "H200": Card("H200", 132, 1.755, 4800, 4096),
}


def _loops(function):
    return [op for op in function.walk() if op.opcode in LOOPS]


def _rounded(numbers):
    return [int(number) if number == int(number) else round(number, 2) for number in numbers]


def measurement(program, device, kernel, sizes, rivals, times, tritons):
    """Of one launch, as it is pickled. It holds the kernel, so that a new feature of the model needs no new timings.

    By grid, `times` has each rival's microseconds, and `tritons` has Triton's if that can run the kernel.
    """
    variant = kernel.specialization, kernel.widths, kernel.failed
    codes = [(each.summary, each.registers, each.spills, each.shared_bytes) for each in rivals]
    return program, device, variant, sizes, codes, times, tritons


def record_of(measured):
    program, device, (specialization, widths, failed), sizes, codes, times, tritons = measured
    compilation = specialization.prepared.compilation(specialization.target, widths)
    facts = compilation.builder(failed).facts
    executions = Executions(compilation.specialised, sizes.grid, sizes.values)
    pairs = zip(_loops(facts.function), _loops(compilation.specialised), strict=True)
    guess, real = workload_of(facts), workload_of(facts, {loop: executions.trips[own] for loop, own in pairs})
    longest = max((real.stretches[at].trips for at in guess.guessed), default=0)
    guesses = guess.with_trips(TRIPS[bisect_left(MOST_TRIPS, round(longest, 2))])

    def outline(summary, registers, spills, shared_bytes):
        code = Code("", registers=registers, spills=spills)
        words = dict(summary.settings)
        strategy = Strategy(overlap=words["overlap"], prefetch=words["prefetch"])
        return outlines.built(facts.machine, summary.plan, strategy, code, shared_bytes)

    return {
        "device": next(name for name in CARDS if name in device),
        "program": program,
        "kernel": facts.function.name,
        "stretches": [_rounded(stretch) for stretch in real.stretches],
        "runs_are_known": not executions.assumed,
        "guesses": [_rounded((each.runs, each.trips)) for each in guesses],
        "plans": [_rounded(outline(*code)) for code in codes],
        "us": {x * y * z: each for (x, y, z), each in times.items()},
        "triton_us": {x * y * z: each for (x, y, z), each in tritons.items()},
    }


def write(path, records):
    heading = {"stretches": Stretch._fields, "plans": Outline._fields}
    ordered = sorted(records, key=lambda record: (record["device"], record["program"], record["kernel"]))
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (heading, *ordered)))


def read(path=COMMITTED):
    heading, *records = map(json.loads, path.read_text().splitlines())
    assert (heading["stretches"], heading["plans"]) == (list(Stretch._fields), list(Outline._fields)), "measure again"
    return records


def main(folder, path=COMMITTED):
    """A program's new timings replace those that it has from the same kind of card."""
    finished = [file for file in Path(folder).glob("*.pickle") if file.stat().st_size]
    new = [record_of(pickle.loads(file.read_bytes())) for file in finished]
    renewed = {(record["device"], record["program"]) for record in new}
    old = read(Path(path)) if Path(path).exists() else []
    write(Path(path), new + [record for record in old if (record["device"], record["program"]) not in renewed])


if __name__ == "__main__":
    main(*sys.argv[1:])
