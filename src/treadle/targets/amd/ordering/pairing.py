"""Does f32 arithmetic two numbers at a time, in the loops whose vector instructions outlast their MFMAs.

`v_pk_mul_f32` and its kin take the time of one single instruction, but cannot run beside an MFMA. So where the MFMAs
hide all the arithmetic, it stays single. Each operand must be a pair of neighbouring registers, or one register twice.
Ops are only paired where that takes no move.

Safe because the packed instructions round each half as the single ones do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import groupby

from treadle.ir import Block, Effect, Function, Op, Value, effect_of
from treadle.ir.types import f32
from treadle.targets.amd.codegen.instructions import call
from treadle.targets.amd.ordering.graph import class_of
from treadle.targets.amd.ordering.groups import TRANS, VALU
from treadle.targets.amd.timing import Timing

_PAIR = "<2 x float>"
_TEXTS = {
    **{name: f"f{name} {{{_PAIR}}}, {{={_PAIR}}}" for name in ("add", "sub", "mul")},
    "fma": call(_PAIR, "fma.v2f32", *[f"{{{_PAIR}}}"] * 3),
}


def pair_arithmetic(
    function: Function, is_uniform: Callable[[Value], bool], watched: Container[Value], timing: Timing
) -> None:
    """The simulator checks the `watched` values one instruction at a time, so those stay single."""
    for loop in function.walk():
        if loop.opcode == "for" and _is_bound_by_arithmetic(loop.blocks[0], is_uniform, timing):
            _Pairer(loop.blocks[0], watched).run()


def _is_bound_by_arithmetic(body: Block, is_uniform: Callable[[Value], bool], timing: Timing) -> bool:
    hidden = sum(timing.idle_alu_cycles(op.attrs["mfma"]) for op in body.ops if "mfma" in op.attrs)
    cycles = {VALU: timing.issue, TRANS: timing.transcendental}
    needed = sum(cycles.get(class_of(op, is_uniform), 0) for op in body.ops[:-1])
    return any("mfma" in op.attrs for op in body.ops) and needed > hidden


def _is_movable(op: Op) -> bool:
    return not op.blocks and bool(op.results) and effect_of(op) is Effect.NONE


class _Pairer:
    def __init__(self, body: Block, watched: Container[Value]) -> None:
        self.body, self.watched = body, watched
        self.pairs: dict[Value, tuple[Value, ...]] = {}  # the registers that each value is known to be one of
        self.carried = dict(zip(body.args[1:], body.yielded, strict=True))

    def run(self) -> None:
        """An op only moves among the pure ops around it."""
        ops: list[Op] = []
        for is_movable, group in groupby(self.body.ops, _is_movable):
            stretch = list(group)
            ops += self._paired(stretch) if is_movable else stretch
        self.body.ops = ops

    def _paired(self, stretch: list[Op]) -> list[Op]:
        packed: dict[Op, Op] = {}
        for alike in self._alike(stretch):
            while len(alike) > 1:
                low = alike.pop(0)
                if self._fit(low, alike[0]):
                    high = alike.pop(0)
                    packed[low] = packed[high] = self._packed(low, high)
        return _sources_first(list(dict.fromkeys(packed.get(op, op) for op in stretch)))

    def _alike(self, stretch: Sequence[Op]) -> Iterator[list[Op]]:
        """Groups of one opcode and place in the source, sources first. Being equally deep, none needs another."""
        depths: dict[Value, int] = {}
        groups: dict[tuple[int, str, object], list[Op]] = defaultdict(list)
        for op in stretch:
            depth = 1 + max((depths.get(value, 0) for value in op.operands), default=0)
            depths.update(dict.fromkeys(op.results, depth))
            if op.opcode in _TEXTS and op.result.dtype is f32 and self._gains(op):
                groups[depth, op.opcode, op.span].append(op)
        for key in sorted(groups, key=lambda key: key[0]):
            yield groups[key]

    def _gains(self, op: Op) -> bool:
        is_negation = op.opcode == "mul" and op.operands[1].constant == -1  # its user does that for nothing
        is_from_zero = op.opcode == "sub" and op.operands[0].constant == 0  # the printer must hide that zero
        return not is_negation and not is_from_zero and op.result not in self.watched

    def _fit(self, low: Op, high: Op) -> bool:
        operands = [pair for pair in zip(low.operands, high.operands, strict=True) if pair[0] is not pair[1]]
        return all(self._pair_of(value) in (None, pair) for pair in operands for value in pair)

    def _pair_of(self, value: Value) -> tuple[Value, ...] | None:
        """None if its register may be any."""
        if value in self.pairs:
            return self.pairs[value]
        if value.constant is not None:
            return ()
        made = self.carried.get(value, value)
        if made.op is None or len(made.op.results) < 2 or made.op.blocks:
            return None
        neighbours = self.body.args if value in self.carried else made.op.results
        first = neighbours.index(value) - made.op.results.index(made) % 2
        return tuple(neighbours[first : first + 2])

    def _packed(self, low: Op, high: Op) -> Op:
        pairs = list(zip(low.operands, high.operands, strict=True))
        op = Op("native", [value for pair in pairs for value in pair], span=low.span)
        op.attrs, op.results = {"gives": _PAIR, "text": _TEXTS[low.opcode]}, [low.result, high.result]
        for pair in (*pairs, tuple(op.results)):
            if pair[0] is not pair[1]:
                self.pairs.update(dict.fromkeys(pair, pair))
        for value in op.results:
            value.op = op
        return op


def _sources_first(ops: list[Op]) -> list[Op]:
    """`ops` in their order, but each after those of them whose results it takes."""
    waiting, order = set(ops), []
    for op in ops:
        stack = [op] if op in waiting else []
        while stack:
            source = next((value.op for value in stack[-1].operands if value.op in waiting), None)
            if source is None:
                waiting.remove(stack[-1])
                order.append(stack.pop())
            else:
                stack.append(source)
    return order
