"""What a kernel is specialised on in each argument (its kind), and what is left to pass at run time (its leaves)."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import treadle.language as tl
from treadle.frontend import DescriptorArgument, KernelSource
from treadle.runtime.errors import ArgumentError, IntegerTooLarge
from treadle.runtime.launch.arrays import Array, as_array
from treadle.runtime.launch.type_names import element_type, type_spelled
from treadle.tools.tensor_descriptor import TensorDescriptor

DIVISORS = tuple((low & -low) or 16 for low in range(16))
"""The greatest power of two up to 16 that divides a number, by the number's lowest four bits."""

Leaf = Array | int | float
"""One parameter of the IR, as passed."""


class Parameter:
    """A parameter of a kernel, with the attributes of Triton's `KernelParam`."""

    def __init__(self, num: int, declared: inspect.Parameter, unspecialised: bool, unaligned: bool) -> None:
        self.num, self.name = num, declared.name
        self.default, self.has_default = declared.default, declared.default is not declared.empty
        self.do_not_specialize, self.do_not_specialize_on_alignment = unspecialised, unaligned
        annotation = "" if declared.annotation in (None, declared.empty) else declared.annotation
        self.annotation = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        self.is_constexpr = "constexpr" in self.annotation
        self.is_const = not self.is_constexpr and "const" in self.annotation
        self.dtype = None if self.is_constexpr else type_spelled(self.annotation)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "default": None}  # which could be anything, and is only of use beside the function


