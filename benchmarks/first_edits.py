"""Times the first edit that `explain` proposes, on Liger's and FLA's kernels, beside the gain that it models.

    treadle run benchmarks/first_edits.py [NAME_PART ...]

The edit is made in the kernel's tile IR, as `explain` makes it. With no GPU and `--target sm90`, the cases run on meta
tensors, and only the modelled gains are printed. On a GPU, the exit status is 1 if an edit makes its kernel no faster.
"""

import sys

import torch
from library_cases import fla_cases, liger_cases, make_step

from treadle.explain import edits
from treadle.explain.watching import watching
from treadle.runtime import knobs
from treadle.runtime.autotuner import is_tuning
from treadle.runtime.compiled import variant
from treadle.runtime.tuning import timing, trials

HAS_GPU = torch.cuda.is_available()


def launches_of(build):
    """The last of each kernel."""
    launches = {}

    def note(launch):
        if not is_tuning():
            launches[launch.kernel] = launch

    with watching():
        knobs.runtime.launch_exit_hook = note
        make_step(build)()
    return launches.values()


def microseconds(kernel, launch):
    with trials.Trials() as under_way:  # which puts back what the kernel changes in place
        work = timing.Prepared(under_way.restore, lambda: kernel[launch.grid](*launch.arguments))
        return 1000 * timing.do_bench(work, return_mode="median")


def first_edit(kernel):
    model = edits.model_of(kernel)
    proposals = (proposal for proposal in edits.proposals(kernel, model, model.cost()) if proposal.edited)
    return max(proposals, key=lambda proposal: proposal.gain, default=None)


def main():
    device, gains = "cuda" if HAS_GPU else "meta", []
    for name, build in (liger_cases(device) | fla_cases(device)).items():
        if not any(part in name for part in sys.argv[1:] or [""]):
            continue
        try:
            launches = launches_of(build)
        except Exception as error:  # a wrapper that reads a tensor, or asks about the GPU
            if HAS_GPU:
                raise
            print(f"{name}: not on meta tensors ({type(error).__name__})")
            continue
        for launch in launches:
            if proposal := first_edit(kernel := launch.kernel):
                note = proposal.notes[0]
                print(f"{name}: {kernel.name}, {note.topic}: {note.choice}; modelled gain {proposal.gain:.0%}")
                if HAS_GPU:
                    edited = variant(proposal.edited, kernel.src, kernel.widths)
                    before, after = microseconds(kernel, launch), microseconds(edited, launch)
                    gains.append(1 - after / before)
                    print(f"    measured {before:.1f} us, and {after:.1f} us with the edit: {gains[-1]:.0%}")
    sys.exit(any(gain <= 0 for gain in gains))


if __name__ == "__main__":
    main()
