"""Loads, stores and atomics, each checked against the storage of the argument that its pointer comes from."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import KernelFault
from treadle.interpreter.machine import Frame, Kernel, Launch, Step, handles
from treadle.interpreter.overflow import find_overflow
from treadle.ir import Op
from treadle.support.numerics import Array, bits_of, numpy_type
from treadle.support.regions import BadAddress, Piece, gathered

_UPDATES: dict[str, Kernel] = {
    "add": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": np.minimum,
    "max": np.maximum,
    "xchg": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(bits_of(old) == bits_of(expected), new, old),
}


def _access(op: Op, perform: Callable[..., Any]) -> Step:
    """A step that calls `perform(launch, addresses, mask, *values)`, and explains what goes wrong in it."""

    def step(frame: Frame) -> None:
        try:
            if frame.launch.has_large_arguments:  # only there can a wrapped offset land inside an argument
                _refuse_overflow(op, frame)
            result = perform(frame.launch, *[np.asarray(frame[x]) for x in op.operands])
        except BadAddress as error:
            _refuse_overflow(op, frame)
            at = np.argwhere((frame[op.operands[0]] == error.address) & frame[op.operands[1]])[0].tolist()
            lane = f", at index {at} of the tile" if at else ""
            raise KernelFault(f"this {op.opcode} {error} (in program {frame.program}{lane})", op.span) from None
        if op.results:
            frame[op.results[0]] = result[()]

    return step


def _refuse_overflow(op: Op, frame: Frame) -> None:
    if (culprit := find_overflow(op, frame)) is not None:
        message = (
            f"this {culprit.result.dtype.bits}-bit offset overflowed in program {frame.program}, so the {op.opcode} at "
            f"{op.span} has a wrong address: widen an operand first, with .to(tl.int64)"
        )
        raise KernelFault(message, culprit.span) from None


def _locate(launch: Launch, op: Op, addresses: Array, type: np.dtype[Any]) -> list[Piece]:
    return launch.memory.locate(addresses, type, launch.homes.get(op.operands[0]))


def _write(launch: Launch, op: Op, pieces: list[Piece], values: Array) -> None:
    for piece in pieces:
        if launch.races:
            launch.races.write(op, piece, values[piece.lanes])
        piece.view[piece.indices] = values[piece.lanes]


@handles("load")
def _load(op: Op) -> Step:
    type = numpy_type(op.result.dtype)

    def read(launch: Launch, addresses: Array) -> Array:
        pieces = _locate(launch, op, addresses, type)
        if launch.races:
            for piece in pieces:
                launch.races.read(op, piece)
        return gathered(pieces, addresses.shape, type)

    def load(launch: Launch, addresses: Array, mask: Array, other: Array) -> Array:
        if mask.all():
            return read(launch, addresses)
        values = other.copy()
        values[mask] = read(launch, addresses[mask])
        return values

    return _access(op, load)


@handles("store")
def _store(op: Op) -> Step:
    def store(launch: Launch, addresses: Array, mask: Array, values: Array) -> None:
        lanes = ... if mask.all() else mask
        _write(launch, op, _locate(launch, op, addresses[lanes], values.dtype), values[lanes])

    return _access(op, store)


def _rounds(addresses: Array) -> list[Array]:
    """The positions in `addresses`, dealt in order into as few groups as leave no address twice in one.

    The addresses a, b, a, a give the rounds [0, 1], [2] and [3].
    """
    order = np.argsort(addresses, kind="stable")
    ranked = addresses[order]
    repeat = np.arange(len(order)) - np.searchsorted(ranked, ranked)
    by_round = order[np.argsort(repeat, kind="stable")]
    round_ends = np.cumsum(np.bincount(repeat))
    return np.split(by_round, round_ends[:-1])


@handles("atomic")
def _atomic(op: Op) -> Step:
    update, type = _UPDATES[op.attrs["kind"]], numpy_type(op.result.dtype)

    def atomic(launch: Launch, addresses: Array, mask: Array, *values: Array) -> Array:
        addresses, operands = addresses[mask], [x[mask] for x in values]
        old, result = np.zeros(addresses.shape, type), np.zeros(mask.shape, type)
        for lanes in _rounds(addresses):
            pieces = _locate(launch, op, addresses[lanes], type)
            old[lanes] = gathered(pieces, lanes.shape, type)
            _write(launch, op, pieces, update(old[lanes], *(x[lanes] for x in operands)))
        result[mask] = old
        return result

    return _access(op, atomic)


@handles("barrier", "directive")
def _barrier(op: Op) -> Step:
    return lambda frame: None
