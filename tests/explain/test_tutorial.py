"""Runs the tutorial's commands, and holds what it shows against what they print."""

import os
import re
import subprocess
import sys
from pathlib import Path

from explained import ROOT


def test_the_tutorial_is_true(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    commands, shown = ("".join(re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL)) for kind in ("sh", "text"))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # With no GPU in sight, the example uses small NumPy arrays.
    environment = {**os.environ, "PATH": path, "CUDA_VISIBLE_DEVICES": "", "PYTHONIOENCODING": "utf-8"}
    script = f'treadle() {{ python -m treadle "$@"; }}\nexec 2>&1\n{commands}'
    result = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, encoding="utf-8", check=False
    )
    assert result.returncode == 0, result.stdout
    printed = result.stdout.replace(f"{tmp_path}/", "").splitlines()
    assert [line for line in shown.splitlines() if line not in (*printed, "  ...")] == []
    before, after = (line for line in printed if line.startswith("  order"))
    assert after.partition("M")[0].count("|") == before.partition("M")[0].count("|") + 1
    assert "compute, 2 stages" in (tmp_path / "after.txt").read_text("utf-8")
    assert "<h2>Pipeline" in (tmp_path / "attention.html").read_text("utf-8")