class Constant:
    """The kind of an argument that is known when compiling."""

    __slots__ = ("key", "value")

    def __init__(self, value: object) -> None:
        self.value = value.value if isinstance(value, tl.constexpr) else value
        self.key = constant_key(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (None,)  # once compiled, it only marks an argument that is not passed


@dataclass(frozen=True)
class Group:
    """The kind of a tuple."""

    items: tuple[Kind, ...]
    named: Any = None  # the class of a named tuple

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (self.items,)


class Descriptor(NamedTuple):
    dtype: tl.dtype
    block_shape: tuple[int, ...]
    padding: str = "zero"


Kind = tl.dtype | Constant | Group | Descriptor


def constant_key(value: Any) -> object:
    """Equal only for values that compile alike, which `1 == 1.0 == True` do not."""
    if isinstance(value, tl.constexpr):
        return constant_key(value.value)
    if isinstance(value, KernelSource):
        return value, value.src
    if isinstance(value, tuple | list):
        return type(value), *map(constant_key, value)
    if isinstance(value, dict):
        return dict, *map(constant_key, value.items())
    if isinstance(value, float):
        return value.hex()
    try:
        hash(value)
    except TypeError:
        return type(value), repr(value)
    return type(value), value


def integer_type(number: int) -> tl.dtype:
    for dtype in (tl.int32, tl.int64, tl.uint64):
        low, high = dtype.ir.limits
        if low <= number <= high:
            return dtype
    raise IntegerTooLarge(f"{number} does not fit in 64 bits")


def kind_of(value: Any, parameter: Parameter) -> Kind:
    if parameter.is_constexpr or value is None:
        return Constant(value)
    if isinstance(value, bool | np.bool_):
        return parameter.dtype or tl.int1
    if isinstance(value, numbers.Integral):
        if value == 1 and not (parameter.do_not_specialize or parameter.dtype):
            return Constant(1)
        return parameter.dtype or integer_type(int(value))
    if isinstance(value, numbers.Real):
        if parameter.dtype and not parameter.dtype.ir.is_float:
            raise ArgumentError(f"expected {parameter.annotation}, not {value!r}")
        return parameter.dtype or tl.float32
    if isinstance(value, tuple):
        items = tuple(kind_of(item, parameter) for item in value)
        return Group(items, named=None if type(value) is tuple else type(value))
    if isinstance(value, TensorDescriptor):
        return Descriptor(element_type(value.base.dtype), tuple(map(int, value.block_shape)), value.padding)
    if isinstance(value, tl.constexpr | tl.dtype | KernelSource | str):
        return Constant(value)
    if array := as_array(value):
        return parameter.dtype if parameter.dtype and parameter.dtype.is_ptr() else tl.pointer_type(array.dtype)
    raise ArgumentError(
        f"expected an array, a number, None, a tuple or a TensorDescriptor, not {type(value).__name__}; "
        "annotate the parameter with `tl.constexpr` to pass any other value"
    )


def leaves_of(value: Any, kind: Kind) -> Iterator[Leaf]:
    if isinstance(kind, tl.dtype):
        if isinstance(kind, tl.pointer_type):
            yield as_array(value) or Array(int(value or 0), kind.element_ty, None)
        else:
            yield float(value) if kind.ir.is_float else int(value)
    elif isinstance(kind, Group):
        for item, item_kind in zip(value, kind.items, strict=True):
            yield from leaves_of(item, item_kind)
    elif isinstance(kind, Descriptor):
        (base,) = leaves_of(value.base, tl.pointer_type(kind.dtype))
        if isinstance(base, Array) and base.address % 16:
            raise ArgumentError("the base of a TensorDescriptor must be 16-byte aligned")
        yield from (base, *map(int, value.shape), *map(int, value.strides[:-1]))


def constants_of(kinds: Iterable[Kind]) -> Iterator[object]:
    for kind in kinds:
        if isinstance(kind, Constant):
            yield kind.value
        elif isinstance(kind, Group):
            yield from constants_of(kind.items)


def all_leaves(values: Sequence[object], kinds: Sequence[Kind]) -> list[Leaf]:
    return [leaf for value, kind in zip(values, kinds, strict=True) for leaf in leaves_of(value, kind)]


def values_of(leaves: Iterable[Leaf]) -> list[int | float]:
    return [leaf.address if isinstance(leaf, Array) else leaf for leaf in leaves]


def arrays_of(leaves: Iterable[Leaf]) -> list[Array]:
    return [leaf for leaf in leaves if isinstance(leaf, Array)]


def slots_of(leaves: Iterable[Leaf]) -> list[object]:
    """What a launcher takes: each value, and after a pointer its owner."""
    slots: list[object] = []
    for leaf in leaves:
        if isinstance(leaf, Array):
            slots.append(leaf.address)
        slots.append(leaf)
    return slots


def divisors_of(leaves: Iterable[Leaf]) -> tuple[int, ...]:
    integers = (value if isinstance(value, int) else 1 for value in values_of(leaves))
    return tuple(DIVISORS[value & 15] for value in integers)


def divisor_bounds(kind: Kind, parameter: Parameter) -> list[tuple[int, int]]:
    """For each leaf, the divisor that goes without saying, and the greatest that a variant may assume.

    That is 0 where it may assume nothing else of the value either.
    """
    if isinstance(kind, Group):
        return [bounds for item in kind.items for bounds in divisor_bounds(item, parameter)]
    if isinstance(kind, Descriptor):
        # The base, the extents, and all strides but the last. A descriptor's base and rows are 16-byte aligned.
        outer_axes = len(kind.block_shape) - 1
        stride_divisor = 16 // kind.dtype.ir.bytes
        extents = [(1, 1)] * outer_axes + [(1, 16)]
        strides = [(stride_divisor, stride_divisor)] * outer_axes
        return [(16, 16), *extents, *strides]
    if isinstance(kind, Constant):
        return []
    if kind.is_int_signed() and parameter.do_not_specialize:
        return [(1, 0)]
    min_divisor = kind.ir.pointee.bytes if kind.ir.pointee else 1
    is_exempt = parameter.do_not_specialize or parameter.do_not_specialize_on_alignment
    if is_exempt or kind.ir.is_float or kind is tl.int1:
        return [(min_divisor, min_divisor)]
    return [(min_divisor, 16)]


def spelling_of(kind: Kind) -> Any:
    """As in a signature for `compile`."""
    if isinstance(kind, Group):
        return tuple(map(spelling_of, kind.items))
    if isinstance(kind, Descriptor):
        return f"tensordesc<{spelling_of(kind.dtype)}{list(kind.block_shape)}>"
    if isinstance(kind, tl.pointer_type):
        star = "*k" if kind.const else "*"
        return star + spelling_of(kind.element_ty)
    if isinstance(kind, Constant):
        return "constexpr"
    return kind.name if kind.is_floating() else kind.ir.name


def for_frontend(kind: Kind) -> object:
    if isinstance(kind, Constant):
        return tl.constexpr(kind.value)
    if isinstance(kind, Group):
        items = [for_frontend(item) for item in kind.items]
        return kind.named(*items) if hasattr(kind.named, "_fields") else tuple(items)
    return DescriptorArgument(*kind) if isinstance(kind, Descriptor) else kind
