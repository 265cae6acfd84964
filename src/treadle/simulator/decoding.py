"""What every decoder needs: a way to refuse a statement, strings, and the instructions that all chips have alike."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from treadle.simulator.code import Array, Mask
from treadle.simulator.faults import SimulationError, Site
from treadle.simulator.warp import Warp

STRING = r'"(?:[^"\\\n]|\\.)*"'


class Unknown(Exception):
    """The statement is not one that the simulator knows."""


@contextmanager
def refusing(subject: str, site: Site) -> Iterator[None]:
    """Reports what goes wrong with one statement. Inline assembly can hold any text, which may fail in any way."""
    try:
        yield
    except Unknown as reason:
        raise SimulationError("unknown instruction", f"{subject}: {reason}", [site]) from None
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise SimulationError("unknown instruction", f"{subject}: the simulator cannot read it", [site]) from error


def unquoted(string: str) -> bytes:
    """The bytes of a `STRING`, with C's escapes."""
    return string[1:-1].encode(errors="surrogateescape").decode("unicode_escape").encode("latin-1")


def by_truth_table(table: int, a: Array, b: Array, c: Array) -> Array:
    """Any function of three bits, at every position: bit `4 a + 2 b + c` of `table`."""
    result = np.zeros_like(a)
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def trap(warp: Warp, mask: Mask) -> None:
    raise SimulationError("assertion", "the kernel traps")
