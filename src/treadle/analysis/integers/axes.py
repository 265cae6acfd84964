"""How a tile of integers runs along each axis, with one transfer function for each opcode.

`pid * 64 + arange(0, 64)` counts up by one for all 64 elements, from a multiple of 64:

    Axis(contiguity=64, constancy=1, divisibility=64)

Its quotient by 4 repeats in fours, `Axis(contiguity=1, constancy=4)`, but only if it is not negative: division
rounds toward zero, so -4, -3, -2, -1 give -1, 0, 0, 0. Every length is a power of two, and speaks of the groups
that start at a multiple of that length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

from treadle.analysis.integers.bounds import Bounds, lowest_bit
from treadle.ir import Op, Shape, Value


class Axis(NamedTuple):
    contiguity: int = 1  # in runs this long, each element is one more than the last, modulo the type's size
    constancy: int = 1  # in groups this long, the elements are equal
    divisibility: int = 1  # of the first element of each run


class Facts(NamedTuple):
    bounds: Bounds
    axes: tuple[Axis, ...]
    unit: int = 1  # what "one more" adds: for a pointer, the bytes of an element
    hides_runs: bool = False  # whether it may have longer runs than we know, of which its author may know

    def divisibility(self, axis: int, length: int) -> int:
        """What divides the first element of each group of that length."""
        contiguity, _, divisibility = self.axes[axis]
        if length < contiguity:
            divisibility = min(divisibility, length * self.unit)
        return max(divisibility, self.bounds.divisor)

    def aligned_run(self, axis: int) -> int:
        """The longest runs that start at a multiple of their length. None of those wraps, or crosses zero."""
        contiguity = self.axes[axis].contiguity
        return max(min(contiguity, self.divisibility(axis, contiguity) // self.unit), 1)


class Need(Enum):
    """What a transfer function may need to know of an operand's range."""

    NONNEGATIVE = "it is never below zero"
    NO_WRAP = "no run goes from the type's greatest value on to its least"

    def is_met(self, value: Value, bounds: Bounds) -> bool:
        least, most = value.dtype.limits
        if self is Need.NONNEGATIVE:
            return bounds.low >= 0
        return bounds.low > least or bounds.high < most


Oracle = Callable[[Value, Need], bool]


class Site(NamedTuple):
    """One axis of one op, as a transfer function sees it."""

    op: Op
    operands: Sequence[Facts]
    axis: int
    holds: Oracle

    def along(self, position: int) -> Axis:
        return self.operands[position].axes[self.axis]

    @property
    def constancy(self) -> int:
        """Where all operands repeat, so does the result."""
        return min(facts.axes[self.axis].constancy for facts in self.operands)

    def unbroken_run(self, position: int) -> int:
        return unbroken_run(self.op.operands[position], self.operands[position], self.axis, self.holds)

    def groups_between_multiples(self, index: int, period: int) -> int:
        """The length of groups in which operand `index` counts up, and crosses no multiple of the operand `period`."""
        steady = min(self.along(period).constancy, self.operands[period].bounds.divisor)
        return min(self.operands[index].aligned_run(self.axis), steady)


def unbroken_run(value: Value, facts: Facts, axis: int, holds: Oracle) -> int:
    """The longest runs that count up as whole numbers do, and so stay runs in a wider type."""
    contiguity, aligned = facts.axes[axis].contiguity, facts.aligned_run(axis)
    return contiguity if contiguity > aligned and holds(value, Need.NO_WRAP) else aligned


def elementwise(op: Op, operands: Sequence[Facts], holds: Oracle) -> tuple[Axis, ...]:
    """The axes of an op's result, each element of which follows from the matching ones of its operands."""
    on_floats = any(value.dtype.is_float for value in (op.result, *op.operands))
    rule = _repeats if on_floats else _RULES.get(op.opcode, _repeats)
    return tuple(rule(Site(op, operands, axis, holds)) for axis in range(len(op.result.shape)))


def _repeats(site: Site) -> Axis:
    return Axis(1, site.constancy)


def _sum(site: Site, contiguity: int) -> Axis:
    a, b = site.operands
    divisibility = min(a.divisibility(site.axis, contiguity), b.divisibility(site.axis, contiguity) * a.unit)
    return Axis(contiguity, site.constancy, divisibility)


def _add(site: Site) -> Axis:
    a, b = site.along(0), site.along(1)
    return _sum(site, max(min(a.contiguity, b.constancy), min(a.constancy, b.contiguity)))


def _sub(site: Site) -> Axis:
    return _sum(site, min(site.along(0).contiguity, site.along(1).constancy))


