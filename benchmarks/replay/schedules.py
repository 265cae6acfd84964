"""Saves a schedule for each launch of the corpus at a commit, and applies it in this checkout: schedules.py COMMIT

Each file is also edited, as a user would. Its roles, grid, rings and places must come out as they did at that commit.
With --exact, for a commit of the same compiler, an unedited file must give the same assembly too. It needs no GPU.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import treadle

treadle.install()

import corpus  # noqa: E402  (its programs import triton)

from treadle.explain import explain  # noqa: E402

TARGETS = ["sm90", "gfx942", "sm90", "sm80"]
EDITS = [(r"depth = \d+", "depth = 3"), ("roles = true", "roles = false"), ("turns = true", "turns = false")]
EDITS += [(r"depth = \d+", "depth = 2"), ("frugal = false", "frugal = true"), ("overlap = true", "overlap = false")]


def compiled(launch, schedule=None):
    keywords = launch.keywords | ({"schedule": schedule} if schedule else {})
    return launch.kernel.run(*launch.arguments, grid=None, warmup=True, **keywords)


def outcome(launch, text, folder):
    path = folder / f"{hashlib.sha256(text.encode()).hexdigest()}.toml"
    path.write_text(text)
    try:
        kernel = compiled(launch, path)
    except treadle.TreadleError as error:
        return {"refused": str(error)}
    (report,) = explain(kernel).kernels
    return {
        "applied": any(note.choice.startswith("from ") for note in report.notes if note.topic == "schedule"),
        "roles": [[role.name, role.warps] for role in report.roles],
        "grid": report.grid,
        "slots": sorted(buffer.slots for buffer in report.buffers if buffer.name.startswith("ring")),
        "stages": [sorted([op.at.line, op.op, op.stage] for op in lasting(loop.ops)) for loop in report.loops],
        "assembly": digest(kernel),
    }


def lasting(ops):
    return [op for op in ops if re.fullmatch(r"push|wait|release|load|store|.*dot|.* turn|reduce", op.op)]


def digest(kernel):
    return hashlib.sha256(re.sub(r"\.file.*|\.b8 text_.*", "", kernel.binary.assembly).encode()).hexdigest()


def replanned(text, number):
    """With one change to the plan, and so without its loops and its lock."""
    text = re.sub(r"(\[\[kernel\.loop\]\]|\[kernel\.lock\]).*?\n\n", "", text, flags=re.DOTALL)
    return re.sub(*EDITS[number % len(EDITS)], text)


def each_launch(options):
    for part in options.parts:
        launches = corpus.serving(*options.serving) if part == "serving" else getattr(corpus, part)()
        for number, launch in enumerate(launches[:: options.every]):
            os.environ["TREADLE_TARGET"] = target = TARGETS[number % len(TARGETS)]
            yield f"{launch.name} {target}", number // len(TARGETS), launch


def save(options, folder):
    saved = {}
    for name, number, launch in each_launch(options):
        try:
            kernel = compiled(launch)
        except treadle.TreadleError:
            continue
        text = explain(kernel).schedule()
        saved[name] = text, outcome(launch, text, folder) | {"assembly": digest(kernel)}
        saved[f"{name} edited"] = replanned(text, number), outcome(launch, replanned(text, number), folder)
    options.save_to.write_text(json.dumps(saved))


def compare(options, saved, folder):
    faults = count = 0
    for name, _, launch in each_launch(options):
        for key in (key for key in (name, f"{name} edited") if key in saved and "refused" not in saved[key][1]):
            text, then = saved[key]
            now, count = outcome(launch, text, folder), count + 1
            fields = [field for field in then if field != "assembly" or options.exact]
            if changed := [field for field in fields if now.get(field) != then[field]]:
                faults += 1
                print(key, now.get("refused") or {field: (then[field], now[field]) for field in changed}, flush=True)
    print(f"{count - faults} of {count} files mean what they meant")
    return bool(faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--parts", nargs="+", default=["yardstick", "styles", "libraries"])
    parser.add_argument("--every", type=int, default=1, help="take only every n-th launch")
    parser.add_argument("--serving", type=Path, nargs=2, metavar=("CASES", "SOURCES"), help="for the part `serving`")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--save-to", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "serving" in options.parts and len(options.parts) > 1:
        parser.error("run `serving` alone: it has modules of the same names as the other parts")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TREADLE_CACHE_DIR"] = folder
        if options.save_to:
            return save(options, Path(folder))
        from replay import checkout_of

        checkout = checkout_of(options.commit)
        kept = checkout / f"schedules-{'-'.join(options.parts)}-{options.every}.json"
        if not kept.exists():
            command = [sys.executable, *sys.argv, "--save-to", kept]
            subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout / "src")}, check=True)
        return compare(options, json.loads(kept.read_text()), Path(folder))


if __name__ == "__main__":
    sys.exit(main())
