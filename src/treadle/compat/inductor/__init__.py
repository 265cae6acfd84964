"""What `torch.compile` needs beyond `triton.compile`. Each of torch's modules is adapted once it has been imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from treadle.compat.inductor import export, tuning, user_kernels


def adapt() -> None:
    # The static launcher starts a cubin itself, knowing nothing of roles, tensor maps or a persistent grid.
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
    sys.meta_path.insert(0, _Adapter())
    for name in _CHANGES:
        if name in sys.modules:
            _change(name, sys.modules[name])


def _change(name: str, module: ModuleType) -> None:
    for change in _CHANGES[name]:
        change(module)


class _Adapter:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _CHANGES else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _change(name, module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _without_static_launcher(config: Any) -> None:
    if getattr(config, "use_static_cuda_launcher", False):
        config.use_static_cuda_launcher = False


_CHANGES: dict[str, list[Callable[[Any], None]]] = {
    "torch._inductor.config": [_without_static_launcher],
    "torch._inductor.graph": [export.refuse_on_the_cpu],
    "torch._inductor.codegen.cpp_wrapper_gpu": [export.pass_descriptors_in_parts],
    "torch._inductor.codegen.wrapper": [user_kernels.import_bare_names],
    "torch._inductor.runtime.triton_heuristics": [
        tuning.restore_after_trials,
        tuning.keep_blocks_of_planned_reductions,
        export.compile_for_its_launcher,
    ],
    "torch._higher_order_ops.triton_kernel_wrap": [user_kernels.find_accesses_in_tile_ir],
}
