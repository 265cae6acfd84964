"""Generates a PTX module from a scheduled kernel, and assembles it."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import ClassVar

from treadle.abi.options import Options
from treadle.errors import CompilationError, PTXASError, TreadleError
from treadle.hardware.nvidia import architecture_of, machine_of, own_architecture
from treadle.ir import Block, Function
from treadle.lower.context import Handler
from treadle.lower.kernel import COMMON_HANDLERS, lower_kernel
from treadle.memory.buffers import SWIZZLE_PERIOD, Buffers
from treadle.passes.dead_code import remove_dead_code
from treadle.schedule.grid import GRID_PARAMETERS
from treadle.schedule.kernel import KernelSchedule
from treadle.targets.base import Budget, Code, Target
from treadle.targets.nvidia import assembler, copies, foreign, libdevice, rings, subnormals, wgmma
from treadle.targets.nvidia.builder import PtxBuilder
from treadle.targets.nvidia.context import SHARED_SYMBOL, PtxLowering
from treadle.targets.nvidia.printer import Printer, fold_offsets


class _KernelLowering(PtxLowering):
    handlers: ClassVar[dict[str, Handler]] = (
        COMMON_HANDLERS | wgmma.HANDLERS | rings.HANDLERS | copies.HANDLERS | foreign.HANDLERS
    )

    def begin(self) -> None:
        if self.schedule.rings:
            rings.initialise(self)

    def begin_role(self) -> None:
        builder, schedule, role = self.builder, self.schedule, self.role
        if self.budget.by_role:
            registers = self.budget.by_role[schedule.roles.index(role)]
            builder.effect(
                f"setmaxnreg.{'inc' if registers > self.budget.at_launch else 'dec'}.sync.aligned.u32 {registers};"
            )
        if schedule.turns and role is schedule.roles[0]:  # the last group lets the first one begin
            builder.branch(
                builder.apply("ge", self.warp, role.warps - self.machine.warpgroup), lambda: wgmma.give_turn(self)
            )

    def end_role(self) -> None:
        """Nothing may be in flight when the block ends, and no barrier half full."""
        builder, schedule = self.builder, self.schedule
        if schedule.rings and self.role is schedule.roles[-1]:
            builder.effect("cp.async.wait_all;")
        if self.role is schedule.roles[0]:
            if any(getattr(owner, "opcode", "") == "copy_out" for owner in self.buffers.of):
                builder.effect("cp.async.bulk.wait_group.read 0;")
            if schedule.turns:
                builder.branch(builder.apply("lt", self.warp, self.machine.warpgroup), lambda: wgmma.take_turn(self))


class NvidiaTarget(Target):
    reserved_names = (
        *("function_name", "inlined_at", "WARP_SZ", "A7"),  # the only words without a dot that ptxas keeps
        r"__(cuda|nv|internal)\w*",  # of ptxas's own symbols, and of libdevice's
        *(SHARED_SYMBOL, r"text_\d+", *foreign.DECLARATIONS),  # what the module declares beside the entry
    )

    def __init__(self, capability: int) -> None:
        super().__init__(machine_of(capability))
        self.capability = capability

    @property
    def arch(self) -> str:
        if not assembler.available():
            return own_architecture(self.capability)
        if name := architecture_of(self.capability, assembler.architectures()):
            return name
        raise TreadleError(f"ptxas {assembler.version()} has no architecture that runs on {self.machine.name}")

    def _ptx_version(self) -> str:
        """The newest that the assembler reads, since later chips and inline PTX may need it."""
        major, minor = assembler.release()
        if major >= 13:
            return f"{major - 4}.{minor}"
        return {8: "8.7", 9: "8.8"}.get(minor, "8.4") if major == 12 else "8.4"

    def generate(
        self, function: Function, schedule: KernelSchedule, buffers: Buffers, options: Options, budget: Budget
    ) -> Code:
        builder = PtxBuilder(Block(function.params), self.capability)
        lowering = _KernelLowering(builder, self.machine, options, schedule, buffers, budget)
        threads = lower_kernel(function, lowering)
        fold_offsets(threads)
        remove_dead_code(threads.body)
        subnormals.flush_unseen(threads)
        code = Code(self._module(threads, lowering), tensor_maps=tuple(lowering.tensor_maps))
        try:
            return self._assembled(code) if assembler.available() else code
        except PTXASError as error:
            culprit = next((op for op in function.walk() if op.opcode == "inline_asm"), function)
            raise CompilationError(f"ptxas refuses this kernel:\n{error}", culprit.span) from None

    def within_registers(self, code: Code, limit: int) -> Code | None:
        assembly = re.sub(r"\n\.reqntid \d+", rf"\g<0>\n.maxnreg {limit}", code.assembly, count=1)
        try:
            return self._assembled(replace(code, assembly=assembly))
        except PTXASError:  # one instruction needs more
            return None

    def _assembled(self, code: Code) -> Code:
        image, registers, spills, log = assembler.assemble(code.assembly, self.arch)
        complaint = "\n".join(re.findall(r"Potential Performance Loss: (.*)", log))
        return replace(code, image=image, registers=registers, spills=spills, complaint=complaint)

    def _module(self, function: Function, lowering: PtxLowering) -> str:
        printer = Printer(function, self.capability, lowering.builder.alike)
        names = [copies.tensor_map_name(index) for index in range(len(lowering.tensor_maps))]
        body = printer.body(map(copies.tensor_map_prefetch, names))
        params = [f".param .b{value.dtype.bytes * 8} param_{index}" for index, value in enumerate(function.params)]
        maps = [f".param .align 64 .b8 {name}[128]" for name in names]
        own = len(params) - GRID_PARAMETERS * (lowering.schedule.grid == "persistent")
        params[own:own] = maps
        strings = ((name, [*text.encode(errors="surrogateescape"), 0]) for text, name in lowering.strings.items())
        return "\n".join([
            f".version {self._ptx_version()}", f".target {self.arch}", ".address_size 64",
            *(text for name, text in foreign.DECLARATIONS.items() if f" {name}, (" in body),
            *(f".global .align 1 .b8 {name}[{len(data)}] = {{{', '.join(map(str, data))}}};" for name, data in strings),
            libdevice.declarations(lowering.symbols, lowering.linkage),
            f".extern .shared .align {SWIZZLE_PERIOD} .b8 {SHARED_SYMBOL}[];",
            f".visible .entry {function.name}(", ",\n".join(params), ")",
            f".reqntid {lowering.schedule.warps * self.machine.lanes}",
            *([f".maxnreg {lowering.budget.at_launch}"] if lowering.budget.at_launch else []),
            *[".minnctapersm 1"] * (lowering.schedule.plan.blocks == 1),  # or ptxas may spill to fit more blocks
            "{", body, "}",
            *(f'.file {number} "{_printable(path)}"' for path, number in printer.files.items()), "",
        ])  # fmt: skip


def _printable(path: str) -> str:
    """ptxas takes only plain ASCII, so other bytes of a path are written as octal escapes."""
    plain = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in os.fsencode(path)
    )
    return "".join(plain)
