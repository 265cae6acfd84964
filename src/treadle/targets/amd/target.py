"""Generates a code object from a scheduled kernel."""

from __future__ import annotations

import re
from typing import ClassVar

from treadle.abi.options import Options
from treadle.analysis.aliasing import AliasAnalysis
from treadle.errors import CompilationError
from treadle.hardware import amd as chips
from treadle.ir import Block, Function, Op
from treadle.layout.mfma import refine_dots
from treadle.lower.context import Handler
from treadle.lower.kernel import lower_kernel
from treadle.memory.buffers import Buffers
from treadle.schedule.kernel import KernelSchedule, Plan
from treadle.schedule.loop import LoopSchedule
from treadle.targets.amd import policy
from treadle.targets.amd.codegen import hazards, library, llvm
from treadle.targets.amd.codegen.builder import BUFFER_REACH, AmdBuilder
from treadle.targets.amd.codegen.context import AmdLowering
from treadle.targets.amd.codegen.emitter import with_true_paths
from treadle.targets.amd.codegen.handlers import HANDLERS
from treadle.targets.amd.codegen.inline import with_texts
from treadle.targets.amd.codegen.printer import Printer
from treadle.targets.amd.hints import HINTS, check_options, parse_hints
from treadle.targets.amd.object.linker import as_linked, link
from treadle.targets.amd.ordering.blocks import order_instructions
from treadle.targets.amd.ordering.readback import read_back
from treadle.targets.amd.staging import Stager
from treadle.targets.amd.timing import TIMINGS
from treadle.targets.base import Budget, Code, Target

# What a launch need not set up. Safe because the printer emits nothing that reads these, `ocml.bc` is arithmetic
# alone, and blocks have one dimension.
_NEVER_READ = (
    "dispatch-ptr", "dispatch-id", "queue-ptr", "heap-ptr", "hostcall-ptr", "default-queue", "completion-action",
    "multigrid-sync-arg", "lds-kernel-id", "flat-scratch-init", "workitem-id-y", "workitem-id-z", "cluster-id-x",
    "cluster-id-y", "cluster-id-z",
)  # fmt: skip


class _KernelLowering(AmdLowering):
    handlers: ClassVar[dict[str, Handler]] = HANDLERS


