"""Runs the tests that depend on torch's or Python's version, the long ones too, in an environment for each pair.

    python benchmarks/versions.py FOLDER                     # all pairs
    python benchmarks/versions.py FOLDER 3.13/2.12 --part torch

It needs uv on the path, which fetches a Python that is missing. The environments stay in FOLDER, and take about 21 GB.
With a GPU, the tests run there as well as on the CPU.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAIRS = ["3.11/2.9", "3.12/2.10", "3.11/2.11", "3.13/2.12", "3.11/2.13", "3.14/2.14"]
PARTS = {
    "torch": [f"tests/compat/test_{name}.py" for name in ("torch_compile", "torch_models", "torch_for_cuda", "export")],
    "python": ["tests/language", "tests/runtime", "tests/passes", "tests/explain", "tests/compat/test_alias.py"],
}
FOR_THE_TESTS = ["pytest", "hypothesis", "pyelftools", "matplotlib", "einops", "packaging", "setuptools"]


def interpreter_for(pair, folder):
    python, torch = pair.split("/")
    environment = folder / f"python{python}-torch{torch}"
    if not environment.exists():
        subprocess.run(["uv", "venv", "--quiet", "--python", python, environment], check=True)
    wanted = ["-r", ROOT / "pyproject.toml", "--extra", "cuda", "--extra", "amd", f"torch=={torch}.*", *FOR_THE_TESTS]
    subprocess.run(["uv", "pip", "install", "--quiet", "--python", environment, *wanted], check=True)
    return environment / "bin/python"


def passes(python, tests):
    command = [python, "-m", "pytest", "-m", "", "-q", "--tb=short", "--show-capture=no", "--disable-warnings", *tests]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pairs", nargs="*", default=PAIRS, metavar="PYTHON/TORCH")
    parser.add_argument("--part", choices=PARTS, help="only the tests of one kind")
    options = parser.parse_args()
    tests = PARTS[options.part] if options.part else [*PARTS["torch"], *PARTS["python"]]
    failed = []
    for pair in options.pairs:
        print(f"Python and torch {pair}", flush=True)
        if not passes(interpreter_for(pair, options.folder.resolve()), tests):
            failed.append(pair)
    if failed:
        sys.exit(f"tests failed with {', '.join(failed)}")


if __name__ == "__main__":
    main()
