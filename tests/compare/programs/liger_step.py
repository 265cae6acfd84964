"""Two training steps of a small block with Liger's norm, gate and loss. It prints the losses."""

import torch
from liger_kernel.ops import LigerCrossEntropyFunction, LigerRMSNormFunction, LigerSiLUMulFunction

device = "cuda" if torch.cuda.is_available() else "cpu"
rows, width, words = (4096, 2048, 32000) if device == "cuda" else (4, 64, 100)
torch.manual_seed(0)
x = torch.randn(rows, width, device=device, dtype=torch.bfloat16)
labels = torch.randint(words, (rows,), device=device)
shapes = [(width,), (width, width), (width, width), (width, words)]
norm, gate, up, head = weights = [(torch.randn(shape).to(x) / width**0.5).requires_grad_() for shape in shapes]

for _ in range(2):
    hidden = LigerRMSNormFunction.apply(x, 1 + norm, 1e-6)
    hidden = LigerSiLUMulFunction.apply(hidden @ gate, hidden @ up)
    loss = LigerCrossEntropyFunction.apply(hidden @ head, labels, None)[0]
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.data -= 0.1 * gradient
    print(loss.item())
