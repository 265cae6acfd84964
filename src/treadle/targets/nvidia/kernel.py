"""What a kernel does on NVIDIA's chips before and after each role's own code."""

from __future__ import annotations

import re
from functools import partial
from typing import ClassVar

from treadle.ir import Op, Space
from treadle.lower.context import Handler
from treadle.lower.kernel import COMMON_HANDLERS
from treadle.targets.nvidia import copies, foreign, rings, tcgen05, tensor_memory, wgmma
from treadle.targets.nvidia.context import PtxLowering

_STOPS = re.compile(r"\b(trap|exit|ret|call)\b")


def _may_stop(op: Op) -> bool:
    return op.opcode == "assert" or (op.opcode == "inline_asm" and bool(_STOPS.search(op.attrs["text"])))


class KernelLowering(PtxLowering):
    handlers: ClassVar[dict[str, Handler]] = (
        COMMON_HANDLERS | wgmma.HANDLERS | rings.HANDLERS | copies.HANDLERS | foreign.HANDLERS
    )

    def begin(self) -> None:
        self._set_up()
        if self.plan.grid.dependent:
            self.builder.effect("griddepcontrol.wait;")

    def _set_up(self) -> None:
        """None of this touches global memory."""
        builder, has_tensor_memory = self.builder, self.buffers.tensor_address is not None
        if not self.buffers.rings and not has_tensor_memory:
            return
        if has_tensor_memory:
            tensor_memory.allocate(self)
        builder.branch(builder.apply("eq", self.thread, 0), self._initialise_barriers)
        fences = (Space.SHARED,) if self.machine.has_tma else ()
        builder.op("sync", role=-1, threads=self.plan.warps * self.machine.lanes, fences=fences)
        rings.initialise_cursors(self)
        if has_tensor_memory:
            tensor_memory.find(self)
            tcgen05.initialise_counts(self)

    def _initialise_barriers(self) -> None:
        rings.initialise_barriers(self)
        tcgen05.initialise_barriers(self)

    def begin_role(self) -> None:
        builder, registers, role = self.builder, self.plan.registers, self.role
        if registers.by_role:
            own = registers.by_role[self.plan.roles.index(role)]
            builder.effect(f"setmaxnreg.{'inc' if own > registers.limit else 'dec'}.sync.aligned.u32 {own};")
        if self._role_has("turn_take"):  # the last warpgroup lets the first one begin
            is_last = builder.apply("ge", self.warp, role.warps - self.machine.warpgroup)
            builder.branch(is_last, partial(wgmma.give_turn, self))

    def end_role(self) -> None:
        """Nothing may be in flight when the block ends, and no barrier half full."""
        builder = self.builder
        if self._role_has("ring_push"):
            builder.effect("cp.async.wait_all;")
        if self._role_has("copy_out"):
            builder.effect("cp.async.bulk.wait_group.read 0;")
        if self._role_has("turn_take"):
            builder.branch(builder.apply("lt", self.warp, self.machine.warpgroup), partial(wgmma.take_turn, self))
        if self.buffers.tensor_address and self.role == self.plan.roles[0]:
            tensor_memory.free(self)

    def end_arm(self, branch: Op) -> None:
        """ptxas joins no threads after a branch that one of them may never leave, yet takes its warps to be whole."""
        if any(map(_may_stop, branch.walk())):
            self.builder.op("warp_sync")

    def _role_has(self, opcode: str) -> bool:
        return any(op.opcode == opcode and role == self.role for op, role in self.buffers.role.items())


class TensorMemoryLowering(KernelLowering):
    """For a chip whose asynchronous dots are `tcgen05.mma`."""

    handlers: ClassVar[dict[str, Handler]] = KernelLowering.handlers | tcgen05.HANDLERS | tensor_memory.HANDLERS
