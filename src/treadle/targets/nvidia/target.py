"""The target for NVIDIA's chips: from a scheduled kernel to a PTX module."""

from __future__ import annotations

from functools import partial

from treadle.abi.options import Options
from treadle.analysis.queries import holds_dot
from treadle.errors import TreadleError
from treadle.hardware.machine import Machine
from treadle.hardware.nvidia import architecture_of, machine_of, own_architecture
from treadle.ir import Block
from treadle.lower.kernel import lower_kernel
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.manager import run_passes
from treadle.targets.base import Module, Scheduled, Target
from treadle.targets.nvidia import assembler, exponentials, foreign
from treadle.targets.nvidia.builder import PtxBuilder
from treadle.targets.nvidia.context import SHARED_SYMBOL
from treadle.targets.nvidia.kernel import KernelLowering, TensorMemoryLowering
from treadle.targets.nvidia.module import PtxModule
from treadle.targets.nvidia.printer import fold_offsets
from treadle.targets.nvidia.products import narrow_products
from treadle.targets.nvidia.slow_paths import share_slow_paths

_FIRST_WITH_BLOCK_SCALES = (12, 9)  # release of ptxas, in the spelling that we use


class NvidiaTarget(Target):
    reserved_names = (
        *("function_name", "inlined_at", "WARP_SZ", "A7"),  # the only words without a dot that ptxas keeps
        r"__(cuda|nv|internal)\w*",  # of ptxas's own symbols, and of libdevice's
        *(SHARED_SYMBOL, r"text_\d+", *foreign.DECLARATIONS),  # what the module declares beside the entry
    )

    def __init__(self, capability: int, machine: Machine | None = None) -> None:
        super().__init__(machine or machine_of(capability))
        self.capability = capability

    def configured(self, options: Options) -> Target:
        is_generic = not self.arch.endswith(("a", "f"))
        # A block may wait for tensor memory until another ends, which the programs of a cooperative grid cannot.
        may_try = options.unverified and not options.launch_cooperative_grid
        unverified = may_try and assembler.release() >= _FIRST_WITH_BLOCK_SCALES
        return NvidiaTarget(self.capability, machine_of(self.capability, is_generic, unverified))

    @property
    def arch(self) -> str:
        if not assembler.available():
            return own_architecture(self.capability)
        if name := architecture_of(self.capability, assembler.architectures()):
            return name
        raise TreadleError(f"ptxas {assembler.version()} has no architecture that runs on {self.machine.name}")

    def lower(self, kernel: Scheduled) -> Module:
        kind = TensorMemoryLowering if self.machine.tensor_memory else KernelLowering
        lowering = kind(PtxBuilder(Block(kernel.function.params), self.capability), self.machine, kernel)
        threads = lower_kernel(lowering)
        run_passes(threads, [fold_offsets, narrow_products, remove_dead_code, exponentials.flush_unseen])
        run_passes(threads, [partial(share_slow_paths, texts=lowering.expansions, capability=self.capability)])
        # A branch would keep the arithmetic from overlapping the dots.
        if self.capability >= 90 and not any(map(holds_dot, kernel.function.body.ops)):
            run_passes(threads, [partial(exponentials.flush_when_none_is_subnormal, capability=self.capability)])
        return PtxModule(threads, lowering, self.arch)
