"""What `treadle tune` gains on the yardstick's dots, and whether it recovers from a poor schedule. Needs a GPU.

    python benchmarks/tune.py [--budget SECONDS] [NAME_PART ...]

Each case runs in its first configuration. The four schedules (the default, the tuned one, the poor one, and the one
tuned from that) are saved as files, applied to fresh launches, checked, and timed in turns by the yardstick's clock.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import treadle
from treadle.runtime.schedules import schedule_of
from treadle.schedule_file import text_of
from treadle.tune.session import Session

treadle.install()
sys.path.insert(0, str(Path(__file__).parent / "yardstick"))
from cases import CASES  # noqa: E402
from measure import checked_first_call, microseconds  # noqa: E402

POOR = {"depth": 2, "roles": False, "persistent": False, "tma": False, "overlap": False, "prefetch": False}


def tuned(launch, path, seconds):
    hooks, session = treadle.knobs.runtime.launch_enter_hook, Session(path, seconds)
    hooks.add(session)
    launch()
    hooks.remove(session)
    return path


def measure(name, seconds, folder):
    case = CASES[name]()
    launch = partial(case.launch, **case.configs[0])
    poor = folder / "poor.toml"
    poor.write_text(text_of([schedule_of(launch())._replace(plan=tuple(POOR.items()), loops=())]))
    best = tuned(launch, folder / "tuned.toml", seconds)
    recovered = tuned(partial(launch, schedule=poor), folder / "recovered.toml", seconds)
    files = None, best, poor, recovered
    for file in files:
        checked_first_call(case, {**case.configs[0], "schedule": file})
    rounds = [[microseconds(partial(launch, schedule=file), 11) for file in files] for _ in range(3)]
    default, *others = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {name} | {default:.1f} |", *(f"{us:.1f} ({default / us:.3f}x) |" for us in others), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=30, help="seconds for each search")
    parser.add_argument("parts", nargs="*", default=["dot/"])
    options = parser.parse_args()
    print("| Case | Default | Tuned | Poor | Tuned from poor |\n|-|-|-|-|-|")
    for name in dict.fromkeys(name for part in options.parts for name in CASES if part in name):
        with tempfile.TemporaryDirectory() as folder:
            measure(name, options.budget, Path(folder))


if __name__ == "__main__":
    main()