def _addptr(site: Site) -> Axis:
    pointer, offset = site.along(0), site.along(1)
    if site.op.operands[1].dtype.bits == 64 or pointer.constancy == 1:
        return _add(site)
    # The offset is widened first.
    return _sum(site, max(min(pointer.contiguity, offset.constancy), min(pointer.constancy, site.unbroken_run(1))))


def _cast(site: Site) -> Axis:
    source, result = site.op.operands[0].dtype, site.op.result.dtype
    if site.operands[0].unit != (result.pointee.bytes if result.pointee else 1):
        return _repeats(site)
    contiguity = site.unbroken_run(0) if result.bits > source.bits else site.along(0).contiguity
    contiguity = min(contiguity, 1 << result.bits - 1)  # so that an aligned run keeps its sign
    return Axis(contiguity, site.constancy, site.operands[0].divisibility(site.axis, contiguity))


def _select(site: Site) -> Axis:
    contiguity = min(site.along(0).constancy, site.along(1).contiguity, site.along(2).contiguity)
    divisibility = min(facts.divisibility(site.axis, contiguity) for facts in site.operands[1:])
    return Axis(contiguity, site.constancy, divisibility)


def _index_below_bound(site: Site) -> Axis:
    """`index < bound` changes only where the index reaches the bound."""
    return Axis(1, max(site.constancy, site.groups_between_multiples(0, 1)))


def _bound_above_index(site: Site) -> Axis:
    return Axis(1, max(site.constancy, site.groups_between_multiples(1, 0)))


def _groups_with_one_quotient(site: Site) -> int:
    length = site.groups_between_multiples(0, 1)
    return length if length > 1 and site.holds(site.op.operands[0], Need.NONNEGATIVE) else 1


def _div(site: Site) -> Axis:
    return Axis(1, max(site.constancy, _groups_with_one_quotient(site)))


def _rem(site: Site) -> Axis:
    length = _groups_with_one_quotient(site)
    return Axis(length, site.constancy, length)


def _shr(site: Site) -> Axis:
    amount = site.operands[1].bounds.constant
    if amount is None or not 0 <= amount < site.op.result.dtype.bits:
        return _repeats(site)
    return Axis(1, max(site.constancy, min(site.operands[0].aligned_run(site.axis), 1 << amount)))


def _and(site: Site) -> Axis:
    """A mask whose low bits are all set keeps runs that are aligned."""
    mask = site.operands[1].bounds.constant
    if mask is None:
        return _repeats(site)
    length = min(site.operands[0].aligned_run(site.axis), lowest_bit(mask + 1))
    return Axis(length, site.constancy, length)


_RULES: dict[str, Callable[[Site], Axis]] = {
    "add": _add, "sub": _sub, "addptr": _addptr, "cast": _cast, "bitcast": _cast, "select": _select, "div": _div,
    "rem": _rem, "shr": _shr, "and": _and, "lt": _index_below_bound, "ge": _index_below_bound,
    "gt": _bound_above_index, "le": _bound_above_index,
}  # fmt: skip


def rearranged(op: Op, source: Facts) -> tuple[Axis, ...]:
    """The axes of a broadcast, a reshape, a permute or a sample."""
    old, new = op.operands[0].shape, op.result.shape
    if op.opcode == "permute":
        return tuple(source.axes[axis] for axis in op.attrs["order"])
    if op.opcode == "sample":
        return tuple(Axis() if axis == op.attrs["axis"] else along for axis, along in enumerate(source.axes))
    if op.opcode == "broadcast":
        return tuple(source.axes[axis] if old and old[axis] == n else Axis(1, n) for axis, n in enumerate(new))
    return _reshaped(source, old, new)


def _strides(shape: Shape) -> list[int]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return strides


def _reshaped(source: Facts, old: Shape, new: Shape) -> tuple[Axis, ...]:
    """An axis keeps its facts if as many elements lie after it as before."""
    by_stride = {stride: axis for axis, stride in enumerate(_strides(old)) if old[axis] > 1}
    axes = []
    for extent, stride in zip(new, _strides(new), strict=True):
        if extent == 1 or stride not in by_stride:
            axes.append(Axis())
            continue
        contiguity, constancy, _ = source.axes[by_stride[stride]]
        contiguity = min(contiguity, extent)
        axes.append(Axis(contiguity, min(constancy, extent), source.divisibility(by_stride[stride], contiguity)))
    return tuple(axes)


def common_axes(a: Facts, b: Facts) -> tuple[Axis, ...]:
    """What holds of both."""
    axes = []
    for axis, (x, y) in enumerate(zip(a.axes, b.axes, strict=True)):
        contiguity = min(x.contiguity, y.contiguity)
        divisibility = min(a.divisibility(axis, contiguity), b.divisibility(axis, contiguity))
        axes.append(Axis(contiguity, min(x.constancy, y.constancy), divisibility))
    return tuple(axes)
