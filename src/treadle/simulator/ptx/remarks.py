"""The comments in which the compiler says what instructions alone do not. Each is run like an instruction."""

from __future__ import annotations

from treadle.simulator.ptx.decoding import Decoding, decodes
from treadle.simulator.uniformity import Claim
from treadle.simulator.warp import Run


@decodes("remark")
def _remark(d: Decoding) -> Run:
    if d.need("program", "uniform") == "program":
        return lambda warp, mask: warp.begin_program()
    claim = Claim.remarked(*d.modifiers)
    register = d.source(d.expect(1)[0], "pred" if claim.dtype == bool else "b8")
    d.modifiers.clear()
    d.reads.clear()  # the hardware reads nothing here
    return lambda warp, mask: warp.block.agreements.require(warp, mask, claim, warp.registers[register])
