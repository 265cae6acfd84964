"""Forks before the GPU is used, after torch has used it, and after treadle has; says what a child's launches do."""

import os
import signal
import sys

import torch

import treadle
import treadle.language as tl


@treadle.jit
def count(x):
    tl.store(x + tl.arange(0, 4), tl.arange(0, 4))


def outcome(x):
    try:
        count[(1,)](x)
    except treadle.TreadleError as error:
        return f"refused: {error}"
    return "right" if x.tolist() == [0, 1, 2, 3] else "wrong"


def in_a_child(moment, tensor):
    if (child := os.fork()) == 0:
        signal.alarm(60)  # a hang fails
        print(f"{moment}: CPU {outcome(torch.zeros(4))}, GPU {outcome(tensor())}", flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


device = sys.argv[1]
outcome(torch.zeros(4))
in_a_child("before the GPU is used", lambda: torch.zeros(4, device=device))
x = torch.zeros(4, device=device)
in_a_child("after torch", lambda: x)
outcome(x), outcome(x)
in_a_child("after treadle", lambda: x)
print("parent:", outcome(x.zero_()))
