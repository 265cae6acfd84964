"""Kernels that are left to the installed Triton."""

import re
from pathlib import Path

import real_triton

pytestmark = real_triton.needed
VARIED = Path(__file__).parent / "programs/varied.py"
COMPARED = Path(__file__).parents[1] / "compare/programs"


def run(folder, names, program, **variables):
    """What it printed, and the kernels that the log names."""
    variables |= {"TRITON_CACHE_DIR": str(folder / "cache"), "TREADLE_WORKERS": "1"}
    done = real_triton.python(folder, "-m", "treadle", "run", "--leave-to-triton", names, program, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), set(re.findall(r"^treadle: Triton \S+ \w+ \S+\.(\w+) ", done.stderr, re.M))


def test_kernels_of_many_kinds(tmp_path):
    printed, logged = run(tmp_path, "*_things, __main__.described,tuned_in_place", VARIED)
    assert printed == ["right treadle.runtime.jit"]
    assert logged == {"named_things", "given_things", "described", "tuned_in_place"}


def test_a_kernel_that_treadle_refuses(tmp_path):
    (tmp_path / "refused.py").write_text("""
import sys, threading, torch, triton, triton.language as tl
STEP = tl.constexpr(1)

@triton.jit
def refused(x):
    tl.store(x, tl.load(x) + STEP + 0 * tl.semantic.TritonSemantic.__name__.count("T"))

@triton.jit
def plain(x):
    tl.store(x, tl.load(x) * 10)

x = torch.zeros(1)
refused[(1,)](x), plain[(1,)](x)
STEP = tl.constexpr(2)
refused[(1,)](x)
print(x.item(), sys.modules["triton"] is triton)

from treadle.compat.beside import loading
seen = []
with loading.inside():
    other = threading.Thread(target=lambda: seen.append(__import__("triton")))
    other.start(), other.join(0.2)
other.join()
print(seen == [triton])
""")
    assert run(tmp_path, "refused", "refused.py") == (["12.0 True", "True"], {"refused"})
    done = real_triton.python(tmp_path, "-m", "treadle", "run", "refused.py")
    assert "CompilationError" in done.stderr and "Triton 3" not in done.stderr


def test_under_torch_compile(tmp_path):
    inductor = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    assert run(tmp_path, "own", COMPARED / "compiled_step.py", **inductor) == (["right"], {"own"})


def test_on_a_stand_in_gpu(tmp_path):
    printed, logged = run(tmp_path, "slow", COMPARED / "stand_in.py", CUDA_VISIBLE_DEVICES="")
    assert logged == {"slow"} and printed[:5] == [*["treadle quick own"] * 3, "Triton slow own", "registers 40"]
