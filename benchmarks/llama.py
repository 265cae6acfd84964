"""A small Llama with random weights trains for 20 steps, on treadle and on Triton: llama.py OUT.json

Once with Liger's kernels and once under torch.compile. It needs a GPU, Triton and liger-kernel, and fails if the
losses differ or if Triton's native library is loaded under treadle.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from libraries import COMPILERS
from torch import nn

TOLERANCE = 5e-3  # relative, for every step's loss, under bf16 autocast


class Plain:
    """The operations that Liger replaces."""

    def norm(self, x, weight):
        return weight * (x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt())

    def rope(self, q, k, cos, sin):
        def turn(x):
            low, high = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat((-high, low), -1) * sin[:, None]

        return turn(q), turn(k)

    def gate(self, a, b):
        return F.silu(a) * b

    def loss(self, logits, labels):
        return F.cross_entropy(logits.float(), labels)


class Liger:
    def __init__(self):
        from liger_kernel import ops

        self.norm = lambda x, weight: ops.LigerRMSNormFunction.apply(x, weight, 1e-6)
        self.rope, self.gate = ops.LigerRopeFunction.apply, ops.LigerSiLUMulFunction.apply
        self.loss = lambda logits, labels: ops.LigerCrossEntropyFunction.apply(logits.float(), labels, None)[0]


class Layer(nn.Module):
    def __init__(self, ops, width):
        super().__init__()
        self.ops, self.norms = ops, nn.ParameterList(torch.ones(width) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x, cos, sin):
        normed = self.ops.norm(x, self.norms[0])
        q, k, v = (project(normed).unflatten(-1, (-1, 64)).transpose(1, 2) for project in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(*self.ops.rope(q, k, cos, sin), v, is_causal=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.ops.norm(x, self.norms[1])
        return x + self.down(self.ops.gate(self.gate(normed), self.up(normed)))


class Llama(nn.Module):
    def __init__(self, ops, width, depth, vocabulary, length):
        super().__init__()
        self.ops, self.norm = ops, nn.Parameter(torch.ones(width))
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.layers = nn.ModuleList(Layer(ops, width) for _ in range(depth))
        angles = (torch.arange(length)[None, :, None] * 10000 ** -(torch.arange(32) / 32)).tile(2)
        self.cos, self.sin = nn.Buffer(angles.cos().bfloat16()), nn.Buffer(angles.sin().bfloat16())

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return self.ops.loss(self.head(self.ops.norm(x, self.norm)).flatten(0, 1), labels.flatten())


def train(mode, device="cuda", width=512, depth=2, vocabulary=8192, length=1024, steps=20):
    torch.manual_seed(0)
    model = Llama(Liger() if mode == "liger" else Plain(), width, depth, vocabulary, length).to(device)
    forward = torch.compile(model, fullgraph=True) if mode == "compile" else model
    optimiser = torch.optim.AdamW(model.parameters(), 3e-4)
    text = torch.randint(vocabulary, (8, length + 1)).to(device)
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16):
            loss = forward(tokens, labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    native = "libtriton" in Path("/proc/self/maps").read_text()
    return {"losses": losses, "first_step_s": seconds[0], "step_s": statistics.median(seconds), "libtriton": native}


def main(destination):
    with tempfile.TemporaryDirectory() as folder:
        processes = {}
        for mode in "liger", "compile":
            for compiler, command in COMPILERS.items():
                variables = ("TREADLE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
                environment = os.environ | {name: f"{folder}/{mode}-{compiler}-{name}" for name in variables}
                arguments = [*command, __file__, "--train", mode]
                processes[mode, compiler] = subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE)
        outputs = {key: process.communicate()[0] for key, process in processes.items()}
    report, passed = {"device": torch.cuda.get_device_name()}, True
    for mode in "liger", "compile":
        if any(processes[mode, compiler].returncode for compiler in COMPILERS):
            passed = False
            print(f"{mode}: a run failed")
            continue
        report[mode] = {compiler: json.loads(outputs[mode, compiler].splitlines()[-1]) for compiler in COMPILERS}
        ours, theirs = report[mode].values()
        gap = (torch.tensor(ours["losses"]) / torch.tensor(theirs["losses"]) - 1).abs().max().item()
        passed &= gap <= TOLERANCE and not ours["libtriton"]
        print(f"{mode}: the losses differ by at most {gap:.1e}")
        for compiler, run in report[mode].items():
            losses = f"loss {run['losses'][0]:.4f} to {run['losses'][-1]:.4f}"
            print(f"  {compiler}: {losses}, first step {run['first_step_s']:.1f} s, libtriton {run['libtriton']}")
    Path(destination).write_text(json.dumps(report, indent=1))
    return not passed


if __name__ == "__main__":
    sys.exit(print(json.dumps(train(sys.argv[2]))) if sys.argv[1] == "--train" else main(sys.argv[1]))
