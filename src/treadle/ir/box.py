"""A tile as a box in a strided array, and the test of whether that is exact for one program and trip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from treadle.abi.binary import Formula
from treadle.analysis.polynomial import Atom, Polynomial
from treadle.ir import Value
from treadle.ir.folding import FoldingBuilder
from treadle.ir.types import i1, i32, i64


class Condition(NamedTuple):
    """Holds if `least`, plus those of `slopes` that are negative, is at least zero."""

    least: Polynomial
    slopes: tuple[Polynomial, ...]
    at_edge: bool  # whether ordinary launches have tiles that fail it; if not, it takes an overflow


@dataclass(frozen=True, repr=False)
class Box:
    """Axes run from the innermost. One more than the tile has takes what is left of the offset, in granules."""

    base: int  # the position of a parameter
    axes: tuple[int, ...]  # the tile's axis for each
    extents: tuple[Formula, ...]
    strides: tuple[Formula, ...]  # in bytes, without the innermost
    coordinates: tuple[Polynomial, ...]
    granule: int  # in elements: the innermost coordinate, and the extra one before dividing, must be multiples of it
    conditions: tuple[Condition, ...]

    @property
    def has_edges(self) -> bool:
        return any(condition.at_edge for condition in self.conditions)

    @cached_property
    def atoms(self) -> list[Atom]:
        polynomials = [*self.coordinates, *(p for least, slopes, _ in self.conditions for p in (least, *slopes))]
        return sorted({atom for polynomial in polynomials for atom in polynomial.atoms})

    @property
    def inputs(self) -> list[Value]:
        return [atom.value for atom in self.atoms if atom.value]

    def emit(self, builder: FoldingBuilder, inputs: Sequence[Value]) -> tuple[Value, Value, list[Value]]:
        """Whether this tile is clear of edges, whether the box is exact for it, and its coordinates."""
        zero, one = builder.const(0, i64), builder.const(1, i64)
        wide = {
            atom: builder.emit("select", value, one, zero) if value.dtype is i1 else builder.cast(value, i64)
            for atom, value in zip(self.atoms, inputs, strict=True)
        }

        def evaluate(polynomial: Polynomial, total: Value) -> Value:
            # What is defined earliest is combined first, so that it can leave a loop.
            for monomial, factor in sorted(polynomial.terms, key=lambda term: term[0][-1:]):
                product = builder.const(factor, i64)
                for atom in monomial:
                    product = builder.emit("mul", product, wide[atom])
                total = builder.emit("add", total, product)
            return total

        exact = inside = builder.const(1, i1)
        for least, slopes, at_edge in self.conditions:
            total = zero
            for slope in slopes:
                total = builder.emit("add", total, builder.emit("min", evaluate(slope, zero), zero))
            holds = builder.emit("ge", evaluate(least, total), zero)
            exact, inside = builder.emit("and", exact, holds), builder.emit("and", inside, holds) if at_edge else inside
        coordinates = [evaluate(polynomial, zero) for polynomial in self.coordinates]
        for value in (coordinates[0], *coordinates[len(self.axes) :]):
            exact = builder.emit("and", exact, builder.emit("eq", builder.apply("and", value, self.granule - 1), zero))
        if len(coordinates) > len(self.axes):
            coordinates[-1] = builder.apply("shr", coordinates[-1], self.granule.bit_length() - 1)
        return inside, exact, [builder.cast(value, i32) for value in coordinates]

    def __repr__(self) -> str:
        return f"box(base={self.base}, extents={self.extents}, strides={self.strides})"
