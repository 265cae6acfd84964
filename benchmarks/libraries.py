"""Liger, FLA and torch.compile, forward and backward, on treadle beside Triton: libraries.py OUT.json [NAME_PART ...]

It needs a GPU, Triton, liger-kernel and fla-core. Each compiler gets empty caches, and a process for each group of
operations. First steps, with their compiling and tuning, run in all processes at once; then one at a time is timed.

FLA has some 800 configurations here, which take Triton many minutes. MOST_CONFIGS=n keeps an even spread of n
for each kernel, the same for both compilers.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
from library_cases import all_cases, make_step

COMPILERS = {"treadle": [sys.executable, "-m", "treadle", "run"], "triton": [sys.executable]}
MOST_CONFIGS = int(os.environ.get("MOST_CONFIGS", 0))
TOLERANCE = 1e-2  # of the norm of the difference, relative to Triton's result: about two roundings to bf16


def microseconds(step, repeats=15, head_start_us=0):
    """With a head start, the GPU idles while the host queues the step, so the host's time does not count."""
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in spans:
        if head_start_us:
            torch.cuda.synchronize()
            torch.cuda._sleep(int(head_start_us * 2000))  # in cycles, at about 2 GHz
        start.record()
        step()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans) * 1000


def kernel_microseconds(step, repeats=3):
    """The time of each kernel in one step, torch's own included."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        microseconds(step, repeats)
    kernels = (event for event in profile.key_averages() if event.device_time_total)
    return {event.key[:80]: round(event.device_time_total / repeats, 1) for event in kernels}


def thin_out_configs(most):
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs

    def spread(tuner, keywords):
        configs = prune(tuner, keywords)
        return [configs[at] for at in sorted({(2 * n + 1) * len(configs) // (2 * most) for n in range(most)})]

    Autotuner.prune_configs = spread


def serve(path, *names):
    """Take the first steps, wait for a line, then take the timings. Many operations overwrite their inputs."""
    answers, sys.stdout = sys.stdout, sys.stderr
    cases, results = all_cases(), {}
    if MOST_CONFIGS:
        thin_out_configs(MOST_CONFIGS)
    for name in names:
        try:
            step = make_step(cases[name])
            torch.cuda.synchronize()
            start = time.perf_counter()
            tensors = step()
            torch.cuda.synchronize()
            results[name] = {"first_step_s": time.perf_counter() - start}
            results[name]["samples"] = [t.detach().flatten()[:: t.numel() // 10**6 * 2 + 1].cpu() for t in tensors]
        except Exception:
            results[name] = {"error": traceback.format_exc()[-600:]}
        step = tensors = None
        torch.cuda.empty_cache()
    print(file=answers, flush=True)
    input()
    for name, result in results.items():
        if "error" not in result:
            step = make_step(cases[name])
            microseconds(step, 3)
            result["us"] = microseconds(step)
            result["device_us"] = microseconds(step, 7, min(2 * result["us"] + 2000, 15000))
            result["kernels_us"] = kernel_microseconds(step)
    torch.save(results, path)


def measure(groups, folder):
    """{compiler: {name: result}}"""
    workers = []
    for number, names in enumerate(groups):
        for compiler, command in COMPILERS.items():
            path = Path(folder, f"{compiler}-{number}")
            caches = {f"{tool}_CACHE_DIR": f"{path}.{tool}" for tool in ("TREADLE", "TRITON", "TORCHINDUCTOR")}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen([*command, __file__, "--serve", path, *names], env=os.environ | caches, **pipes)
            workers.append((compiler, names, path, process))
    for *_, process in workers:
        process.stdout.readline()
    results = {compiler: {} for compiler in COMPILERS}
    for compiler, names, path, process in workers:
        process.communicate(b"\n")
        failed = {name: {"error": f"the process ended with status {process.returncode}"} for name in names}
        results[compiler] |= torch.load(path) if path.exists() else failed
    return results


def compare(ours, theirs):
    row = {"treadle": ours, "triton": theirs}
    if "error" not in ours and "error" not in theirs:
        pairs = zip(ours["samples"], theirs["samples"], strict=True)
        errors = [((a.double() - b.double()).norm() / b.double().norm().clamp(min=1e-30)).item() for a, b in pairs]
        row["difference"] = torch.tensor(errors).max().item()
        row |= {"speedup": theirs["us"] / ours["us"], "device_speedup": theirs["device_us"] / ours["device_us"]}
    for result in ours, theirs:
        result.pop("samples", None)
    return row


def main(destination, *name_parts):
    names = [name for name in all_cases() if not name_parts or any(part in name for part in name_parts)]
    shared = {}  # operations that compile quickly share a process
    for name in names:
        shared.setdefault(name if "fla/" in name or "flex" in name else name.split("/")[0], []).append(name)
    groups = list(shared.values())
    with tempfile.TemporaryDirectory() as folder:
        results = measure(groups, folder)
    rows = {name: compare(results["treadle"][name], results["triton"][name]) for name in names}
    report = {"device": torch.cuda.get_device_name(), "most_configs": MOST_CONFIGS, "cases": rows}
    Path(destination).write_text(json.dumps(report, indent=1))
    print(f"{'':34}{'difference':>10}{'treadle us':>12}{'Triton us':>11}{'speed':>7}", end="")
    print(f"{'on the device alone':>23}   first step, s")
    for name, row in rows.items():
        ours, theirs = row["treadle"], row["triton"]
        if "speedup" in row:
            times = f"{ours['us']:12.0f}{theirs['us']:11.0f}{row['speedup']:6.2f}x"
            times += f"{ours['device_us']:8.0f}{theirs['device_us']:8.0f}{row['device_speedup']:6.2f}x"
            print(f"{name:34}{row['difference']:10.1e}{times}{ours['first_step_s']:8.1f}{theirs['first_step_s']:8.1f}")
        else:
            print(name, *(f"{compiler}: {row[compiler].get('error', 'ran')}" for compiler in COMPILERS), sep="\n  ")
    right = [row for row in rows.values() if row.get("difference", 1) <= TOLERANCE]
    print(f"{len(right)} of {len(rows)} match")
    for figure in ("speedup", "device_speedup") if right else ():
        print(f"geometric mean of {figure}: {statistics.geometric_mean(row[figure] for row in right):.2f}x")
    return len(right) != len(rows)


if __name__ == "__main__":
    sys.exit(serve(*sys.argv[2:]) if sys.argv[1] == "--serve" else main(*sys.argv[1:]))
