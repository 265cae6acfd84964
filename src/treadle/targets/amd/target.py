"""The target for AMD's CDNA chips."""

from __future__ import annotations

from treadle.abi.hints import check_options, parse_hints
from treadle.abi.options import Options
from treadle.hardware import amd as chips
from treadle.targets.amd.module import AmdModule
from treadle.targets.base import Module, Scheduled, Target


class AmdTarget(Target):
    reserved_names = (r"__(ocml|oclc|ockl)\w*",)  # of the device library

    def __init__(self, chip: str, options: Options | None = None) -> None:
        options = options or Options()
        check_options(options)
        parse_hints(options.schedule_hint)
        # The waves that must fit on a SIMD together. The compiler may raise `num_warps`. Safe because it never does so
        # beyond one for each SIMD (`has_room_to_double`), and the launch and the block size that LLVM is told both
        # follow the plan's warps (test_added_warps_count_once).
        of_block = min(options.num_warps, chips.machine_of(chip).max_warps) // chips.SIMDS
        asked = options.waves_per_eu if options.waves_per_eu <= chips.MAX_WAVES else 0  # LLVM too ignores more
        self.waves = max(of_block, asked, 1)
        super().__init__(chips.machine_of(chip, options.matrix_instr_nonkdim, self.waves))

    def configured(self, options: Options) -> Target:
        return AmdTarget(self.machine.name, options)

    def lower(self, kernel: Scheduled) -> Module:
        return AmdModule(kernel, self.machine, self.waves)
