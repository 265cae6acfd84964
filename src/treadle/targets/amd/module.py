"""Takes a scheduled kernel through LLVM to a code object."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import cached_property, partial
from typing import ClassVar

from treadle.abi.binary import Code
from treadle.abi.plan import Registers
from treadle.analysis.liveness import fullest
from treadle.errors import AssemblerRefusal, CompilationError
from treadle.hardware import amd as chips
from treadle.hardware.machine import Machine
from treadle.hardware.occupancy import blocks_by_memory, blocks_by_registers
from treadle.ir import Block, Function
from treadle.ir.opcodes import LOOPS
from treadle.lower.context import Handler, Scheduled
from treadle.lower.kernel import lower_kernel
from treadle.passes.manager import observe
from treadle.targets.amd.codegen import hazards, library, llvm
from treadle.targets.amd.codegen.builder import BUFFER_REACH, AmdBuilder
from treadle.targets.amd.codegen.context import AmdLowering
from treadle.targets.amd.codegen.emitter import with_true_paths
from treadle.targets.amd.codegen.handlers import HANDLERS
from treadle.targets.amd.codegen.inline import with_texts
from treadle.targets.amd.codegen.printer import Printer
from treadle.targets.amd.cycles import cost_of_trips
from treadle.targets.amd.object.linker import as_linked, link
from treadle.targets.amd.ordering.blocks import order_instructions
from treadle.targets.amd.ordering.pairing import pair_arithmetic
from treadle.targets.amd.ordering.ping_pong import alternate_waves
from treadle.targets.amd.ordering.readback import read_back
from treadle.targets.amd.ordering.rematerialising import rematerialise_indices
from treadle.targets.amd.timing import TIMINGS

# What a launch need not set up. Safe because the printer emits nothing that reads these, `ocml.bc` is arithmetic
# alone, and blocks have one dimension.
_NEVER_READ = (
    "dispatch-ptr", "dispatch-id", "queue-ptr", "heap-ptr", "hostcall-ptr", "default-queue", "completion-action",
    "multigrid-sync-arg", "lds-kernel-id", "flat-scratch-init", "workitem-id-y", "workitem-id-z", "cluster-id-x",
    "cluster-id-y", "cluster-id-z",
)  # fmt: skip

_SCRATCH_ACCESS = re.compile(r"^\s+scratch_|Folded Spill", re.MULTILINE)


class _KernelLowering(AmdLowering):
    handlers: ClassVar[dict[str, Handler]] = HANDLERS


class AmdModule:
    """`waves` must fit on a SIMD together. `with_waits` puts waits between chains of different MFMAs."""

    def __init__(self, kernel: Scheduled, machine: Machine, waves: int, with_waits: bool = False) -> None:
        self.kernel, self.machine, self.waves, self.with_waits = kernel, machine, waves, with_waits
        self.timing = TIMINGS[machine.name]
        self.builder = AmdBuilder(Block(kernel.function.params), library.ocml_path(kernel.options.extern_libs))
        lowering = _KernelLowering(self.builder, machine, kernel)
        self.threads, self.formats = lower_kernel(lowering), lowering.formats
        pair_arithmetic(self.threads, self.builder.is_uniform, self.builder.alike, self.timing)
        self.requests = order_instructions(self.threads, self.builder.is_uniform, self.timing, kernel.options)
        alternate_waves(self.threads)
        rematerialise_indices(self.threads, self.builder.is_uniform)
        if with_waits:
            hazards.wait_before_chains(self.threads, self.timing)
        observe(self.threads, "order_instructions")

    @cached_property
    def _with_waits(self) -> AmdModule:
        return AmdModule(self.kernel, self.machine, self.waves, with_waits=True)

    def assemble(self, registers: Registers) -> Code:
        code = self._generate(registers)
        if hazards.reads_sums_too_soon(code.assembly, self.timing):
            if self.with_waits:
                message = "LLVM puts two kinds of MFMA on one accumulator too close together"
                raise AssemblerRefusal(message, self.threads.span)
            return self._with_waits.assemble(registers)
        if outcomes := read_back(code.assembly, self.requests):
            code.decisions = [outcome.decision() for outcome in outcomes]
            code.listings["order"] = "\n".join(map(str, outcomes))
        warps = self.kernel.plan.warps
        blocks = min(self._blocks_by_memory(), blocks_by_registers(self.machine, code.registers, warps))
        code.model_trip = partial(cost_of_trips, code.assembly, self.machine.name, warps, blocks)
        return code

    def _blocks_by_memory(self) -> int:
        shared = max((buffer.offset + buffer.bytes for buffer in self.kernel.buffers.all()), default=1)
        return blocks_by_memory(self.machine, shared, self.kernel.plan.warps)

    def _generate(self, registers: Registers) -> Code:
        threads, builder, chip = self.threads, self.builder, self.machine.name
        declarations = library.declarations(threads, chip)
        printer = Printer(threads, chip, builder.alike, registers.accumulator_file)
        text = printer.module(list(builder.descriptors), list(self._attributes(registers)), declarations, self.formats)
        ocml = str(builder.ocml) if declarations else ""
        try:
            assembly, relocatable = llvm.generate(text, chip, ocml, _allocator(self.kernel.function))
        except llvm.LlvmError as error:
            raise AssemblerRefusal(f"LLVM refuses this kernel:\n{error}", threads.span) from None
        assembly = with_true_paths(assembly)
        used = _field(assembly, "vgpr_count")
        # LLVM keeps the room for scalars that it then spills to a vector register's lanes.
        scratch = _field(assembly, "private_segment_fixed_size") if _SCRATCH_ACCESS.search(assembly) else 0
        if static_lds := _field(assembly, "group_segment_fixed_size"):
            raise CompilationError(f"LLVM takes {static_lds} bytes of the LDS, where tiles would lie", threads.span)
        reach = tuple((position, BUFFER_REACH) for position in builder.descriptors)
        if printer.inline_assembly:  # the object lacks it, so the driver has the text assembled
            assembly = with_texts(assembly, printer.inline_assembly)
            assembly = hazards.with_waits_around_statements(assembly)
            image = b""
        else:
            assembly = as_linked(assembly, relocatable)
            image = link(relocatable)
        return Code(assembly, image, used, scratch, reach=reach, listings={"llir": text})

    def _attributes(self, registers: Registers) -> Iterator[str]:
        warps = self.kernel.plan.warps
        yield from ("nounwind", "convergent", '"uniform-work-group-size"="true"')
        yield f'"amdgpu-flat-work-group-size"="{warps * chips.LANES},{warps * chips.LANES}"'
        # LLVM cannot see the dynamic LDS, so it is told how many waves that leaves room for.
        max_waves = min(math.ceil(self._blocks_by_memory() * warps / chips.SIMDS), chips.MAX_WAVES)
        by_limit = chips.REGISTERS_PER_SIMD // (registers.limit or chips.REGISTERS_PER_SIMD)
        min_waves = min(max(self.waves, by_limit), chips.MAX_WAVES)
        yield f'"amdgpu-waves-per-eu"="{min_waves},{max(min_waves, max_waves)}"'
        yield from (f'"amdgpu-no-{name}"' for name in _NEVER_READ)
        if not self.formats and not any(op.opcode == "num_programs" for op in self.threads.walk()):
            yield '"amdgpu-no-implicitarg-ptr"'
        if not registers.accumulator_file:
            yield '"amdgpu-agpr-alloc"="0"'


def _allocator(function: Function) -> str:
    """LLVM's usual one takes quadratic time where tiles overflow all registers, and without a loop gains little."""
    if any(op.opcode in LOOPS for op in function.walk()):
        return "greedy"
    live, _ = fullest(function.body, "reduce", "scan")  # these need their tiles whole
    return "basic" if live >= chips.REGISTERS_PER_SIMD else "greedy"


def _field(assembly: str, name: str) -> int:
    """Of the code object's metadata."""
    return int(re.findall(rf"\.{name}:\s+(\d+)", assembly)[-1])
