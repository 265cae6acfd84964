"""Polynomials with integer coefficients, over scalar values of the IR and the coordinates of a tile."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from treadle.ir import Value


class Atom(NamedTuple):
    """`order` sorts atoms the same way in every run. Coordinates have no value, and the order -1 - axis."""

    order: int
    value: Value | None = None


Monomial = tuple[Atom, ...]


def coordinate(axis: int) -> Atom:
    return Atom(-1 - axis)


class Polynomial:
    __slots__ = ("terms",)

    def __init__(self, terms: Iterable[tuple[Monomial, int]] = ()) -> None:
        sums: dict[Monomial, int] = {}
        for monomial, factor in terms:
            sums[monomial] = sums.get(monomial, 0) + factor
        self.terms = tuple(sorted(term for term in sums.items() if term[1]))

    @staticmethod
    def of(term: Atom | int) -> Polynomial:
        return Polynomial([((), term) if isinstance(term, int) else ((term,), 1)])

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial(self.terms + _lift(other).terms)

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + other * -1

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial((tuple(sorted(m + n)), a * b) for m, a in self.terms for n, b in _lift(other).terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __bool__(self) -> bool:
        return bool(self.terms)

    @property
    def constant(self) -> int | None:
        return None if any(monomial for monomial, _ in self.terms) else self.constant_term

    @property
    def constant_term(self) -> int:
        return sum(factor for monomial, factor in self.terms if not monomial)

    @property
    def atoms(self) -> list[Atom]:
        return [atom for monomial, _ in self.terms for atom in monomial]

    def where(self, keep: Callable[[Atom], bool]) -> Polynomial:
        """The terms made only of atoms that pass."""
        return Polynomial(term for term in self.terms if all(map(keep, term[0])))

    def divide(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """A quotient and the remainder: the terms that hold the divisor's last term go to the quotient."""
        atoms, scale = divisor.terms[-1]
        quotient = []
        for monomial, factor in self.terms:
            rest = list(monomial)
            for atom in atoms:
                if atom in rest:
                    rest.remove(atom)
            if len(rest) + len(atoms) == len(monomial) and factor % scale == 0:
                quotient.append((tuple(rest), factor // scale))
        whole = Polynomial(quotient)
        return whole, self - whole * divisor

    def linear(self, rank: int) -> tuple[Polynomial, list[Polynomial]] | None:
        """The value at a tile's origin and the slope along each axis, if it is linear in the coordinates."""
        if any(sum(atom.value is None for atom in monomial) > 1 for monomial, _ in self.terms):
            return None
        slopes = [self.divide(Polynomial.of(coordinate(axis)))[0] for axis in range(rank)]
        return self.where(lambda atom: atom.value is not None), slopes

    def bounds(self, of_atom: Callable[[Atom], tuple[int, int]]) -> tuple[int, int]:
        low = high = 0
        for monomial, factor in self.terms:
            ends = [factor]
            for atom in monomial:
                ends = [end * limit for end in (min(ends), max(ends)) for limit in of_atom(atom)]
            low, high = low + min(ends), high + max(ends)
        return low, high


def _lift(term: Polynomial | int) -> Polynomial:
    return term if isinstance(term, Polynomial) else Polynomial.of(term)
