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
import torch.nn.functional as F

COMPILERS = {"treadle": [sys.executable, "-m", "treadle", "run"], "triton": [sys.executable]}
MOST_CONFIGS = int(os.environ.get("MOST_CONFIGS", 0))
TOLERANCE = 1e-2  # of the norm of the difference, relative to Triton's result: about two roundings to bf16


def liger_cases(device="cuda", rows=8192, width=4096, vocabulary=32000):
    """By name, a function that gives (the operation, its tensors)."""

    def normal(*shape, scale=1.0, dtype=torch.bfloat16):
        return (torch.randn(shape, device=device, dtype=dtype) * scale).requires_grad_()

    def op(name, *settings):
        import liger_kernel.ops

        return lambda *tensors: getattr(liger_kernel.ops, f"Liger{name}Function").apply(*tensors, *settings)

    def labels(count):
        return torch.randint(vocabulary, (count,), device=device)

    def distribution():
        return normal(rows // 4, vocabulary, dtype=torch.float32).detach().softmax(-1)

    def log_distribution():
        return distribution().log().requires_grad_()

    def hidden(*weights):
        return normal(rows, width), *(normal(size) for size in weights)

    def gated():
        return normal(rows, width * 7 // 2), normal(rows, width * 7 // 2)

    def rotary(*batch):
        angles = torch.randn(*batch, rows, 64, device=device).tile(2)
        q, k = (normal(1, rows, heads, 128).detach().transpose(1, 2).requires_grad_() for heads in (32, 8))
        return q, k, angles.cos().bfloat16(), angles.sin().bfloat16()

    return {
        "rms_norm": lambda: (op("RMSNorm", 1e-6), hidden(width)),
        "layer_norm": lambda: (op("LayerNorm", 1e-6), hidden(width, width)),
        "fused_add_rms_norm": lambda: (op("FusedAddRMSNorm", 1e-6), (normal(rows, width), *hidden(width))),
        # In f32, since it sums gradients with atomics in its own type: in bf16 their order alone makes 2%.
        "group_norm": lambda: (
            op("GroupNorm", 64, 16, 1e-6),
            [normal(*shape, dtype=torch.float32) for shape in ((rows // 64, 64, width), (64,), (64,))],
        ),
        "poly_norm": lambda: (op("PolyNorm"), (*hidden(3), normal(1).detach()[0].requires_grad_())),
        "dyt": lambda: (op("DyT"), hidden(1, width, width)),
        "swiglu": lambda: (op("SiLUMul"), gated()),
        "geglu": lambda: (op("GELUMul"), gated()),
        "relu_squared": lambda: (op("ReLUSquared"), hidden()),
        "rope": lambda: (op("Rope"), rotary(1)),
        "qwen2vl_mrope": lambda: (op("Qwen2VLMRope", [16, 24, 24]), rotary(3, 1)),
        "softmax": lambda: (op("Softmax"), hidden()),
        "sparsemax": lambda: (op("Sparsemax", -1), (normal(rows // 4, width, dtype=torch.float32),)),
        "cross_entropy": lambda: (op("CrossEntropy", None), (normal(rows, vocabulary), labels(rows))),
        "fused_linear_cross_entropy": lambda: (
            op("FusedLinearCrossEntropy"),
            (normal(rows // 2, width // 4), normal(vocabulary, width // 4, scale=0.03), labels(rows // 2)),
        ),
        "kl_div": lambda: (op("KLDivLoss"), (log_distribution(), distribution())),
        "jsd": lambda: (op("JSD"), (log_distribution(), log_distribution().detach())),
        "tvd": lambda: (op("TVDLoss"), (distribution().requires_grad_(), distribution())),
        "embedding": lambda: (op("Embedding"), (normal(vocabulary, width // 4, dtype=torch.float32), labels(rows))),
    }


def fla_cases(device="cuda", batch=4, length=4096, heads=16, size=128):
    def op(package, name):
        return getattr(__import__(f"fla.ops.{package}", fromlist=[name]), name)

    def noise(*tail):
        return torch.randn(batch, length, *tail, device=device)

    def qkv():
        q, k, v = (noise(heads, size) for _ in range(3))
        return [tensor.bfloat16().requires_grad_() for tensor in (F.normalize(q, dim=-1), F.normalize(k, dim=-1), v)]

    def decay(*tail):
        return (F.logsigmoid(noise(*tail)) / 16).requires_grad_()

    def beta():
        return noise(heads).sigmoid().bfloat16().requires_grad_()

    def states():
        return noise(heads * size).requires_grad_(), decay(heads * size)

    return {
        "chunk_gated_delta_rule": lambda: (
            op("gated_delta_rule", "chunk_gated_delta_rule"),
            (*qkv(), decay(heads), beta()),
        ),
        "chunk_delta_rule": lambda: (op("delta_rule", "chunk_delta_rule"), (*qkv(), beta())),
        "chunk_gla": lambda: (op("gla", "chunk_gla"), (*qkv(), decay(heads, size))),
        "chunk_retention": lambda: (op("retention", "chunk_retention"), qkv()),
        "chunk_linear_attn": lambda: (
            lambda *tensors: op("linear_attn", "chunk_linear_attn")(*tensors, normalize=False),
            qkv(),
        ),
        "chunk_hgrn": lambda: (op("hgrn", "chunk_hgrn"), states()),
        "fused_recurrent_hgrn": lambda: (op("hgrn", "fused_recurrent_hgrn"), states()),
        "fused_recurrent_gla": lambda: (op("gla", "fused_recurrent_gla"), (*qkv(), decay(heads, size))),
        "parallel_attn": lambda: (op("attn", "parallel_attn"), qkv()),
    }


def inductor_cases(device="cuda", rows=8192, width=4096):
    """Plain torch functions, for which `torch.compile` writes the kernels."""

    def compiled(function, *shapes, **settings):
        def tensor(shape):
            return torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)

        return lambda: (torch.compile(function, fullgraph=True, **settings), list(map(tensor, shapes)))

    def loss(logits):
        return F.cross_entropy(logits.float(), torch.arange(len(logits), device=device))

    def rotate(x, angles):
        halves = x.chunk(2, -1)
        return (x * angles.cos() + torch.cat((-halves[1], halves[0]), -1) * angles.sin()).transpose(1, 2).contiguous()

    def flex():
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, width, width, device)
        return compiled(lambda *qkv: flex_attention(*qkv, block_mask=mask), *[(4, 16, width, 128)] * 3)()

    hidden, image = (rows, width), (rows // 128, 128, 56, 56)
    return {
        "layer_norm": compiled(lambda x, w, b: F.layer_norm(x, [width], w, b), hidden, width, width),
        "rms_norm": compiled(
            lambda x, r, w: F.rms_norm(x + r, [width // 4], w), *[(rows * 4, width // 4)] * 2, width // 4
        ),
        "batch_norm": compiled(lambda x, w, b: F.batch_norm(x, None, None, w, b, True).relu(), image, 128, 128),
        "softmax": compiled(lambda x: (x * 0.1).softmax(-1), hidden),
        "cross_entropy": compiled(loss, (rows, 50257)),
        "bias_gelu": compiled(lambda x, b: F.gelu(x + b), hidden, width),
        "rope": compiled(rotate, (4, rows // 4, 32, 128), (rows // 4, 1, 128)),
        "cumsum": compiled(lambda x: x.float().cumsum(1), hidden),
        "transpose_add": compiled(lambda x, y: x.T + y, hidden[::-1], hidden),
        "flex_attention": flex,
    }


def all_cases(liger=None, fla=None):
    libraries = {"liger": liger or liger_cases(), "fla": fla or fla_cases(), "inductor": inductor_cases()}
    return {f"{library}/{name}": build for library, cases in libraries.items() for name, build in cases.items()}


def make_step(build):
    """A function that runs forward and backward, and gives the outputs and the gradients."""
    torch.manual_seed(0)
    operation, tensors = build()
    trained, seeds = [tensor for tensor in tensors if tensor.requires_grad], []

    def step():
        results = operation(*tensors)
        results = results if isinstance(results, tuple) else (results,)
        outputs = [result for result in results if isinstance(result, torch.Tensor) and result.requires_grad]
        if not seeds:
            seeds.extend(torch.randn_like(output) if output.dim() else torch.ones_like(output) for output in outputs)
        return [*outputs, *torch.autograd.grad(outputs, trained, seeds)]

    return step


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
