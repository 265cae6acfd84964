"""Assembles the kernels that have inline assembly, when they are loaded. All others come from llvmlite as objects."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from treadle.errors import CompilationError, TreadleError
from treadle.targets.amd.object.linker import link


def rocm_path() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


def assemble(assembly: str, chip: str) -> bytes:
    """The loadable code object."""
    program = shutil.which("llvm-mc", path=rocm_path() / "llvm/bin") or shutil.which("llvm-mc")
    if program is None:
        raise TreadleError(f"a kernel with inline assembly needs llvm-mc: install ROCm, or an LLVM that knows {chip}")
    command = [program, "-triple=amdgcn-amd-amdhsa", f"-mcpu={chip}", "-filetype=obj"]
    done = subprocess.run(command, input=assembly.encode(), capture_output=True, check=False)
    if done.returncode:
        message = re.sub(r"(?m)^<stdin>:", "line ", done.stderr[:2000].decode(errors="replace"))
        raise CompilationError(f"{program} refuses this kernel's assembly:\n{message}")
    return link(done.stdout)
