"""Fits the plans of dots to the LDS and to the register file: the order of k, and the order of the MFMAs."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.accesses import VECTOR_BYTES
from treadle.hardware.machine import Bit, Fragment
from treadle.ir import Function, Op, Value
from treadle.ir.layouts import log2
from treadle.layout.dots import DotPlan


def _in_lanes(fragment: Fragment, axis: str) -> list[int]:
    """The bits of `axis` that tell the lanes apart."""
    return [position for name, position in fragment.lanes if name == axis]


class MfmaPlan(DotPlan):
    @property
    def slab(self) -> int:
        """The stretch of k that one LDS read of each operand covers, over all lanes."""
        return 2 << max(self.k_order[position] for position in _in_lanes(self.instruction.a, "k"))

    @property
    def steps(self) -> tuple[Bit, ...]:
        """Slab by slab, and within one, fragment by fragment of the larger operand, whose registers so come free early.

        Neighbours still have different accumulators.
        """
        smaller, larger = sorted((self.repeats["m"], self.repeats["n"]), key=len)
        across, inner = (*smaller, *larger), max(len(smaller), 1)
        within = [bit for bit in self.repeats["k"] if 1 << self.k_order[bit[1]] < self.slab]
        beyond = [bit for bit in self.repeats["k"] if bit not in within]
        return (*across[:inner], *within, *across[inner:], *self.repeats["b"], *beyond)


def feeding_dots(ops: Sequence[Op]) -> dict[Value, frozenset[Op]]:
    """For the results of `ops`, the dots among them that each depends on."""
    found: dict[Value, frozenset[Op]] = {}
    for op in ops:
        dots = frozenset([op] * (op.opcode == "dot")).union(*(found.get(value, ()) for value in op.inputs()))
        found.update(dict.fromkeys(op.results, dots))
    return found


def refine_dots(function: Function, kpack: int) -> None:
    """A lane's k become adjacent, so that one LDS read serves `kpack` MFMAs (0: as many as it can).

    Where a comes from another dot, k takes the order of that one's n instead, and a never leaves its registers.
    """
    ops = list(function.walk())
    feeding = feeding_dots(ops)
    for op in ops:
        if op.opcode != "dot" or (plan := op.attrs["plan"]).scalar:
            continue
        instruction, a = plan.instruction, op.operands[0]
        lanes, count = _in_lanes(instruction.a, "k"), len(plan.k_order)
        widest = log2(VECTOR_BYTES // a.dtype.bytes)
        first = min(lanes[0] + log2(kpack) if kpack else widest, widest, count - len(lanes))
        places = list(range(first, first + len(lanes)))
        for source in (other for other in ops if other in feeding.get(a, ()) and other.result.shape == a.shape):
            given = _in_lanes(source.attrs["plan"].instruction.c, "n")
            if len(given) == len(lanes) and max(given) < count:
                places = given
        rest = iter(position for position in range(count) if position not in places)
        order = tuple(places[lanes.index(bit)] if bit in lanes else next(rest) for bit in range(count))
        # Safe because a and b share the order, so the same products are summed. It follows from no schedule or hint,
        # so none of those changes a bit (test_no_hint_changes_a_bit).
        op.attrs["plan"] = MfmaPlan(instruction, plan.extents, plan.warps, order)
