"""Draws arithmetic on ties, NaN, infinities, subnormal numbers and zeros of both signs.

Nothing else is made of these values. Each chain uses only steps that IEEE 754 settles to the bit, and goes straight
to a store. Some stores hold a law that must be true, which needs no reference.
"""

from __future__ import annotations

import math

from treadle.fuzz.builder import Builder, along
from treadle.fuzz.kernel import BF16, F16, F32, F64, Buffer, Feature, Kind
from treadle.fuzz.windows import offsets, own_part
from treadle.ir.types import Shape

_STEPS = (
    "(-{x})",
    "tl.abs({x})",
    "tl.maximum({x}, {y})",
    "tl.minimum({x}, {y})",
    "tl.maximum({x}, {y}, propagate_nan=tl.PropagateNan.ALL)",
    "tl.where({x} < {y}, {x}, {y})",
    "tl.where({x} != {x}, -0.0, {x})",
    "{x}.to(tl.float16)",
    "{x}.to(tl.float32)",
)
_ROUNDED = ("({x} + {y})", "({x} - {y})", "({x} * {y})", "({x} * 0.5)", "(0.0 - {x})")  # two of them might fuse
_APPROXIMATE = ("tl.exp({x})", "tl.log(tl.abs({x}))", "tl.log2(tl.abs({x}))")


def extremes(b: Builder) -> None:
    b.features.add(Feature.EXTREMES)
    shape, kind = b.shape()[:2], b.pick(F32, F32, F32, F16, BF16, F64)
    b.pick(_exact_chain, _exact_chain, _approximation, _law_of_signs, _law_of_argmax, _law_of_argmax)(b, shape, kind)


def _extreme_tile(b: Builder, shape: Shape, kind: Kind) -> str:
    array = b.argument("x", Buffer(kind.name, math.prod(shape), 0, is_extreme=True))
    return f"tl.load({array} + {offsets(shape)})"


def result_store(b: Builder, text: str, shape: Shape, buffer: Buffer) -> str:
    """A store into a new array like `buffer`, of the size that it takes."""
    size = math.prod(shape)
    array = b.argument("x", buffer._replace(size=size * math.prod(b.grid)))
    return f"tl.store({own_part(array, b.grid, size)} + {offsets(shape)}, {text})"


def law_store(b: Builder, condition: str, shape: Shape = ()) -> str:
    """It stores 1 where the law is broken, in an array of zeros."""
    return result_store(b, f"1 - ({condition}).to(tl.int32)", shape, Buffer("int32", 0, 0, is_law=True))


def _exact_chain(b: Builder, shape: Shape, kind: Kind) -> None:
    steps = [b.pick(*_STEPS) for _ in range(b.pick(1, 2, 3))]
    if b.chance(0.6):
        steps.insert(b.random.randrange(len(steps) + 1), b.pick(*_ROUNDED))
    x, y = b.name("t"), b.name("t")
    lines = [f"{x} = {_extreme_tile(b, shape, kind)}", f"{y} = {_extreme_tile(b, shape, kind)}"]
    lines += [f"{x} = {step.format(x=x, y=y)}.to({kind})" for step in steps]
    if len(shape) == 2 and b.chance(0.3):
        lines.append(f"{x} = tl.{b.pick('max', 'min')}({x}, 1).to({kind})")
        shape = shape[:1]
    b.emit_lines(*lines, result_store(b, x, shape, Buffer(kind.name, 0, 0, is_extreme=True)))


def _approximation(b: Builder, shape: Shape, kind: Kind) -> None:
    text = b.pick(*_APPROXIMATE).format(x=_extreme_tile(b, shape, F32))
    b.emit_lines(result_store(b, text, shape, Buffer(F32.name, 0, 0, tolerance=2e-5)))


def _law_of_signs(b: Builder, shape: Shape, kind: Kind) -> None:
    x, integer = b.name("t"), f"tl.int{8 * kind.bytes}"
    flipped = f"((-{x}).to({integer}, bitcast=True) ^ {x}.to({integer}, bitcast=True)) < 0"
    constant = f"tl.full({shape}, -0.0, {kind}).to({integer}, bitcast=True) < 0"
    law = b.pick(f"({flipped}) | ({x} != {x})", constant)
    b.emit_lines(f"{x} = {_extreme_tile(b, shape, kind)}", law_store(b, law, shape))


def _law_of_argmax(b: Builder, shape: Shape, kind: Kind) -> None:
    """Any index may win a tie, but just one does."""
    at = b.random.randrange(len(shape))
    function, rule = b.pick("argmax", "argmin"), b.pick("", ", tie_break_left=False")
    winner = f"tl.{function}({_extreme_tile(b, shape, kind)}, {at}{rule}, keep_dims=True)"
    wins = f"({along(f'tl.arange(0, {shape[at]})', at, len(shape))} == {winner}).to(tl.int32)"
    b.emit_lines(law_store(b, f"tl.sum({wins}, {at}) == 1", shape[:at] + shape[at + 1 :]))
