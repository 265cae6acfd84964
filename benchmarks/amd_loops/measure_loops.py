"""The steady loops of aiter's, the serving set's and the yardstick's kernels on AMD's chips, beside Triton's.

No GPU is needed: results are simulated, and cycles are modelled. It needs llvm-mca-22. It writes
benchmarks/results/amd-loops.json, and prints the tables of docs/amd.md.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import distributions, version
from itertools import product
from pathlib import Path

from loop_figures import figures
from loop_tables import CHIPS, HINTS, tables

HERE = Path(__file__).resolve().parent
RESULTS = HERE.parent / "results/amd-loops.json"
TIMINGS = 3  # of each compilation, of which the least counts


def recorded(options, chip, compiler, *flags):
    """Each kernel's records, from a process whose caches are empty. `compiler` is "triton", or a hint for treadle."""
    environment, command = dict(os.environ), [sys.executable, HERE / "record.py"]
    if compiler == "triton":
        environment["PYTHONPATH"] = f"{options.triton}{os.pathsep}{HERE.parents[1] / 'src'}"
    else:
        command[1:1] = ["-m", "treadle", "run", "--target", chip]
        command += ["--hint", compiler] if compiler in HINTS else []
    with tempfile.TemporaryDirectory() as folder:
        environment |= {name: f"{folder}/{name}" for name in ("TRITON_CACHE_DIR", "TREADLE_CACHE_DIR")}
        command += [options.aiter, options.serving, options.sources, folder, chip, "--only", options.only, *flags]
        subprocess.run(command, env=environment, check=True)
        return {path.stem.replace(".", "/"): json.loads(path.read_text()) for path in Path(folder).glob("*.json")}


def measure(options, chip, compiler):
    records = recorded(options, chip, compiler)
    for _ in range(0 if compiler in HINTS else TIMINGS - 1):
        for name, attempts in recorded(options, chip, compiler, "--time-only").items():
            for kept, again in zip(records[name], attempts, strict=True):
                if "seconds" in kept:
                    kept["seconds"] = min(kept["seconds"], again["seconds"])
    return {
        name: [each if "error" in each else figures(each, chip, with_mca=compiler not in HINTS) for each in attempts]
        for name, attempts in sorted(records.items())
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("triton", type=Path, help="a folder with Triton, as `pip install --target` leaves it")
    parser.add_argument("aiter", type=Path, help="a checkout of ROCm/aiter")
    parser.add_argument("serving", type=Path, help="the folder of the serving set")
    parser.add_argument("sources", type=Path, help="the folder that its `fetch` has filled")
    parser.add_argument("--only", default="", help="a pattern for the cases' names; nothing is then saved")
    parser.add_argument("--no-hints", action="store_true", help="only the default; nothing is then saved")
    options = parser.parse_args()
    (triton,) = distributions(name="triton", path=[str(options.triton)])
    results = {"triton": triton.version, "llvmlite": version("llvmlite")}
    # One at a time where compile times count.
    results |= {chip: {name: measure(options, chip, name) for name in ("triton", "auto")} for chip in CHIPS}
    with ProcessPoolExecutor() as pool:
        wanted = [] if options.no_hints else product(CHIPS, HINTS)
        for (chip, hint), run in {each: pool.submit(measure, options, *each) for each in wanted}.items():
            results[chip][hint] = run.result()
    if not options.only and not options.no_hints:
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    print(tables(results))


if __name__ == "__main__":
    main()
