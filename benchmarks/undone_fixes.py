"""Puts a known kind of fault into a copy of the compiler, and counts the random kernels that it takes to find it.

python benchmarks/undone_fixes.py [NAME ...] [--count 1500]

It measures the checks, not the compiler: a fault that survives calls for a wider generator. It needs no GPU.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).parents[1] / "src"


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    target: str = "sm90"


FAULTS = {
    "wrapped rows are dropped although they are stored": Fault(
        "analysis/index_reader.py", "reader.required.keys() <= sure and ", ""
    ),
    "a loop's step is taken as positive": Fault(
        "lower/bounded.py",
        "        low, high, _ = bounds.loop_index(",
        "        if index is step and self.is_nonnegative(lower):\n"
        "            self.assume_range(index, 0, index.dtype.limits[1])\n"
        "        low, high, _ = bounds.loop_index(",
    ),
    "only a constant step counts down": Fault(
        "passes/induction.py",
        'downward = builder.emit("lt", step, zero)',
        "downward = builder.const(int((step.constant or 0) < 0), integer(1))",
    ),
    "a quotient is taken as not negative": Fault(
        "analysis/integers/stride_rules.py", " and site.holds(site.op.operands[0], Need.NONNEGATIVE)", ""
    ),
    "log flushes subnormal numbers": Fault(
        "targets/nvidia/nvvm.py", "program, 1, (ctypes.c_char_p * 1)(", 'program, 2, (ctypes.c_char_p * 2)(b"-ftz=1", '
    ),
    "exp flushes subnormal numbers": Fault(
        "targets/nvidia/subnormals.py", 'return "ex2.approx.f32"', 'return "ex2.approx.ftz.f32"'
    ),
    "exp flushes subnormal numbers on AMD": Fault(
        "targets/amd/codegen/elementary.py",
        "def exp2_with_subnormals(x: Number) -> Number:\n",
        "def exp2_with_subnormals(x: Number) -> Number:\n"
        '    return Number(x.builder, x.builder.emit("exp2", x.value))\n',
        "gfx942",
    ),
    "multiple_of after a branch holds for every element": Fault(
        "analysis/integers/alignment.py", "._replace(hides_runs=_is_cut(a, both) or _is_cut(b, both))", ""
    ),
    "a false hint lets a load be realigned": Fault(
        "analysis/accesses.py",
        "return self._reading(self.analysis.divisors)",
        "return self._reading(self.analysis.divisors, believes_hints=True)",
    ),
    "no proxy fence covers global memory": Fault(
        "targets/nvidia/printer.py", '"fence.proxy.async.global;"', '"fence.proxy.async.shared::cta;"'
    ),
    "assembly sees a producer's warps": Fault("schedule/roles.py", "counts_warps(facts.function):", "None:"),
    "assembly sees doubled warps": Fault("planner/warps.py", " and not counts_computing_warps(function)", ""),
    "negating zero gives +0.0": Fault("language/arithmetic.py", "_sub(-0.0, x)", "_sub(0.0, x)"),
    "the constant -0.0 is +0.0": Fault("language/conversion.py", "else float(zero)", "else 0.0"),
    "two arguments are taken to be apart": Fault(
        "memory/hazards.py",
        "    if earlier.footprint is None or",
        "    if earlier.roots and later.roots and set(earlier.roots).isdisjoint(later.roots):\n"
        "        return False\n"
        "    if earlier.footprint is None or",
    ),
    "shifted stores are not ordered": Fault(
        "memory/hazards.py",
        "    if earlier.footprint is None or",
        "    if earlier.writes and later.writes and earlier.threads and earlier.threads == later.threads:\n"
        "        return False\n"
        "    if earlier.footprint is None or",
    ),
    "no barrier follows an acquire": Fault("memory/hazards.py", "acquires=acquires(op)", "acquires=False"),
    "a release does not wait for loads": Fault(
        "memory/hazards.py",
        "for the whole program\n        return True",
        "for the whole program\n        return earlier.writes",
    ),
    "lanes combine in their own order": Fault("lower/reductions.py", "if _commutes(self.op.blocks[0]):", "if True:"),
    "lanes combine in their own order on AMD": Fault(
        "lower/reductions.py", "if _commutes(self.op.blocks[0]):", "if True:", "gfx942"
    ),
    "a reduction takes in its tile's padding": Fault(
        "passes/extents.py", "op.operands = [self._filled(builder, first, axes, identity)]", "pass"
    ),
    "a pipelined loop runs the trip that breaks": Fault("passes/breaks.py", "inclusive=False", "inclusive=True"),
    "a continue ends its loop": Fault(
        "frontend/statements.py", "isinstance(node, ast.Break)", 'hasattr(node, "lineno")'
    ),
    "two kinds of MFMA follow too closely": Fault(
        "targets/amd/module.py", "if hazards.reads_sums_too_soon(code.assembly, self.timing):", "if False:", "gfx950"
    ),
}


def with_fault(fault):
    """The text of the fault's file."""
    text = (SOURCE / "treadle" / fault.file).read_text()
    assert text.count(fault.right) == 1, f"{fault.file} no longer has, just once: {fault.right}"
    return text.replace(fault.right, fault.wrong)


def first_line(source, *arguments):
    """Of the fuzzer's output, with the compiler in the folder `source`."""
    command = [sys.executable, "-u", "-m", "treadle.fuzz", "--shrink", "0", "--jobs", "1", *map(str, arguments)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(source), "TMPDIR": folder}, "text": True}
        with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as run:
            line = run.stdout.readline()
            run.kill()
    return line.strip()


def first_failure(fault, count):
    """The number of kernels up to the first that fails, and how it fails."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(SOURCE / "treadle", Path(folder, "treadle"))
        Path(folder, "treadle", fault.file).write_text(with_fault(fault))
        found = re.fullmatch(r"seed (\d+): (.*)", first_line(folder, "--target", fault.target, "--count", count))
    if found is None:
        return f"over {count}", "not found"
    without_fault = first_line(SOURCE, "--target", fault.target, "--first", found[1], "--count", 1)
    assert without_fault.endswith(": 0 failed"), f"the compiler itself fails: {without_fault}"
    return int(found[1]) + 1, found[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the faults' names")
    parser.add_argument("--count", type=int, default=1500, help="the most kernels for each")
    options = parser.parse_args()
    print("| Fault | Target | Kernels | Found as |\n|-|-|-|-|")
    for name, fault in FAULTS.items():
        if not options.names or any(part in name for part in options.names):
            kernels, how = first_failure(fault, options.count)
            print(f"| {name[0].upper()}{name[1:]} | {fault.target} | {kernels} | {how} |", flush=True)


if __name__ == "__main__":
    main()
