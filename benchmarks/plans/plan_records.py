"""The timings of plans, as they are committed: each launch's workload, each plan's outline, and no source."""

import json
from pathlib import Path

from treadle.abi.binary import Code
from treadle.abi.scale import FEW_TRIPS
from treadle.explain.executions import Executions
from treadle.ir.opcodes import LOOPS
from treadle.planner import outlines
from treadle.planner.cost import Outline
from treadle.planner.workload import Stretch, workload_of

COMMITTED = Path(__file__).parents[1] / "results/plans.jsonl"


def _loops(function):
    return [op for op in function.walk() if op.opcode in LOOPS]


def _rounded(numbers):
    return [int(number) if number == int(number) else round(number, 2) for number in numbers]


def record_of(program, compilation, failed, sizes, binaries, times):
    """`times` has each binary's microseconds, by grid."""
    facts, executions = compilation.builder(failed).facts, Executions(compilation.specialised, sizes.grid, sizes.values)
    pairs = zip(_loops(facts.function), _loops(compilation.specialised), strict=True)
    guess, real = workload_of(facts), workload_of(facts, {loop: executions.trips[own] for loop, own in pairs})
    has_few_trips = not executions.assumed and all(real.stretches[at].runs < FEW_TRIPS for at in guess.guessed)

    def outline(binary):
        summary, code = binary.summary, Code("", registers=binary.registers, spills=binary.spills)
        return outlines.built(facts.machine, summary.plan, dict(summary.settings)["overlap"], code, binary.shared_bytes)

    return {
        "program": program,
        "kernel": facts.function.name,
        "stretches": [_rounded(stretch) for stretch in real.stretches],
        "runs_are_known": not executions.assumed,
        "guessed_runs": _rounded(each.runs for each in (guess.with_few_trips() if has_few_trips else guess.stretches)),
        "plans": [_rounded(outline(binary)) for binary in binaries],
        "us": {x * y * z: each for (x, y, z), each in times.items()},
    }


def write(path, device, records):
    heading = {"device": device, "stretches": Stretch._fields, "plans": Outline._fields}
    ordered = sorted(records, key=lambda record: (record["program"], record["kernel"]))
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (heading, *ordered)))


def read(path=COMMITTED):
    heading, *records = map(json.loads, path.read_text().splitlines())
    assert (heading["stretches"], heading["plans"]) == (list(Stretch._fields), list(Outline._fields)), "measure again"
    return records
