"""Runs every case with whichever `triton` is importable, and saves each result's type and bits.

    PYTHONPATH=TRITON_3.9 python record.py sm90 triton.pickle    # Triton's PTX, in treadle's simulator
    treadle run record.py sm90 treadle.pickle

It needs no GPU. A third argument keeps only the expressions that this regular expression finds.
"""

import itertools
import linecache
import multiprocessing
import os
import pickle
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl
from expressions import LANES, TYPES, Case, language_cases, library_cases, special_values
from triton.language.extra import libdevice

IS_TREADLE = tl.__name__.startswith("treadle")
BATCH = 24
KERNEL = """
@triton.jit
def kernel(xs, ys, spare, values, types):
    i, program = tl.arange(0, 32), tl.program_id(0)
    xs = xs.to(tl.pointer_type(tl.{x}))
    x, y = tl.load(xs + i), tl.load(ys.to(tl.pointer_type(tl.{y})) + program * 32 + i)
"""
STATEMENT = """
    spare += 2048
    result = {expression}
    tl.store((values + {number} * 2048).to(tl.pointer_type(result.dtype)) + program * 32 + i, result)
    tl.store(types + {number}, number_of(result.dtype))
"""


@triton.constexpr_function
def number_of(type):
    return [getattr(tl, name) for name in TYPES].index(type)


@triton.jit
def stored(value, type: tl.constexpr, spare):
    """What memory of this type holds after a store, as an integer if it is boolean."""
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(spare.to(tl.pointer_type(type)) + at, value)
    tl.debug_barrier()
    return tl.load(spare.to(tl.pointer_type(tl.int8 if type == tl.int1 else type)) + at)


@triton.jit
def updated(atomic: tl.constexpr, old, value, spare):
    pointers = spare.to(tl.pointer_type(old.dtype)) + tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(pointers, old)
    tl.debug_barrier()
    atomic(pointers, value)
    tl.debug_barrier()
    return tl.load(pointers)


def kernel_of(cases):
    statements = [STATEMENT.format(expression=case.expression, number=number) for number, case in enumerate(cases)]
    text = KERNEL.format(x=cases[0].x, y=cases[0].y) + "".join(statements)
    linecache.cache["<sweep>"] = (len(text), None, text.splitlines(keepends=True), "<sweep>")
    scope = {"tl": tl, "triton": triton, "libdevice": libdevice, "__name__": __name__}
    scope |= {"number_of": number_of, "stored": stored, "updated": updated}
    exec(compile(text, "<sweep>", "exec"), scope)
    return scope["kernel"]


def run_together(cases, target):
    """The cases have the same types and options, and become one kernel."""
    inputs = special_values(cases[0].x), special_values(cases[0].y).repeat(LANES)
    spare, values = np.zeros((2, len(cases) + 1, LANES * LANES), np.uint64)
    types = np.zeros(len(cases), np.int32)
    arguments = [torch.from_numpy(array.view(np.int32)) for array in (*inputs, spare, values, types)]
    options = {"num_warps": 1, "enable_reflect_ftz": cases[0].flush, "enable_fp_fusion": True}
    if IS_TREADLE:
        kernel_of(cases)[(LANES,)](*arguments, **options)
    else:
        run_launch = partial(simulate, checks=target.startswith("gfx"))
        launch(kernel_of(cases), target, run_launch, (LANES,), *arguments, **options)
    names = [list(TYPES)[number] for number in types]
    return [(name, row.view(TYPES[name])[: LANES * LANES]) for name, row in zip(names, values, strict=False)]


def culprit_of(error, cases):
    """The case that the error is about, if that is known."""
    if len(cases) == 1:
        return cases[0]
    if getattr(error, "node", None) and "def kernel" in error.src:
        return cases[(error.node.lineno - 5) // 5]  # after the kernel's own four lines, each case has five
    return None


def attempt(cases, target, pipe):
    for stream in sys.stdout, sys.stderr:  # a failed pass of Triton's prints all its IR
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    results, waiting = {}, list(cases)
    while waiting:
        try:
            results.update(zip(waiting, run_together(waiting, target), strict=True))
            waiting = []
        except Exception as error:
            culprit = culprit_of(error, waiting)
            if culprit is None:
                break
            waiting.remove(culprit)
            results[culprit] = ("refused", f"{type(error).__name__}: {str(error)[-300:]}")
    pipe.send(results)


def run(cases, target):
    """In a process of its own, since Triton ends it for some types. Cases that fail together are run in halves."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=attempt, args=(cases, target, sender))
    child.start()
    sender.close()
    try:
        results = receiver.recv()
    except EOFError:
        results = {cases[0]: ("refused", "a crash")} if len(cases) == 1 else {}
    child.join()
    left = [case for case in cases if case not in results]
    for half in filter(None, (left[::2], left[1::2])):
        results |= run(half, target)
    return results


if __name__ == "__main__":
    target, path, pattern = (*sys.argv[1:], "")[:3]
    os.environ["TREADLE_TARGET"] = target
    if not IS_TREADLE:
        sys.path.insert(0, str(Path(__file__).parents[1]))
        from simulator_on_triton import launch, simulate
    run_together([Case("x + y", "int32", "int32")], target)  # so that each process starts with all imports done
    wanted = [case for case in (*language_cases(), *library_cases()) if re.search(pattern, case.expression)]
    recorded = {}
    for _, group in itertools.groupby(sorted(wanted, key=lambda case: case[1:]), key=lambda case: case[1:]):
        alike = list(group)
        for start in range(0, len(alike), BATCH):
            recorded |= run(alike[start : start + BATCH], target)
    Path(path).write_bytes(pickle.dumps(recorded))
