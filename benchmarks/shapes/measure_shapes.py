"""Times plain kernels at many shapes, as the yardstick's are timed: measure_shapes.py OUT.json [NAME_PART ...]

A case's library is cuBLAS or cuDNN, or else a copy that moves as many bytes.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "yardstick"))
sys.path.insert(0, str(Path(__file__).parents[1] / "styles"))

import cases
import drawn_shapes
import kernels
import measure
import row_kernels
import torch
import torch.nn.functional as F
from cases import Case, blank, configs, normal, tiles
from measure_styles import paged
from triton import next_power_of_2

# By the most rows that they are tried on.
MATMUL_TILES = {
    16: tiles((16, 32, 256, 4, 4), (16, 64, 128, 4, 5), (16, 128, 128, 4, 4)),
    256: tiles((32, 64, 128, 4, 5), (64, 64, 128, 4, 5), (64, 128, 64, 4, 5), (128, 128, 64, 4, 4)),
    sys.maxsize: tiles((64, 64, 128, 4, 4), (64, 128, 64, 4, 4), (128, 128, 64, 4, 4), (128, 256, 64, 8, 3)),
}
WIDE_HEAD_TILES = configs("BM BN num_warps num_stages", (128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 4, 2))
STEPS = configs("BLOCK num_warps", (2048, 8), (8192, 16))
LONGEST_TILE = 16384
FP8 = torch.float8_e4m3fn


def copy_of(moved_bytes):
    source, destination = (blank(moved_bytes // 2, dtype=torch.uint8) for _ in range(2))
    return partial(destination.copy_, source)


def matmul(m, n, k):
    return cases.matmul(m, n, k, next(choices for most, choices in MATMUL_TILES.items() if m <= most))


def attention(heads, length, size, is_causal):
    case = cases.attention(heads, length, size, is_causal)
    return replace(case, configs=WIDE_HEAD_TILES) if size > 128 else case


def decoding(sequences, heads, longest, size=128):
    keys = int(torch.linspace(longest / 2, longest, sequences).int().sum())
    return replace(paged(sequences, heads, longest, size), library=copy_of(4 * keys * heads * size))


def one_tile(width):
    """The warps with which a thread has about 4, 16 or 64 elements."""
    block = next_power_of_2(width)
    warps = sorted({min(max(block // (32 * each), 1), 16) for each in (4, 16, 64)})
    return [{"BLOCK": block, "num_warps": count} for count in warps]


def softmax(m, n):
    x, out = normal(m, n), blank(m, n)
    kernel, choices = (kernels.softmax, one_tile(n)) if n <= LONGEST_TILE else (row_kernels.softmax_in_steps, STEPS)
    return Case(partial(kernel[(m,)], x, out, n), choices, [out], [x.float().softmax(1)], copy_of(4 * m * n))


def norm(m, n):
    x, weight, bias, out = normal(m, n), normal(n), normal(n), blank(m, n)
    if n <= LONGEST_TILE:
        launch, choices = partial(kernels.layer_norm[(m,)], x, weight, bias, out, n, 1e-5), one_tile(n)
        expected = F.layer_norm(x.float(), (n,), weight.float(), bias.float())
    else:
        launch, choices = partial(row_kernels.rms_norm_in_steps[(m,)], x, weight, out, n, 1e-5), STEPS
        expected = F.rms_norm(x.float(), (n,), weight.float(), 1e-5)
    return Case(launch, choices, [out], [expected], copy_of(4 * m * n))


def quantise(m, n):
    """Only the scales are checked here, since torch cannot test fp8 for NaNs. The tests check the elements."""
    x, out, scales = normal(m, n), blank(m, n, dtype=FP8), blank(m, dtype=torch.float32)
    is_short = n <= LONGEST_TILE
    kernel, choices = (row_kernels.quantise, one_tile(n)) if is_short else (row_kernels.quantise_in_steps, STEPS)
    launch = partial(kernel[(m,)], x, out, scales, n)
    return Case(launch, choices, [scales], [x.float().abs().amax(1) / 448], copy_of(3 * m * n + 4 * m))


def chain(in_a_graph, links=10, m=16, n=4096):
    """Twenty small kernels, each of which reads what the one before wrote: a norm, and a sum with its input."""
    weight, bias = normal(n, dtype=torch.float32), normal(n, dtype=torch.float32)
    states = [normal(m, n, dtype=torch.float32) for _ in range(links + 1)]
    normed, expected = torch.empty_like(states[0]), states[0]
    for _ in range(links):
        expected = expected + F.layer_norm(expected, (n,), weight, bias)

    def launch():
        for link in range(links):
            kernels.layer_norm[(m,)](states[link], weight, bias, normed, n, 1e-5, n, num_warps=8)
            kernels.add[(m * n // 1024,)](states[link], normed, states[link + 1], m * n, 1024)

    if not in_a_graph:
        return Case(launch, [{}], states[-1:], [expected], None)
    launch()  # compiles, which a capture does not allow
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    return Case(graph.replay, [{}], states[-1:], [expected], None)


def named(builder, shapes):
    def spelt(shape):
        return "x".join(str(size) for size in shape if not isinstance(size, bool)) + "-causal" * (shape[-1] is True)

    return {f"{builder.__name__}/{spelt(shape)}": partial(builder, *shape) for shape in shapes}


CASES = {
    **named(matmul, sorted(drawn_shapes.matmuls())),
    **named(attention, sorted(drawn_shapes.attentions())),
    **named(decoding, drawn_shapes.DECODING),
    **named(softmax, drawn_shapes.rows()),
    **named(norm, drawn_shapes.rows()),
    **named(quantise, drawn_shapes.rows()),
    "chain/stream": partial(chain, in_a_graph=False),
    "chain/graph": partial(chain, in_a_graph=True),
}

if __name__ == "__main__":
    measure.CASES = CASES
    sys.exit(measure.main(*sys.argv[1:]))
