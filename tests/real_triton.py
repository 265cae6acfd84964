"""Runs programs where Triton is installed: the one that `make test` keeps off the path, or else this Python's own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.compat.beside import loading
from treadle.compat.children import without_alias

FOLDER = Path(sys.prefix, "beside")
needed = pytest.mark.skipif(not FOLDER.exists() and not loading.installed(), reason="needs Triton")


def python(folder, *arguments, **variables):
    plain = without_alias(os.environ)
    path = [*map(os.path.abspath, filter(None, plain["PYTHONPATH"].split(os.pathsep))), str(FOLDER)]
    settings = {"PYTHONPATH": os.pathsep.join(path), "TREADLE_AS_TRITON": "", "TREADLE_TARGET": "", "COLUMNS": "200"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=plain | settings | variables, capture_output=True, text=True)
