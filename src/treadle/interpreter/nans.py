"""Traces each stored NaN back to the op that made it from numbers.

A tile that holds a NaN has a twin of integers, which says for each element where its NaN comes from. So one that a mask
or a `where` drops is never reported. Nor is one that the kernel was given: by a load, as a constant or as bits.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import Finding, NaNWarning, render
from treadle.interpreter.machine import HANDLERS, Frame
from treadle.ir import OPCODES, Op, Span, Value
from treadle.support.numerics import Array

_GIVEN = 1  # as a source; 0 is for a number, and the larger ones count the origins
_MOVES = ("broadcast", "reshape", "permute", "join", "split", "gather", "slice")
_MAKE_NONE = {"const", "load", "bitcast", "hint", "addptr", "and", "or", "lt", "le", "gt", "ge", "eq", "ne"}
_COMBINES = ("reduce", "scan", "dot")
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "div_rn": "/", "rem": "%"}
_KEEPS_NANS = {*_SIGNS, "fma", "abs", "cast", "exp", "exp2", "log", "log2", "sqrt", "rsqrt"}


class _Origin(NamedTuple):
    op: Op
    operands: tuple[float, ...]  # of an elementwise op, where it first gave a NaN


class NaNs:
    """Of one launch. It is shown each op that has run."""

    def __init__(self) -> None:
        self.findings: dict[Span | None, Finding] = {}  # by where the NaN arose
        self._origins: list[_Origin] = []
        # By the identity of an array, which loops and branches pass on as it is. What stands beside the twin either
        # keeps that identity from being reused, or removes the entry in time.
        self._twins: dict[int, tuple[object, Array]] = {}

    def observe(self, op: Op, frame: Frame) -> None:
        if op.opcode in _MAKE_NONE:
            return
        if op.opcode in ("store", "atomic"):
            self._check_store(op, frame)
        elif op.opcode in _MOVES:
            if self._twins and any(id(frame[x]) in self._twins for x in op.operands):
                self._move(op, frame)
        elif op.opcode in _COMBINES or OPCODES[op.opcode].elementwise:
            for result in op.results:
                # A block of scalars is run on whole arrays, and the op that owns it answers for it.
                is_traced = result.dtype.is_float and frame[result].shape == result.shape
                count = is_traced and np.count_nonzero(is_nan := np.isnan(frame[result]))
                if count and not self._pass_on(op, frame, int(count)):
                    self._trace(op, frame, result, is_nan)

    def _sources(self, value: Value, frame: Frame) -> Array:
        held = frame[value]
        if known := self._twins.get(id(held)):
            return known[1]
        return np.isnan(held) * np.int32(_GIVEN) if value.dtype.is_float else np.zeros(held.shape, np.int32)

    def _remember(self, held: Any, sources: Array) -> None:
        key, twins = id(held), self._twins
        keeper = weakref.ref(held, lambda _: twins.pop(key, None)) if isinstance(held, np.ndarray) else held
        twins[key] = keeper, sources

    def _move(self, op: Op, frame: Frame) -> None:
        twins = Frame(frame.launch, frame.program)
        twins.update({x: self._sources(x, frame) if x.dtype.is_float else frame[x] for x in op.operands})
        HANDLERS[op.opcode](op)(twins)
        for result in op.results:
            self._remember(frame[result], twins[result])

    def _pass_on(self, op: Op, frame: Frame, count: int) -> bool:
        """If the result has just the NaNs of one operand, as it mostly does, it shares that one's twin."""
        for operand in op.operands if op.opcode in _KEEPS_NANS else ():
            if (known := self._twins.get(id(frame[operand]))) and np.count_nonzero(known[1]) == count:
                self._remember(frame[op.result], known[1])
                return True
        return False

    def _trace(self, op: Op, frame: Frame, result: Value, is_nan: Array) -> None:
        if op.opcode == "select":  # which makes none
            if not any(id(frame[x]) in self._twins for x in op.operands):
                return
            sources = np.where(frame[op.operands[0]], *(self._sources(x, frame) for x in op.operands[1:]))
        else:
            sources = _inherited(op, [self._sources(x, frame) for x in op.operands]) * is_nan
        if (is_new := is_nan & (sources == 0)).any():
            at = np.unravel_index(is_new.argmax(), is_new.shape)
            shown = [] if op.blocks or op.opcode == "dot" else op.operands
            operands = tuple(float(np.broadcast_to(frame[x], is_new.shape)[at]) for x in shown)
            self._origins.append(_Origin(op, operands))
            sources = np.where(is_new, np.int32(_GIVEN + len(self._origins)), sources)
        if sources.max() > _GIVEN:
            self._remember(frame[result], sources)

    def _check_store(self, op: Op, frame: Frame) -> None:
        known = self._twins.get(id(frame[op.operands[-1]]))
        if known is None:
            return
        stored = np.asarray(known[1] * frame[op.operands[1]])
        for source in np.unique(stored[stored > _GIVEN]).tolist():
            origin = self._origins[source - _GIVEN - 1]
            if origin.op.span not in self.findings:
                index = np.argwhere(stored == source)[0].tolist()
                self.findings[origin.op.span] = _finding(origin, op, frame.program, index)


def _inherited(op: Op, sources: Sequence[Array]) -> Array:
    """For each element of the op's result, a source of a NaN among the elements that it is computed from, or 0."""
    if op.opcode == "dot":
        a, b, acc, *_ = sources
        sources = [a.max(-1, keepdims=True), b.max(-2, keepdims=True), acc]
    elif op.opcode == "reduce":
        sources = [x.max(op.attrs["axis"]) for x in sources]
    elif op.opcode == "scan":
        sources = [x.max(op.attrs["axis"], keepdims=True) for x in sources]
    return np.asarray(reduce(np.maximum, sources, np.int32(0)))


def _spelled(origin: _Origin) -> str:
    op, operands = origin.op, [f"{x:g}" for x in origin.operands]
    if op.opcode in _SIGNS:
        return f" {_SIGNS[op.opcode]} ".join(operands)
    if op.opcode == "dot":
        return "0 * inf or inf - inf in a dot"
    if op.blocks or op.opcode == "inline_asm":
        return {"reduce": "a reduction", "scan": "a scan"}.get(op.opcode, "an elementwise function")
    return f"{op.attrs.get('symbol', op.opcode).removeprefix('__nv_')}({', '.join(operands)})"


def _finding(origin: _Origin, store: Op, program: tuple[int, ...], index: list[int]) -> Finding:
    lane = f", at index {index} of the tile" if index else ""
    lines = [
        render(f"a NaN that is stored arises from {_spelled(origin)}", origin.op.span),
        render(f"Program {program} stores it{lane}", store.span),
    ]
    return Finding(NaNWarning("\n".join(lines)), origin.op.span)
