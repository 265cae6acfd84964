"""Times the first edit that `explain` proposes, on other people's kernels, beside the gain that it models.

    treadle run benchmarks/first_edits.py [NAME_PART ...] [--serving CASES SOURCES]

The kernels are Liger's, FLA's and, with its two folders, the serving set's. The edit is made in the kernel's tile
IR, as `explain` makes it. With no GPU and `--target sm90`, the libraries' cases run on meta tensors, and only the
modelled gains are printed. On a GPU, the exit status is 1 if an edit makes its kernel no faster.
"""

import argparse
import statistics
import sys
from pathlib import Path

import serving_set
import torch
from library_cases import fla_cases, liger_cases, make_step

from treadle.explain import edits
from treadle.explain.watching import watching
from treadle.runtime import knobs
from treadle.runtime.autotuner import is_tuning
from treadle.runtime.compiled import variant
from treadle.runtime.tuning import timing, trials

HAS_GPU = torch.cuda.is_available()
ROUNDS = 3


def library_steps():
    device = "cuda" if HAS_GPU else "meta"
    cases = {"liger": liger_cases(device), "fla": fla_cases(device)}
    return {
        f"{library}/{name}": lambda build=build: make_step(build)()
        for library, builds in cases.items()
        for name, build in builds.items()
    }


def launches_of(step):
    """The last of each kernel."""
    launches = {}

    def note(launch):
        if not is_tuning():
            launches[launch.kernel] = launch

    with watching():
        knobs.runtime.launch_exit_hook = note
        step()
    return launches.values()


def microseconds(kernel, launch):
    with trials.Trials() as under_way:  # which puts back what the kernel changes in place
        work = timing.Prepared(under_way.restore, lambda: kernel[launch.grid](*launch.arguments))
        return 1000 * timing.do_bench(work, return_mode="median")


def first_edit(kernel):
    model = edits.model_of(kernel)
    proposals = (proposal for proposal in edits.proposals(kernel, model, model.cost()) if proposal.edited)
    return max(proposals, key=lambda proposal: proposal.gain, default=None)


def measured_gain(launch, proposal):
    """The two versions take turns, so that a drift of the clocks favours neither."""
    kernel = launch.kernel
    edited = variant(proposal.edited, kernel.src, kernel.widths)
    rounds = [(microseconds(kernel, launch), microseconds(edited, launch)) for _ in range(ROUNDS)]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    return before, 1 - after / before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""], help="run only the cases whose names have one of these")
    parser.add_argument("--serving", type=Path, nargs=2, metavar=("CASES", "SOURCES"), help="the serving set's folders")
    options = parser.parse_intermixed_args()
    steps = library_steps() | (serving_set.steps(*options.serving, tiny=False) if options.serving else {})
    print("| Case | Kernel | What the edit changes | Modelled gain | Time before, µs | Measured gain |\n|-|-|-|-|-|-|")
    gains = []
    for name, step in steps.items():
        if not any(part in name for part in options.parts):
            continue
        try:
            launches = launches_of(step)
        except Exception as error:  # a wrapper that reads a tensor, or asks about the GPU
            if HAS_GPU:
                raise
            print(f"{name}: not on meta tensors ({type(error).__name__})", file=sys.stderr)
            continue
        for launch in launches:
            if proposal := first_edit(launch.kernel):
                note, measured = proposal.notes[0], " | "
                if HAS_GPU:
                    before, gain = measured_gain(launch, proposal)
                    gains.append(gain)
                    measured = f"{before:.1f} | {gain:.1%}"
                edit = f"{note.topic}: {note.choice}"
                print(f"| {name} | `{launch.kernel.name}` | {edit} | {proposal.gain:.0%} | {measured} |", flush=True)
    sys.exit(any(gain <= 0 for gain in gains))


if __name__ == "__main__":
    main()
