"""The commands about a whole Python environment: `enable`, `disable` and `status`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import click

import treadle
from treadle.compat import alias, children, switch
from treadle.compat.beside import loading
from treadle.compat.choice import VARIABLE
from treadle.runtime import drivers, knobs
from treadle.runtime.drivers.cuda import CudaDriver
from treadle.runtime.errors import DriverError
from treadle.targets.nvidia import assembler

_TRITONS = ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm")  # the names that it is published under
_PROBE = "import importlib.util; spec = importlib.util.find_spec('triton'); print(spec and spec.origin or '', end='')"


def _compiler_under(environment: Mapping[str, str]) -> str:
    """What `import triton` gives: "treadle", "Triton" or "nothing". Only a new interpreter can tell for sure."""
    done = subprocess.run([sys.executable, "-P", "-c", _PROBE], env=environment, stdout=subprocess.PIPE, check=True)
    origin = os.fsdecode(done.stdout).rpartition("\n")[2]
    if not origin:
        return "nothing"
    return "treadle" if Path(origin).parent.match("treadle/compat/site") else "Triton"


def _compiler_by_default() -> str:
    return _compiler_under(children.without_alias(os.environ) | {VARIABLE: ""})


def enable() -> None:
    try:
        switch.enable()
    except treadle.TreadleError as error:
        raise click.ClickException(str(error)) from None
    if _compiler_by_default() != "treadle":
        switch.disable()
        raise click.ClickException(f"{sys.executable} does not find treadle as it starts: install treadle with pip")
    click.echo(f"`import triton` gives treadle in {sys.prefix}, in programs that start from here on.")
    click.echo("To go back: treadle disable")


def disable() -> None:
    try:
        switch.disable()
    except treadle.TreadleError as error:
        raise click.ClickException(str(error)) from None
    compiler = _compiler_by_default()
    if compiler == "treadle":
        raise click.ClickException("treadle is also enabled in a Python that this one builds on: disable it there")
    click.echo(f"`import triton` gives {compiler} in {sys.prefix}, in programs that start from here on.")


def show_status(as_json: bool) -> None:
    compiler = _compiler_under(os.environ)
    facts = {
        "compiler": compiler,
        "reason": _reason(compiler),
        "python": sys.executable,
        "treadle": f"{treadle.__version__}, with the interface of Triton {alias.VERSION}",
        "triton": f"{tritons_version()}, in {_tritons_folder()}" if _tritons_folder() else "not installed",
        **hardware(),
    }
    if knobs.runtime.target:
        facts["target"] = f"{knobs.runtime.target}, by TREADLE_TARGET"
    if names := os.environ.get("TREADLE_LEAVE_TO_TRITON"):
        facts["left"] = f"{names}, to Triton, by TREADLE_LEAVE_TO_TRITON"
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    click.echo(f"`import triton` gives {facts.pop('compiler')}: {facts.pop('reason')}")
    for name, fact in facts.items():
        click.echo(f"  {name:<10} {fact}")


def _reason(compiler: str) -> str:
    choice = os.environ.get(VARIABLE)
    if choice == "1":
        return f"{VARIABLE} is 1, as under `treadle run`"
    if choice == "0":
        return f"{VARIABLE} is 0"
    if compiler != "treadle":
        return "treadle is not enabled"
    return f"enabled by {switch.file()}" if switch.file().exists() else "its folder is on Python's path"


def _tritons_folder() -> Path | None:
    spec = loading.installed()
    return Path(spec.origin).parent if spec and spec.origin else None


def tritons_version() -> str:
    """Without importing it."""
    folder = _tritons_folder()
    for distribution in metadata.distributions(path=[str(folder.parent)] if folder else []):
        if (distribution.name or "").replace("_", "-") in _TRITONS:
            return distribution.version
    return "(version unknown)"


def hardware() -> dict[str, str]:
    try:
        driver = drivers.gpu()
        device = drivers.device(0)
    except DriverError as error:
        return {"driver": str(error), "assembler": _ptxas(), "chip": "none: CPU tensors are interpreted or simulated"}
    chip = f"{device.name} ({device.target}, {device.sms} processors)"
    if isinstance(driver, CudaDriver):
        number = driver.ask("cuDriverGetVersion")
        return {"driver": f"CUDA {number // 1000}.{number % 1000 // 10}", "assembler": _ptxas(), "chip": chip}
    return {"driver": f"HIP {driver.ask('hipDriverGetVersion')}", "assembler": _llvm(), "chip": chip}


def _ptxas() -> str:
    try:
        return f"ptxas {assembler.version()}, at {assembler.installed(*assembler.PTXAS)}"
    except treadle.TreadleError as error:
        return str(error)


def _llvm() -> str:
    try:
        return f"LLVM, in llvmlite {metadata.version('llvmlite')}"
    except metadata.PackageNotFoundError:
        return "llvmlite is not installed: pip install 'treadle[amd]'"
