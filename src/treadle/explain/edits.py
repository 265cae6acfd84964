"""Tries edits that trade a little accuracy for speed, which only a kernel's author may decide on.

Each is made in a copy of the tile IR, which is then compiled and modelled like the kernel itself. So a gain is that of
the final assembly, and an edit that would not help, as in a kernel that memory bounds, is never proposed.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treadle.analysis.queries import behind
from treadle.errors import TreadleError
from treadle.explain.costs import Model
from treadle.explain.instructions import shared_bytes_of
from treadle.explain.model import Cost, Line
from treadle.ir import Block, Builder, Decision, Function, Op, Span, Value
from treadle.ir.types import f32
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.specialization import Specialization

_MIN_GAIN = 0.03  # of the modelled time; the model is no finer than that
_WIDE_READ = 16  # bytes

Rewrite = Callable[[Builder, Op], Value]


class Edit(NamedTuple):
    topic: str
    choice: str  # what the kernel does now
    advice: str
    suits: Callable[[Op], bool]
    rewrite: Rewrite


class Proposal(NamedTuple):
    notes: list[Decision]  # one for each place that is to change
    gain: float  # the share of the modelled time that it saves
    edited: Specialization | None = None  # the kernel with the edit, if that is one of its code alone


def _symbol(op: Op) -> str:
    return op.attrs.get("symbol", "").removeprefix("__nv_")


def _approximate_tanh(builder: Builder, op: Op) -> Value:
    text = "tanh.approx.f32 $0, $1;"
    return builder.emit(
        "inline_asm", *op.operands, type=op.result.type, text=text, constraints="=r,r", pack=1, pure=True
    )


def _tanh_by_exp(builder: Builder, op: Op) -> Value:
    one, two = (builder.const(number, f32, op.result.shape) for number in (1, 2))
    power = builder.emit("exp", builder.emit("mul", two, op.operands[0]))
    return builder.emit("sub", one, builder.emit("div", two, builder.emit("add", power, one), symbol=_FAST_DIVISION))


def _fast_function(name: str) -> Edit:
    def rewrite(builder: Builder, op: Op) -> Value:
        return builder.emit("extern", *op.operands, type=op.result.type, symbol=f"__nv_fast_{name}f")

    def suits(op: Op) -> bool:
        return _symbol(op) == f"{name}f" or op.opcode == name

    return Edit("function", f"a precise {name}", f"call libdevice.fast_{name}f, which is approximate", suits, rewrite)


def _by_exp2(builder: Builder, op: Op) -> Value:
    scale = builder.const(float(np.float32(1 / np.log(2))), f32, op.result.shape)
    return builder.emit("exp2", builder.emit("mul", op.operands[0], scale))


def _is_division(op: Op) -> bool:
    is_fast = op.attrs.get("approx") or op.attrs.get("symbol") == _FAST_DIVISION
    return op.opcode in ("div", "div_rn") and not is_fast


def _shares_its_divisor(op: Op) -> bool:
    if not _is_division(op):
        return False
    divisor = behind(op.operands[1], "broadcast")
    return divisor.constant is not None or divisor.type.size < op.result.type.size


def _by_reciprocal(builder: Builder, op: Op) -> Value:
    dividend, divisor = op.operands[0], behind(op.operands[1], "broadcast")
    if divisor.constant:
        reciprocal = builder.const(float(np.float32(1 / divisor.constant)), f32, divisor.shape)
    else:
        reciprocal = builder.emit("div", builder.const(1, f32, divisor.shape), divisor)
    return builder.emit("mul", dividend, builder.broadcast(reciprocal, dividend.shape))


def _fast_division(builder: Builder, op: Op) -> Value:
    return builder.emit("div", *op.operands, symbol=_FAST_DIVISION)


_FAST_DIVISION = "__nv_fast_fdividef"
_TANH_ON_NVIDIA = (
    'write tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1), '
    "which is right to about 11 bits"
)
_TANH_ELSEWHERE = "write 1 - libdevice.fast_dividef(2.0, tl.exp(2 * x) + 1), whose error is about 1e-7, even near 0"
_EXP2_ADVICE = "write tl.exp2(x * 1.44269504), which may give 0 for a result below 2**-126"
_FAST_DIVISION_ADVICE = (
    "call libdevice.fast_dividef(x, y), which gives 0 where y is above 2**126; "
    "tl.sigmoid(x) is fast_dividef(1.0, 1 + tl.exp(-x))"
)


def _edits_for(target: str) -> list[Edit]:
    advice, tanh = (_TANH_ON_NVIDIA, _approximate_tanh) if target.startswith("sm") else (_TANH_ELSEWHERE, _tanh_by_exp)
    return [
        Edit("function", "a precise tanh", advice, lambda op: _symbol(op) == "tanhf", tanh),
        Edit("function", "exp", _EXP2_ADVICE, lambda op: op.opcode == "exp" or _symbol(op) == "expf", _by_exp2),
        *map(_fast_function, ("log", "log2", "sin", "cos", "pow")),
        Edit(
            "division",
            "many elements by one divisor",
            "multiply by the reciprocal, as in x * (1 / y)",
            _shares_its_divisor,
            _by_reciprocal,
        ),
        Edit(
            "division",
            "over the whole range of f32",
            _FAST_DIVISION_ADVICE,
            lambda op: _is_division(op) and not _shares_its_divisor(op),
            _fast_division,
        ),
    ]


def model_of(kernel: CompiledKernel, specialization: Specialization | None = None) -> Model:
    """Of the kernel's last launch; or of that launch with another version of the kernel."""
    binary = specialization.binary(kernel.widths, kernel.failed) if specialization else kernel.binary
    assert binary is not None and kernel.sizes is not None
    own = specialization or kernel.specialization
    return Model(own.prepared.compilation(own.target, kernel.widths).specialised, binary, kernel.sizes)


