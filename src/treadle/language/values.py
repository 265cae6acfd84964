"""What a name in a kernel can hold.

A value known at compile time is the plain Python object; `constexpr` only marks one as such outside a kernel.
A run-time value is a `tensor`. Tuples and `Composite`s hold both kinds.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self, SupportsIndex

from treadle import ir
from treadle.errors import CompilationError
from treadle.language.dtypes import block_type, dtype


@dataclass(frozen=True)
class constexpr_type:
    value: Any


@dataclass(frozen=True)
class tuple_type:
    types: tuple[Any, ...]
    fields: tuple[str, ...] | None = None


class constexpr:
    """A value that is fixed when the kernel is compiled. It behaves like the value itself."""

    def __init__(self, value: Any) -> None:
        self.value: Any = value.value if isinstance(value, constexpr) else value

    def __class_getitem__(cls, _: Any) -> type[constexpr]:
        return cls

    @property
    def type(self) -> constexpr_type:
        return constexpr_type(self.value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value}]"

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __iter__(self) -> Iterator[Any]:
        yield from self.value

    def __getitem__(self, index: Any) -> Any:
        return self.value[unwrap(index)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)


def _forward(name: str, reflected: bool = False) -> None:
    function = getattr(operator, f"__{name}__")

    def method(*operands: Any) -> constexpr:
        plain = [x.value if isinstance(x, constexpr) else x for x in operands]
        if reflected:
            plain.reverse()
        return constexpr(function(*plain))

    setattr(constexpr, f"__r{name}__" if reflected else f"__{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    _forward(_name)
    _forward(_name, reflected=True)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "invert"):
    _forward(_name)

Operator = Callable[["tensor", Any], "tensor"]


class tensor:
    """A tile, or with shape () a scalar. The modules that define operations add its operators and methods."""

    __slots__ = ("dtype", "handle")
    __array_ufunc__ = None  # so that NumPy's scalars leave the operation to us

    __add__: ClassVar[Operator]
    __radd__: ClassVar[Operator]
    __sub__: ClassVar[Operator]
    __rsub__: ClassVar[Operator]
    __mul__: ClassVar[Operator]
    __rmul__: ClassVar[Operator]
    __truediv__: ClassVar[Operator]
    __rtruediv__: ClassVar[Operator]
    __floordiv__: ClassVar[Operator]
    __mod__: ClassVar[Operator]
    __and__: ClassVar[Operator]
    __or__: ClassVar[Operator]
    __xor__: ClassVar[Operator]
    __lshift__: ClassVar[Operator]
    __rshift__: ClassVar[Operator]
    __lt__: ClassVar[Operator]
    __le__: ClassVar[Operator]
    __gt__: ClassVar[Operator]
    __ge__: ClassVar[Operator]
    __getitem__: ClassVar[Operator]
    __neg__: ClassVar[Callable[[tensor], tensor]]
    __pos__: ClassVar[Callable[[tensor], tensor]]
    __invert__: ClassVar[Callable[[tensor], tensor]]
    to: ClassVar[Callable[..., tensor]]

    def __init__(self, handle: ir.Value, type: dtype) -> None:
        self.handle, self.dtype = handle, type.scalar

    @property
    def shape(self) -> ir.Shape:
        return self.handle.type.shape

    @property
    def numel(self) -> int:
        return self.handle.type.size

    @property
    def type(self) -> dtype:
        return block_type(self.dtype, self.shape) if self.shape else self.dtype

    def __repr__(self) -> str:
        return str(self.type)

    def __bool__(self) -> bool:
        raise CompilationError(f"expected a constexpr, but the truth of this {self} is only known at run time")

    def __iter__(self) -> Iterator[Any]:
        raise CompilationError(f"expected a tuple, but got {describe(self)}")


class List(tuple[Any, ...]):
    """A Python list. A change makes another, which then takes the name of this one (`frontend/lists.py`).

    Its `origins` stand for the lists that it may be in Python: one, or after a run-time branch several.
    """

    origins: frozenset[object]

    def __new__(cls, items: Iterable[Any] = (), origins: frozenset[object] = frozenset()) -> List:
        made = super().__new__(cls, items)
        made.origins = origins or frozenset([object()])
        return made

    def _make(self, items: Iterable[Any]) -> List:
        """The same list with other items, by the name that a named tuple has for that."""
        return List(items, self.origins)

    def __add__(self, other: tuple[Any, ...]) -> List:
        return List(tuple(self) + other)

    def __mul__(self, count: SupportsIndex) -> List:
        return List(tuple(self) * count)

    __rmul__ = __mul__

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return List(found) if isinstance(index, slice) else found


class Composite:
    """A value with named parts, which `if` and the loops carry part by part."""

    fields: ClassVar[tuple[str, ...]]

    def parts(self) -> list[Any]:
        return [unwrap(getattr(self, name)) for name in self.fields]

    def with_parts(self, parts: Iterable[Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(zip(self.fields, parts, strict=True))
        return twin


def parts_of(value: Any) -> Any:
    """The parts of a tuple or a composite, or None."""
    if isinstance(value, tuple):
        return value
    return value.parts() if isinstance(value, Composite) else None


def rebuild(value: Any, parts: Iterable[Any]) -> Any:
    """A tuple, named tuple or composite like `value`, with other parts."""
    if isinstance(value, Composite):
        return value.with_parts(parts)
    return value._make(parts) if hasattr(value, "_make") else tuple(parts)


def map_tensors(function: Callable[[tensor], Any], value: Any) -> Any:
    if isinstance(value, tensor):
        return function(value)
    parts = parts_of(value)
    return value if parts is None else rebuild(value, [map_tensors(function, part) for part in parts])


def tensors_in(value: Any) -> list[tensor]:
    if isinstance(value, tensor):
        return [value]
    return [leaf for part in parts_of(value) or () for leaf in tensors_in(part)]


def unwrap(value: Any) -> Any:
    """`value` as a kernel holds it: with no `constexpr` wrappers, and with tuples for lists."""
    if isinstance(value, constexpr):
        value = value.value
    return rebuild(value, map(unwrap, value)) if isinstance(value, tuple | list) else value


def type_of(value: Any) -> Any:
    """What `value.type` is in a kernel. A tuple of constants is one constant."""
    if isinstance(value, tuple) and tensors_in(value):
        return tuple_type(tuple(map(type_of, value)), getattr(value, "_fields", None))
    return getattr(value, "type", type(value)) if isinstance(value, tensor | Composite) else constexpr_type(value)


def describe(value: Any) -> str:
    """A phrase for `value` in a message."""
    if isinstance(value, tensor):
        return f"a tile of type {value}" if value.shape else f"a run-time {value}"
    if isinstance(value, dtype):
        return f"the type {value}"
    if isinstance(value, Composite):
        return f"a {type(value).__name__}"
    if isinstance(value, List):
        return f"the list {list(value)!r:.80}"
    if isinstance(value, tuple):
        return f"the tuple {value!r:.80}"
    if isinstance(value, int | float | str):
        return f"the constant {value!r:.80}"
    return f"`{getattr(value, '__name__', value)!s:.80}`"