class AmdTarget(Target):
    schedule_hints = HINTS
    reserved_names = (r"__(ocml|oclc|ockl)\w*",)  # of the device library

    def __init__(self, chip: str, options: Options | None = None, cautious: bool = False) -> None:
        self.chip, self.options, self.cautious = chip, options or Options(), cautious
        check_options(self.options)
        self.hints, self.timing = parse_hints(self.options.schedule_hint), TIMINGS[chip]
        # The waves that must fit on a SIMD together, and the registers that this leaves to each. The compiler may
        # raise `num_warps`. Safe because it never does so beyond one for each SIMD (`has_room_to_double`), and the
        # launch and the block size that LLVM is told both follow the schedule's warps (test_added_warps_count_once).
        self.waves = max(self.options.num_warps // chips.SIMDS, self.options.waves_per_eu, 1)
        self.registers = chips.REGISTERS_PER_SIMD // self.waves
        super().__init__(chips.machine_of(chip, self.options.matrix_instr_nonkdim or 16))

    def configured(self, options: Options, cautious: bool) -> Target:
        return AmdTarget(self.chip, options, cautious)

    def refine_dots(self, function: Function) -> None:
        refine_dots(function, self.options.kpack)

    def before_scheduling(self, function: Function, plan: Plan) -> None:
        registers = min(self.registers, chips.MAX_VECTOR_REGISTERS)
        Stager(function, plan, self.hints, self.timing.lds_banks, registers).run()

    def propose(self, loop: Op, plan: Plan, ordering: AliasAnalysis, options: Options) -> LoopSchedule:
        if "recipe" in loop.attrs:
            return policy.propose(loop, ordering, plan.overlap)
        return super().propose(loop, plan, ordering, options)

    def generate(
        self, function: Function, schedule: KernelSchedule, buffers: Buffers, options: Options, budget: Budget
    ) -> Code:
        builder = AmdBuilder(
            Block(function.params), buffers=not self.cautious, ocml=library.ocml_path(options.extern_libs)
        )
        threads = lower_kernel(function, _KernelLowering(builder, self.machine, options, schedule, buffers))
        requests = order_instructions(threads, builder.is_uniform, self.timing)
        attributes = self._attributes(threads, schedule.warps, buffers)
        code = self._with_fewest_spills(threads, builder, attributes)
        if hazards.reads_sums_too_soon(code.assembly, self.timing):
            hazards.wait_before_chains(threads, self.timing)
            code = self._with_fewest_spills(threads, builder, attributes)
            if hazards.reads_sums_too_soon(code.assembly, self.timing):
                raise CompilationError(
                    "LLVM puts two kinds of MFMA on one accumulator too close together", threads.span
                )
        if outcomes := read_back(code.assembly, requests):
            function.decisions += [outcome.decision() for outcome in outcomes]
            code.listings["order"] = "\n".join(map(str, outcomes))
        return code

    def _with_fewest_spills(self, threads: Function, builder: AmdBuilder, attributes: list[str]) -> Code:
        """MFMAs work in ordinary registers where 256 of those are enough, which saves moves."""
        code = self._assemble(threads, builder, [*attributes, '"amdgpu-agpr-alloc"="0"'])
        if code.spills and self.registers > chips.MAX_VECTOR_REGISTERS:
            return min(code, self._assemble(threads, builder, attributes), key=lambda code: code.spills)
        return code

    def _assemble(self, threads: Function, builder: AmdBuilder, attributes: list[str]) -> Code:
        declarations = library.declarations(threads, self.chip)
        printer = Printer(threads, self.chip, builder.alike)
        text = printer.module(list(builder.descriptors), attributes, declarations)
        try:
            assembly, relocatable = llvm.generate(text, self.chip, str(builder.ocml) if declarations else "")
        except llvm.LlvmError as error:
            raise CompilationError(f"LLVM refuses this kernel:\n{error}", threads.span) from None
        assembly = with_true_paths(assembly)
        registers, scratch, static_lds = (
            int(re.findall(rf"\.{field}:\s+(\d+)", assembly)[-1])
            for field in ("vgpr_count", "private_segment_fixed_size", "group_segment_fixed_size")
        )
        if static_lds:
            raise CompilationError(f"LLVM takes {static_lds} bytes of the LDS, where tiles would lie", threads.span)
        reach = tuple((threads.params.index(value), BUFFER_REACH) for value in builder.descriptors)
        if printer.inline_assembly:  # the object lacks it, so the driver has the text assembled
            assembly, image = hazards.with_waits_around_statements(with_texts(assembly, printer.inline_assembly)), b""
        else:
            assembly, image = as_linked(assembly, relocatable), link(relocatable)
        return Code(assembly, image, registers, scratch, reach=reach, listings={"llir": text})

    def _attributes(self, threads: Function, warps: int, buffers: Buffers) -> list[str]:
        """LLVM cannot see the dynamic LDS, so it is told how many waves that leaves room for."""
        shared = max((b.offset + b.bytes for b in buffers.all()), default=1)
        most = min(-(-(self.machine.shared_per_sm // shared) * warps // chips.SIMDS), chips.MAX_WAVES)
        knows_grid = any(op.opcode == "num_programs" for op in threads.walk())
        return [
            "nounwind", "convergent", '"uniform-work-group-size"="true"',
            f'"amdgpu-flat-work-group-size"="{warps * chips.LANES},{warps * chips.LANES}"',
            f'"amdgpu-waves-per-eu"="{self.waves},{max(self.waves, most)}"',
            *(f'"amdgpu-no-{name}"' for name in (*_NEVER_READ, *["implicitarg-ptr"] * (not knows_grid))),
        ]  # fmt: skip
