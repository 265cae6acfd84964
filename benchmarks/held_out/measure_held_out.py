"""Checks and times the held-out kernels with whichever compiler `import triton` gives.

Each case first runs in a process of its own, which fills the compile cache and keeps a crash or a hang from the other
cases. Those that are right are then captured in CUDA graphs, checked again and timed, one after another.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import held_out_cases
import sealed_cases
import torch
import triton

REPLAYS, ROUNDS = 25, 3
SWEPT_BYTES = 384 << 20  # several times any L2, and slow enough to read that the host gets ahead of the GPU


def builders(tiny, tables=(held_out_cases.SIZES, sealed_cases.SIZES)):
    """By the name of each case, the function that makes it."""
    found = {}
    for table in tables:
        for builder, sizes in table.items():
            name = builder.__name__.replace("_", "-")
            small, large = sizes[2:] if tiny else sizes[:2]
            found[f"small/{name}"] = partial(builder, *small)
            found[f"large/{name}"] = partial(builder, *large)
    return found


def build(name, tiny):
    torch.set_default_device("cpu" if tiny else "cuda")
    torch.manual_seed(0)
    return builders(tiny)[name]()


def first_run(name, tiny):
    case = build(name, tiny)
    case.reset()
    start = time.perf_counter()
    output = case.run()
    return {"first_call_s": time.perf_counter() - start, "worst_row": case.check(output)}


def replay_microseconds(graph, case, swept):
    """The median time of a replay. Reading `swept` empties L2, and leaves nothing in it to be written back."""
    time.sleep(0.03)  # lets the clocks recover from the last round
    events = []
    for _ in range(REPLAYS):
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        case.reset()
        swept.sum()
        before.record()
        graph.replay()
        after.record()
        events.append((before, after))
    torch.cuda.synchronize()
    return 1000 * statistics.median(before.elapsed_time(after) for before, after in events)


def timed(name):
    case = build(name, tiny=False)
    case.reset()
    case.run()  # loads and autotunes, which a capture does not allow
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = case.run()
    output.fill_(float("nan"))
    case.reset()
    graph.replay()
    worst_row = case.check(output)
    swept = torch.zeros(SWEPT_BYTES // 4, dtype=torch.float32)
    rounds = [replay_microseconds(graph, case, swept) for _ in range(ROUNDS)]
    return {"us": statistics.median(rounds), "spread": max(rounds) / min(rounds) - 1, "worst_row": worst_row}


def attempt(step, *arguments):
    try:
        return step(*arguments)
    except Exception as error:  # one failing case must not hide the others
        return {"error": f"{type(error).__name__}: {str(error)[-400:]}"}


def first_runs(names, options):
    """A forked child can use CUDA only while its parent has not."""
    results = {}
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        pending = {name: pool.apply_async(attempt, (first_run, name, options.tiny)) for name in names}
        for name, result in pending.items():
            try:
                results[name] = result.get(options.patience)
            except multiprocessing.TimeoutError:
                results[name] = {"error": f"it crashed, or gave no answer in {options.patience:g} s"}
    return results


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, help="the folder that fetch.py filled")
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("parts", nargs="*", default=[""], help="run only the cases whose names have one of these")
    parser.add_argument("--tiny", action="store_true", help="only check, at tiny sizes, with CPU tensors")
    parser.add_argument("--sealed", action="store_true", help="run the cases of sealed_cases.py instead")
    parser.add_argument("--jobs", type=int, default=1, help="how many cases compile at once")
    parser.add_argument("--patience", type=float, default=90, help="seconds to wait for a case's first run")
    options = parser.parse_intermixed_args()
    cases = sealed_cases if options.sealed else held_out_cases
    options.names = [
        name for name in builders(options.tiny, [cases.SIZES]) if any(part in name for part in options.parts)
    ]
    if not options.names:
        parser.error(f"no case's name has any of: {', '.join(options.parts)}")
    if not options.sources.is_dir():
        parser.error(f"{options.sources} is not a folder: fetch.py makes it")
    return options


def main():
    options = parse_arguments()
    sys.path.insert(0, str(options.sources))
    if options.tiny:  # some wrappers ask about the card
        torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=1, name="none")
        torch.cuda.device = nullcontext

    results = first_runs(options.names, options)
    for name, result in results.items():
        if not options.tiny and "error" not in result:
            result |= attempt(timed, name)

    compiler = f"{triton.jit.__module__.partition('.')[0]} {triton.__version__}"
    device = "the CPU" if options.tiny else torch.cuda.get_device_name()
    options.out.write_text(json.dumps({"compiler": compiler, "device": device, "cases": results}, indent=1) + "\n")
    errors = {name: result["error"] for name, result in results.items() if "error" in result}
    for name, error in errors.items():
        print(f"{name}: {error}")
    print(f"{compiler} on {device}: {len(results) - len(errors)} of {len(results)} cases are right")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
