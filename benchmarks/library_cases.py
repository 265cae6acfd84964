"""The operations that libraries.py measures, with their tensors."""

import torch
import torch.nn.functional as F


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
