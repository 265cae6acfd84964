"""Plants mistakes at random in real kernels, and holds what the checks on the CPU report against an oracle.

    treadle run --target cpu benchmarks/mistakes/plant.py [--count 200] [--seed 0] [--serving CASES SOURCES]

It first runs the kernels of Liger and FLA, and those of the serving set, as they are. It prints all that the checks say
of them, and what the checks cost. The exit status is 1 if a mistake is missed or misplaced, or a report is false.
"""

import argparse
import random
import re
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import launches
import oracle
import planting

import treadle
from treadle.errors import KernelFault, RaceWarning
from treadle.interpreter import Interpreter, Settings
from treadle.runtime.launch.arguments import Constant, values_of
from treadle.runtime.launch.arrays import Array
from treadle.runtime.on_cpu import OnCpu
from treadle.support.regions import Region, forges_pointers

RIGHT = ("leaves its tensor, reported", "races, reported", "neither, quiet")
MAX_SECONDS = 1.0  # of a launch that mistakes are planted in


def seconds_of(launch):
    """With no checks but those of all the arguments' bounds; with the usual ones; and tracing NaNs too."""
    function = launch.specialization.function
    interpreter = Interpreter(function)

    def run(settings, named):
        leaves, _arena = launch.in_one_arena()
        pairs = [pair for pair in zip(function.params, leaves, strict=True) if isinstance(pair[1], Array)]
        regions = [Region(value.name if named else "", leaf.start, leaf.end - leaf.start) for value, leaf in pairs]
        start = time.process_time()
        interpreter.run(launch.grid, values_of(leaves), regions, settings)
        return time.process_time() - start

    ways = (Settings(), False), (Settings(races=True), True), (Settings(races=True, nans=True), True)
    rounds = [[run(*way) for way in ways] for _ in range(3)]
    return [min(times) for times in zip(*rounds, strict=True)]


def show_costs(timed):
    print("\n| Time with checks, over that without | In all | At the median | At worst |\n|-|-|-|-|")
    for column, title in (1, "Tensors and races, the default"), (2, "NaNs too"):
        total = sum(times[column] for _, times in timed) / sum(times[0] for _, times in timed)
        ratios = sorted((times[column] / times[0], launch.kernel.__name__) for launch, times in timed)
        (median, _), (worst, name) = ratios[len(ratios) // 2], ratios[-1]
        print(f"| {title} | {total:.2f} | {median:.2f} | {worst:.2f}, for `{name}` |")


def mistakes_of(launch):
    own = launch.specialization
    integers = [
        name
        for name, kind in zip(own.names, own.kinds, strict=True)
        if (type(kind.value) is int if isinstance(kind, Constant) else hasattr(kind, "is_int") and kind.is_int())
    ]
    return list(planting.mistakes_in(launch.kernel.src, integers))


def traced_with(mistake, launch):
    """The kernel's IR, or None if the mistake stops it from compiling, or is in code that this launch leaves out."""
    own, twin = launch.specialization, treadle.JITFunction(launch.kernel.fn)
    twin._unsafe_update_src(mistake.planted_in(launch.kernel.src))
    try:
        function = twin.specialize(own.kinds, own.options, "cpu").function
    except treadle.CompilationError:
        return None
    lines = range(mistake.node.lineno, mistake.node.end_lineno + 1)
    is_live = any(op.span and op.span.file == twin.file and op.span.line in lines for op in function.walk())
    return function if is_live else None


def outcome_of(function, launch):
    truth = oracle.truth_of(function, launch)
    leaves, _arena = launch.in_one_arena()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RaceWarning)
        try:
            OnCpu(function, launch.specialization.options, None).run(launch.grid, leaves)
        except KernelFault as fault:
            return _judged_fault(fault, truth, function, launch)
    races = [str(warning.message) for warning in caught if isinstance(warning.message, RaceWarning)]
    pairs = {frozenset(map(int, re.findall(r"^  at .*:(\d+):\d+", race, re.MULTILINE))) for race in races}
    if truth.stray_line:
        return "leaves its tensor, MISSED"
    if truth.races and not pairs:
        return "races, MISSED"
    if truth.races:
        return RIGHT[1] if pairs <= truth.meetings else "races, MISPLACED"
    return "neither, FALSE REPORT" if pairs else RIGHT[2]


