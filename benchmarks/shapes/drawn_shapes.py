"""The shapes of the sweep. Those of matmuls and attention are drawn at random, always the same."""

import random

# The outputs and inputs of each model's linear layers.
LAYERS = {
    "GPT-2": [(2304, 768), (3072, 768), (768, 3072), (50257, 768)],
    "BERT-large": [(1024, 1024), (4096, 1024), (1024, 4096)],
    "Whisper-large": [(1280, 1280), (5120, 1280), (1280, 5120)],
    "Phi-3-mini": [(9216, 3072), (16384, 3072), (3072, 8192)],
    "Falcon-7B": [(4672, 4544), (18176, 4544), (4544, 18176)],
    "Qwen2.5-7B": [(4608, 3584), (18944, 3584), (3584, 18944)],
    "Llama-3-8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Llama-3-70B, on four cards": [(2560, 8192), (8192, 2048), (14336, 8192), (8192, 7168)],
    "DeepSeek-V3": [(1536, 7168), (576, 7168), (7168, 2048), (24576, 1536)],
}
# The ends of the ranges, which a draw seldom meets; few tiles with a long sum; and less than one wave.
MATMUL_EDGES = [(1, 4096, 4096), (16384, 4096, 4096), (512, 512, 32768), (1024, 1024, 1024)]
ATTENTION_EDGES = [(1, 128, 64, False), (128, 128, 128, True), (1, 32768, 128, True)]
DECODING = [(1, 8, 32768), (4, 8, 16384), (16, 8, 4096), (64, 8, 2048)]  # sequences, heads, and the longest's keys
WIDTHS = (32, 128, 768, 4096, 14336, 50257, 262144)
ELEMENTS = 1 << 25  # of a case over rows: 64 MB of bf16
MAX_ATTENTION_OPERATIONS = 1 << 42  # several milliseconds


def matmuls(count=60):
    """Rows, outputs and inputs. Rows are even on a scale of logarithms, and every other count is a power of two."""
    rng, found = random.Random(0), {}
    layers = [layer for model in LAYERS.values() for layer in model]
    while len(found) < count:
        exponent = rng.uniform(0, 14)
        rows = round(2**exponent) if len(found) % 2 else 2 ** round(exponent)
        found[rows, *rng.choice(layers)] = None
    return [*found, *MATMUL_EDGES]


def attentions(count=24):
    """Heads, length, the size of a head, and whether it is causal."""
    rng, found = random.Random(0), {}
    while len(found) < count:
        heads, length = round(2 ** rng.uniform(0, 7)), 128 * round(2 ** rng.uniform(0, 8))
        size, is_causal = rng.choice((64, 128, 256)), rng.random() < 0.5
        if 4 * heads * length * length * size <= MAX_ATTENTION_OPERATIONS:
            found[heads, length, size, is_causal] = None
    return [*found, *ATTENTION_EDGES]


def rows():
    """Their count and width."""
    return [(ELEMENTS // width, width) for width in WIDTHS]
