"""What the tests of explain, schedule files and tune share."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]

# The loop has rings, two dots and named values, and is small enough to simulate.
ATTENTION = (ROOT / "examples/attention.py").read_text()


def module_of(folder, source, name="kernels.py"):
    path = folder / name
    path.write_bytes(source.encode())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def attend(module, run=False, width=32, rows=64, **options):
    """Gives the compiled kernel, and its output if it is `run`."""
    q, k, v, out = np.random.default_rng(0).standard_normal((4, 256, width)).astype(np.float16)
    arguments = q, k, v, out, 256, 0.25, width, rows, 32
    return module.attention.run(*arguments, grid=(1,), warmup=not run, **options), out


def edited(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


def moved(text, op, statement, stage, cluster):
    """A schedule file with one op in another place."""
    row = rf'stage = \d+, cluster = \d+(?=, op = "{op}", +at = "{re.escape(statement)})'
    text, count = re.subn(row, f"stage = {stage}, cluster = {cluster}", text)
    assert count == 1
    return text


def treadle_command(*arguments, cwd=ROOT):
    environment = {**os.environ, "TREADLE_TARGET": ""}
    command = [sys.executable, "-m", "treadle", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)


def unlocked(text):
    """A schedule file without its locks, as when they have been deleted by hand."""
    return re.sub(r"\[kernel\.lock\].*?\n\n", "", text, flags=re.DOTALL)
