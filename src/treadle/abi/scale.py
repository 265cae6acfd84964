"""How large a launch is, as coarsely as a plan cares. A plan for one scale is right in a launch of any other."""

from __future__ import annotations

from bisect import bisect_left
from itertools import product
from typing import NamedTuple

CROWDS = ((1,), (2, 3, 4), (6, 10, 16), (24, 40, 64), (150, 500))
"""Programs for each SM: a few examples of each class, which ends with its last one. The last class has no end."""

TRIPS = (1, 3, 32)
"""Of the loops whose trips a launch can tell: an example of each class."""
MOST_TRIPS = (1, 7)  # in each class but the last
MANY_TRIPS = len(MOST_TRIPS)

_LONG_AXIS = 8  # programs


class Scale(NamedTuple):
    crowd: int = 2  # the position of its class in CROWDS
    trips: int = MANY_TRIPS  # the position in TRIPS of the first class that is proved to hold all those loops
    long_axis: int = 0  # along which programs can share blocks


USUAL_SCALE = Scale()  # where the grid is not known
SCALES = tuple(Scale(*parts) for parts in product(range(len(CROWDS)), range(len(TRIPS)), range(3)))
_MOST_IN_A_CLASS = [examples[-1] for examples in CROWDS[:-1]]


def scale_of(grid: tuple[int, ...], sms: int, trips: int = MANY_TRIPS) -> Scale:
    x, y, z = grid
    long_axis = next((axis for axis, extent in enumerate(grid) if extent >= _LONG_AXIS), 0)
    return Scale(bisect_left(_MOST_IN_A_CLASS, x * y * z / sms), trips, long_axis)