def _judged_fault(fault, truth, function, launch):
    if not truth.stray_line:
        return "neither, FALSE REPORT"
    pairs = zip(function.params, launch.leaves, strict=True)
    names = [value.name for value, leaf in pairs if isinstance(leaf, Array) and leaf.start == truth.stray_storage]
    is_named = any(f"of `{name}`" in fault.message for name in names)
    return RIGHT[0] if is_named and fault.span.line == truth.stray_line else "leaves its tensor, MISPLACED"


def plant(hosts, count, seed):
    """The kinds take turns. Each draws a kernel, and then one of its mistakes that has not been planted yet."""
    generator, outcomes, kernels = random.Random(seed), Counter(), set()
    left = {kind: {} for kind in planting.KINDS}
    for launch in hosts:
        for mistake in mistakes_of(launch):
            left[mistake.kind].setdefault(launch.kernel, []).append((launch, mistake))
    while outcomes.total() < count and any(left.values()):
        kind = min((kind for kind in left if left[kind]), key=lambda kind: sum(outcomes[kind, way] for way in RIGHT))
        kernel = generator.choice(list(left[kind]))
        launch, mistake = left[kind][kernel].pop(generator.randrange(len(left[kind][kernel])))
        if not left[kind][kernel]:
            del left[kind][kernel]
        if function := traced_with(mistake, launch):
            outcome = outcome_of(function, launch)
            outcomes[kind, outcome] += 1
            kernels.add(kernel)
            if outcome not in RIGHT:
                line = kernel.starting_line_number + mistake.node.lineno - 1
                print(f"{outcome}: {launch.case}, with `{mistake.replacement}` at {kernel.file}:{line}")
    print(f"\n{outcomes.total()} mistakes in {len(kernels)} kernels")
    print("| Mistake | Leaves its tensor, and is reported | Races, and is reported | Neither, and is not | Misjudged |")
    print("|-|-|-|-|-|")
    for kind in planting.KINDS:
        misjudged = sum(n for (of, outcome), n in outcomes.items() if of == kind and outcome not in RIGHT)
        print(f"| A {kind} |", *(f"{outcomes[kind, outcome]} |" for outcome in RIGHT), f"{misjudged} |")
    return all(outcome in RIGHT for _, outcome in outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    parser.add_argument("--serving", type=Path, nargs=2, metavar=("CASES", "SOURCES"), help="the serving set's folders")
    options = parser.parse_args()

    recorded, reports, failures = [], {}, {}
    # The serving set comes last, since it tells torch that there is a GPU.
    for make in launches.library_cases, lambda: launches.serving_cases(*options.serving) if options.serving else {}:
        found = launches.run_unchanged({name: run for name, run in make().items() if options.only in name})
        recorded, reports, failures = recorded + found[0], reports | found[1], failures | found[2]
    distinct = list({launch.specialization: launch for launch in recorded}.values())
    cases, kernels = {launch.case for launch in recorded}, {launch.kernel for launch in recorded}
    print(f"Unchanged: {len(recorded)} launches of {len(kernels)} kernels in {len(cases)} cases")
    for name, why in failures.items():
        print(f"\n{name} did not run to its end: {why}")
    for name, texts in reports.items():
        print(f"\n{name}:", *dict.fromkeys(texts), sep="\n")

    # A pointer in a table would still lead to the memory that the launch had.
    movable = [launch for launch in distinct if not forges_pointers(launch.specialization.function)]
    timed = [(launch, seconds_of(launch)) for launch in movable if launch.case not in reports]
    show_costs(timed)
    hosts = [launch for launch, times in timed if times[0] < MAX_SECONDS]
    hosts = [launch for launch in hosts if oracle.is_judged(launch.specialization.function)]
    sys.exit(not plant(hosts, options.count, options.seed))


if __name__ == "__main__":
    main()
