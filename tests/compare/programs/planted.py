"""Runs a program with faults planted in treadle, for `treadle compare` to find.

treadle compare planted.py --wrong KERNEL --slow KERNEL PROGRAM [ARGUMENTS]...
"""

import argparse
import runpy
import sys
from pathlib import Path

import triton  # noqa: F401

from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.specialization import Specialization


def make_wrong(names):
    """In each, the last product of floats becomes a sum."""
    trace = Specialization.__init__

    def trace_wrongly(self, source, *args):
        trace(self, source, *args)
        if source.__name__ in names:
            products = [op for op in self.function.walk() if op.opcode == "mul" and op.result.dtype.is_float]
            products[-1].opcode = "add"

    Specialization.__init__ = trace_wrongly


def make_slow(name):
    """The GPU idles for about 200 us after each of its launches."""
    import torch

    make_launcher = CompiledKernel.launcher

    def make_slow_launcher(self, *args):
        launcher = make_launcher(self, *args)

        def launch(*slots):
            kernel = launcher(*slots)
            torch.cuda._sleep(400_000)
            return kernel

        return launch if self.name == name else launcher

    CompiledKernel.launcher = make_slow_launcher


parser = argparse.ArgumentParser()
parser.add_argument("--wrong")
parser.add_argument("--slow")
parser.add_argument("program", nargs=argparse.REMAINDER)
options = parser.parse_args()
if options.wrong:
    make_wrong(options.wrong.split(","))
if options.slow:
    make_slow(options.slow)
sys.argv = options.program
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
