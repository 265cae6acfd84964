"""A cubin to SASS through NVIDIA's `nvdisasm`, which needs no GPU."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

from treadle.errors import TreadleError
from treadle.targets.nvidia.assembler import toolkits


def disassembled(cubin: bytes) -> str:
    tool = next((path for root in toolkits() if (path := root / "bin/nvdisasm").exists()), None)
    if tool is None:
        raise TreadleError("SASS needs NVIDIA's nvdisasm, which is not installed: pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        done = subprocess.run([tool, "--print-code", "--print-line-info", path], capture_output=True, check=False)
    if done.returncode:
        raise TreadleError(f"{tool} cannot read the cubin: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace")
