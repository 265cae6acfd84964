"""Which files of each project's tests are run: those that use a Triton kernel, and start no model or server."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple


class Suite(NamedTuple):
    package: str
    folders: tuple[str, ...]  # of its tests, from the folder that the user names
    options: tuple[str, ...] = ()  # for pytest
    options_on_cpu: tuple[str, ...] = ()


VLLM_FOLDERS = (
    *("kernels", "lora", "model_executor", "models", "quantization", "watermarking"),
    *("v1/attention", "v1/determinism", "v1/sample", "v1/spec_decode", "v1/worker"),
)
SGLANG_FOLDERS = (
    *("attention", "dcp", "gemm", "kernels", "layers", "lora", "moe", "quant", "spec"),
    *("unit/batch_invariant_ops", "unit/layers", "unit/lora", "unit/mem_cache"),
)
SUITES = {
    "flaggems": Suite("flag_gems", ("tests",), options_on_cpu=("--quick",)),
    "vllm": Suite("vllm", tuple(f"tests/{folder}" for folder in VLLM_FOLDERS), ("--noconftest",)),
    "sglang": Suite("sglang", tuple(f"test/registered/{folder}" for folder in SGLANG_FOLDERS)),
}

NEEDS_A_MODEL_OR_MORE_GPUS = re.compile(
    r"\b(vllm_runner|hf_runner|LLM\(|RemoteOpenAIServer|multi_gpu_test|snapshot_download|mp\.spawn|ray\."
    r"|popen_launch_server|sgl\.Engine|multiprocess_test|torchrun)"
)
FOR_ANOTHER_DEVICE = re.compile(r"rocm|aiter|amd|gfx|xpu|npu/|musa|mlx|cpu|helion|flashinfer|cutlass|cutedsl|sm1\d\d")


def defines_a_kernel(module):
    """`module` is a path with no suffix."""
    files = (module.with_suffix(".py"), module / "__init__.py")
    return any(file.is_file() and "@triton.jit" in file.read_text() for file in files)


def uses_a_kernel(source, package):
    """Whether a file defines a kernel, or imports from a module that does. All of FlagGems is kernels."""
    if package == "flag_gems" or "@triton.jit" in source:
        return True
    site = Path(find_spec(package).origin).parents[1]
    modules = re.findall(rf"(?:from|import) ({package}\.[\w.]+)", source)
    modules += [f"{module}.{name}" for module, name in re.findall(rf"from ({package}\.[\w.]+) import (\w+)", source)]
    return any(defines_a_kernel(site / name.replace(".", "/")) for name in modules)


def files_of(suite, root):
    for path in sorted(path for folder in suite.folders for path in (root / folder).rglob("test_*.py")):
        name, source = str(path.relative_to(root)), path.read_text()
        if FOR_ANOTHER_DEVICE.search(name) or NEEDS_A_MODEL_OR_MORE_GPUS.search(source):
            continue
        if "triton" in name or uses_a_kernel(source, suite.package):
            yield name
