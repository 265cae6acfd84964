"""Atomic updates of memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from treadle.simulator.code import Array, Lanewise

# From the old values and the operands to the new values. A decoder adds what its chip does differently for floats.
UPDATES: dict[str, Lanewise] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def exchange(old: Array, new: Array) -> Array:
    return new


def compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


def update_in_turn(
    load: Callable[[Array, int], Array],
    store: Callable[[Array, Array], None],
    addresses: Array,
    update: Lanewise,
    operands: list[Array],
) -> Array:
    """Update each address, and give what each lane found. Lanes that share an address go one after another.

    The operands, and what `update` takes and gives, are rows of bytes.
    """
    found, waiting = np.empty_like(operands[0]), np.arange(len(addresses))
    while len(waiting):
        first = np.unique(addresses[waiting], return_index=True)[1]
        now, waiting = waiting[first], np.delete(waiting, first)
        found[now] = load(addresses[now], found.shape[1])
        store(addresses[now], update(found[now], *(operand[now] for operand in operands)))
    return found
