"""Holds the simulator against code that it was not written beside: the assembly that Triton emits.

Needs Triton (3.9 for Blackwell), and no GPU: `python benchmarks/simulator_on_triton.py [TARGET...]`. It runs the
yardstick, and for Blackwell the self-test's dots and `triton_only.py` too; or with `--serving`, that set.

For sm80 and sm90 the checks are off, because Triton 3.6 leaves out the proxy fence between `cp.async` and `wgmma`.
For Blackwell they are on, but for the fences of tensor memory, of which Triton emits none. A kernel that they stop is
run again without them, and listed.
"""

import argparse
import importlib.util
import re
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pretend_driver
import serving_set
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from treadle import selftest
from treadle.selftest.cases import CASES
from treadle.simulator import SimulationError, simulate


def for_triton(argument):
    if hasattr(argument, "block_shape"):
        return TensorDescriptor(argument.base, argument.shape, argument.strides, argument.block_shape)
    return argument


def launch(function, target, run, grid, *arguments, **keywords):
    pretend_driver.install(target, run)
    if target.startswith("gfx"):  # two stages fit the LDS
        keywords["num_stages"] = 2
    function[grid](*map(for_triton, arguments), **keywords)


class Simulated:
    """A kernel of Triton's, whose launches go to `run` with the arguments of `simulate`."""

    def __init__(self, function, target, run):
        self.function, self.target, self.run = function, target, run

    def __getitem__(self, grid):
        return partial(launch, self.function, self.target, self.run, grid)


def simulated(module, target, run):
    functions = {name: value for name, value in vars(module).items() if hasattr(value, "arg_names")}
    return SimpleNamespace(**{name: Simulated(function, target, run) for name, function in functions.items()})


@cache
def yardstick_modules():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    with mock.patch("treadle.install"):  # so that the kernels are Triton's own
        import yardstick_cases
    return yardstick_cases, yardstick_cases.kernels


@cache
def kernels_for(compiler, path):
    """The file's kernels, for "triton" or for "treadle"."""
    text = re.sub(r"\b(treadle|triton)\b", compiler, Path(path).read_text())
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:  # both read a kernel's source as it is defined
        file.write(text)
        file.flush()
        spec = importlib.util.spec_from_file_location("kernels", file.name)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


def check_yardstick(name, target, run):
    cases, kernels = yardstick_modules()
    cases.kernels = simulated(kernels, target, run)
    cases.CASES[name]("cpu").check()


def check_selftest(make, target, run):
    def as_tensor(array):
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)).clone()

    case = make()
    tensors = {name: as_tensor(array) for name, array in (case.inputs | {"out": case.blank()}).items()}
    kernels = kernels_for("triton", Path(selftest.__file__).with_name("kernels.py"))
    getattr(simulated(kernels, target, run), case.kernel)[case.grid](**tensors, **case.keywords)
    assert not (fault := case.fault(tensors["out"].numpy())), fault


def check_serving(recipe, target, run):
    from measure import on_cpu

    pretend_driver.install(target, run)
    on_cpu(recipe.build(tiny=True))


def serving_checks(target, folder, sources):
    recipes = serving_set.recipes(folder, sources, tiny=True)
    return {name: partial(check_serving, recipe, target) for name, recipe in recipes.items()}


def is_blackwell(target):
    return bool(re.fullmatch(r"sm1\d\d", target))


def checks_for(target):
    """By name. Each takes the function that runs a launch, and asserts that the result is right."""
    names = (name for name in yardstick_modules()[0].CASES if (name, target) != ("matmul-fp8", "sm80"))  # refused there
    checks = {name: partial(check_yardstick, name, target) for name in names}
    if is_blackwell(target):
        import triton_only

        checks |= {name: partial(check_selftest, make, target) for name, make in CASES.items()}
        for name, check in triton_only.checks_for(target).items():
            checks[name] = lambda run, check=check: check(simulated(triton_only, target, run))
    return checks


def verdict(check, target):
    if not is_blackwell(target):
        check(partial(simulate, checks=target.startswith("gfx")))
        return "right"
    try:
        check(partial(simulate, tensor_fences=False))
    except SimulationError as error:
        check(partial(simulate, checks=False))
        return f"right, but the checks say: {error.kind}: {error.message}"
    return "right, with no report"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["sm90", "sm80", "gfx942"])
    parser.add_argument("--serving", type=Path, nargs=2, metavar=("CASES", "SOURCES"), help="the serving set's folders")
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    options, failures = parser.parse_args(), 0
    for target in options.targets:
        checks = serving_checks(target, *options.serving) if options.serving else checks_for(target)
        for name in filter(partial(re.search, options.only), checks):
            try:
                print(f"{target} {name}: {verdict(checks[name], target)}", flush=True)
            except triton.OutOfResources as error:
                print(f"{target} {name}: Triton refuses it, for want of {error.name}", flush=True)
            except Exception as error:  # one failing case must not hide the others
                print(f"{target} {name}: FAILED: {type(error).__name__}: {str(error)[:400]}", flush=True)
                failures += 1
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