def proposals(kernel: CompiledKernel, model: Model, cost: Cost) -> Iterator[Proposal]:
    shares = {tuple(line.at): line.microseconds / cost.microseconds for line in cost.lines}
    for edit in _edits_for(kernel.specialization.target):
        function = kernel.specialization.function.clone()
        spans = _apply(edit, function.body)
        if sum(shares.get(place, 0) for place in {span[:2] for span in spans}) < _MIN_GAIN:
            continue
        try:
            edited = model_of(kernel, twin := _with_function(kernel.specialization, function))
        except TreadleError:  # as for a function that this target's library lacks
            continue
        if (gain := 1 - edited.microseconds() / cost.microseconds) >= _MIN_GAIN:
            before, after = model.instructions(), edited.instructions()
            reason = f"a warp runs about {before:,.0f} instructions, where {after:,.0f} would do"
            yield Proposal([Decision(span, edit.topic, edit.choice, reason, edit.advice) for span in spans], gain, twin)
    yield from _wider_reads(model, cost)


def _apply(edit: Edit, block: Block) -> list[Span]:
    """To every op that it suits. Gives their places."""
    builder, spans = Builder(), []
    for op in block.ops:
        for inner in op.blocks:
            spans += _apply(edit, inner)
        if op.span and len(op.results) == 1 and op.result.dtype is f32 and op.result.shape and edit.suits(op):
            builder.span = op.span
            edit.rewrite(builder, op)
            builder.block.ops[-1].results, op.result.op = op.results, builder.block.ops[-1]
            spans.append(op.span)
        else:
            builder.block.ops.append(op)
    block.ops = builder.block.ops
    return spans


def _with_function(specialization: Specialization, function: Function) -> Specialization:
    twin = copy.copy(specialization)  # which, like a pickle, leaves out all that was built
    twin.function, twin.options = function, replace(specialization.options, schedule=())
    return twin


def _wider_reads(model: Model, cost: Cost) -> Iterator[Proposal]:
    """This edit is one of the tensor's layout, so its gain is worked out from the assembly as it is."""
    dots = [op for op in model.function.walk() if op.opcode == "dot"]
    loads = (behind(operand, "permute", "reshape").made_by("load") for dot in dots for operand in dot.operands[:2])
    spans = {op.span[:2]: op.span for op in (*dots, *loads) if op and op.span}

    def is_narrow(line: Line) -> bool:
        is_read = line.kind == "shared" and line.mnemonic.startswith(("ds_read", "ld."))
        return is_read and line.at in spans and shared_bytes_of(line.mnemonic) < 4

    def discount(line: Line) -> float:
        return shared_bytes_of(line.mnemonic) / _WIDE_READ if is_narrow(line) else 1.0

    if (gain := 1 - model.microseconds(discount) / cost.microseconds) < _MIN_GAIN:
        return
    pairs = zip(model.lines, model.frequencies, strict=True)
    reads = [(line, frequency) for line, frequency in pairs if frequency and is_narrow(line)]
    reason = (
        f"k is not an operand's adjacent axis, so a warp runs {sum(n for _, n in reads):,.0f} {reads[0][0].mnemonic}"
    )
    advice = "give the dot that operand with k adjacent in memory, from a transposed copy if need be"
    places = dict.fromkeys(spans[line.at] for line, _ in reads if line.at)
    choice = "one element at a time from shared memory"
    yield Proposal([Decision(span, "reads", choice, reason, advice) for span in places], gain)
