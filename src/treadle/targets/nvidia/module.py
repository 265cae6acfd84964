"""The text of a PTX module around a kernel's body, and its assembling."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from treadle.abi.binary import Code
from treadle.abi.plan import Registers
from treadle.errors import AssemblerRefusal, PTXASError
from treadle.ir import Function
from treadle.memory.buffers import SWIZZLE_PERIOD
from treadle.passes.positions import GRID_PARAMETERS
from treadle.targets.nvidia import assembler, copies, foreign, libdevice
from treadle.targets.nvidia.context import SHARED_SYMBOL, PtxLowering
from treadle.targets.nvidia.printer import Printer


class PtxModule:
    def __init__(self, threads: Function, lowering: PtxLowering, arch: str) -> None:
        self.threads, self.lowering, self.arch = threads, lowering, arch
        self.maps = [copies.tensor_map_name(index) for index in range(len(lowering.tensor_maps))]
        self.printer = Printer(threads, lowering.capability, lowering.builder.alike)
        self.body = self.printer.body(map(copies.tensor_map_prefetch, self.maps))

    def assemble(self, registers: Registers) -> Code:
        code = Code("\n".join(self._lines(registers)) + "\n", tensor_maps=tuple(self.lowering.tensor_maps))
        if not assembler.available():
            return code
        try:
            code.image, code.registers, code.spills, log = assembler.assemble(code.assembly, self.arch)
        except PTXASError as error:
            function = self.lowering.kernel.function
            culprit = next((op for op in function.walk() if op.opcode == "inline_asm"), function)
            raise AssemblerRefusal(f"ptxas refuses this kernel:\n{error}", culprit.span) from None
        code.warning = "\n".join(re.findall(r"Potential Performance Loss: (.*)", log))
        return code

    def _lines(self, registers: Registers) -> Iterator[str]:
        lowering = self.lowering
        yield from (f".version {ptx_version(*assembler.release())}", f".target {self.arch}", ".address_size 64")
        yield from self._declarations()
        yield from (f".visible .entry {self.threads.name}(", ",\n".join(self._parameters()), ")")
        yield f".reqntid {lowering.plan.warps * lowering.machine.lanes}"
        if registers.limit:
            yield f".maxnreg {registers.limit}"
        if registers.one_block:  # or ptxas may spill to fit more blocks
            yield ".minnctapersm 1"
        yield from ("{", self.body, "}")
        for path, number in self.printer.files.items():
            yield f'.file {number} "{_printable(path)}"'

    def _declarations(self) -> Iterator[str]:
        lowering = self.lowering
        yield from (text for name, text in foreign.DECLARATIONS.items() if f" {name}, (" in self.body)
        for text, name in lowering.strings.items():
            data = [*text.encode(errors="surrogateescape"), 0]
            yield f".global .align 1 .b8 {name}[{len(data)}] = {{{', '.join(map(str, data))}}};"
        yield libdevice.declarations(lowering.symbols, lowering.linkage)
        yield f".extern .shared .align {SWIZZLE_PERIOD} .b8 {SHARED_SYMBOL}[];"

    def _parameters(self) -> list[str]:
        """The tensor maps come before the grid."""
        values = self.threads.params
        parameters = [f".param .b{value.dtype.bytes * 8} param_{index}" for index, value in enumerate(values)]
        own = len(values) - GRID_PARAMETERS if self.lowering.plan.grid.is_a_parameter else len(values)
        parameters[own:own] = [f".param .align 64 .b8 {name}[128]" for name in self.maps]
        return parameters


def ptx_version(major: int, minor: int) -> str:
    """The newest that this release of the assembler reads, since later chips and inline PTX may need it."""
    if major >= 13:
        return f"{major - 4}.{minor}"
    return {5: "8.5", 6: "8.5", 8: "8.7", 9: "8.8"}.get(minor, "8.4") if major == 12 else "8.4"


def _printable(path: str) -> str:
    """ptxas takes only plain ASCII, so other bytes of a path are written as octal escapes."""
    plain = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in os.fsencode(path)
    )
    return "".join(plain)
