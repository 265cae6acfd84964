"""The state of a kernel that is being drawn, and the conversions that keep its values exact."""

from __future__ import annotations

import itertools
import math
import random
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from treadle.fuzz.kernel import (
    BF16,
    BOOL,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Buffer,
    Feature,
    Kind,
    Statement,
    Value,
    names_in,
)
from treadle.ir.types import Shape

T = TypeVar("T")

ARITHMETIC = (F32, F32, F32, F32, F16, F16, BF16, I32, I32, F64, I8, I16, I64, U8, U16, U32, U64)
STORAGE = (*ARITHMETIC, F16, BF16, E4M3, E5M2)


class Index(NamedTuple):
    """A program's or a loop's index, which takes the values below `extent`."""

    text: str
    extent: int
    ascends: bool = True


class Workspace(NamedTuple):
    """An array that a program both reads and writes."""

    views: tuple[str, ...]  # where the program's part starts, through each of the arguments that share the array
    kind: Kind
    tile: int  # the most elements of an access


@dataclass
class Scope:
    index: Index | None = None  # if this is the body of a loop
    statements: list[Statement] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    skips: bool = False  # whether a `continue` may skip some of its statements


class Builder:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.warps = self.pick(1, 2, 4, 4, 4, 4, 4, 8, 8, 16)
        self.grid = self.pick((1, 1), (1, 1), (2, 1), (3, 1), (2, 2), (5, 1))
        self.most_elements = min(2048 * self.warps, 8192)
        self.sides = [self.pick(1, 2, 4, 8, 16, 32, 32, 64, 64, 128, 256) for _ in range(3)]  # few, so that tiles meet
        self.arguments: dict[str, Buffer | int] = {}
        self.options: dict[str, int | str] = {"num_warps": self.warps}
        self.scopes = [Scope()]
        self.mentioned: set[str] = set()
        self.workspaces: list[Workspace] = []
        self.features: set[Feature] = set()
        self.is_extended = False  # whether to draw what Triton refuses
        self.has_dots = seed % 6 != 5  # programs run side by side only where there are none
        self._spellings: dict[int, str] = {}
        self._numbers = itertools.count()

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def name(self, letter: str) -> str:
        return f"{letter}{next(self._numbers)}"

    def argument(self, letter: str, argument: Buffer | int) -> str:
        name = self.name(letter)
        self.arguments[name] = argument
        return name

    def change_buffer(self, name: str, **changes: Any) -> None:
        buffer = self.arguments[name]
        assert isinstance(buffer, Buffer)
        self.arguments[name] = buffer._replace(**changes)

    def number(self, number: int) -> str:
        """As a constant, or as an argument that the compiler cannot see into. As in real kernels, names recur."""
        if number not in self._spellings or self.chance(0.25):
            self._spellings[number] = str(number) if self.chance(0.5) else self.argument("n", number)
        return self._spellings[number]

    def computed(self, number: int) -> str:
        """A small number as a scalar that the kernel works out, or loads."""
        match self.pick("quotient", "remainder", "difference", "loaded"):
            case "quotient":
                return f"({self.argument('n', number * 3)} // {self.number(3)})"
            case "remainder":
                return f"({self.argument('n', number - 9 if number < 0 else number + 9)} % {self.number(9)})"
            case "difference":
                return f"({self.argument('n', number + 5)} - {self.number(5)})"
        return f"tl.load({self.argument('x', Buffer('int32', 1, 0, contents=(number,)))})"

    def extent(self, side: int) -> int:
        """`side`; or in an extended kernel, perhaps less, but more than half of it."""
        if not self.is_extended or side < 4 or self.chance(0.4):
            return side
        self.features.add(Feature.ODD_EXTENTS)
        return self.pick(side // 4 * 3, side // 4 * 3, self.random.randrange(side // 2 + 1, side))

    def shape(self) -> Shape:
        sides = [self.pick(*self.sides) for _ in range(self.pick(1, 1, 2, 2, 2, 2, 2, 3))]
        while math.prod(sides) > self.most_elements // 2:
            sides[sides.index(max(sides))] //= 2
        return tuple(sides)

    @property
    def visible(self) -> list[Value]:
        return [value for scope in self.scopes for value in scope.values]

    @property
    def program_indices(self) -> list[Index]:
        return [Index(text, count) for text, count in zip(("row", "column"), self.grid, strict=True) if count > 1]

    @property
    def loop_indices(self) -> list[Index]:
        return [scope.index for scope in self.scopes if scope.index]

    def recent(self, values: Sequence[Value]) -> Value:
        """One of `values`, most likely a late one, so that chains grow long."""
        return values[-1 - int(self.random.expovariate(0.6)) % len(values)]

    def emit(self, statement: Statement, scope: Scope | None = None) -> None:
        self.mentioned.update(set(names_in(statement.text)) - {value.text for value in statement.defines})
        (scope or self.scopes[-1]).statements.append(statement)

    def emit_lines(self, *texts: str, defines: tuple[Value, ...] = ()) -> None:
        """As one statement, so that a kernel shrinks by all of them or by none."""
        self.emit(Statement("\n".join(textwrap.dedent(text).strip() for text in texts if text), defines))

    def define(self, value: Value, then: str = "") -> Value:
        named = value._replace(text=self.name("v"))
        self.emit_lines(f"{named} = {value}", then, defines=(named,))
        self.scopes[-1].values.append(named)
        return named

    @contextmanager
    def nested(self, index: Index | None = None) -> Iterator[Scope]:
        self.scopes.append(Scope(index))
        yield self.scopes[-1]
        self.scopes.pop()


def result(text: str, kind: Kind, shape: Shape, bound: int, may_be_negative: bool = False) -> Value:
    """Integers may wrap; then all that is known of them is their type."""
    assert bound <= kind.capacity or not kind.is_float
    wraps = bound > kind.capacity or (may_be_negative and kind.name.startswith("u"))
    return Value(text, kind, shape, kind.capacity + 1 if wraps else bound)


def tame(value: Value, limit: int) -> Value:
    """`value`, folded into at most `limit` if it may be larger. The remainder keeps something of every bit."""
    if value.bound <= limit:
        return value
    modulus = max(min(limit, value.kind.capacity - 1, 2**20) - 1, 2) | 1
    if limit < 2:
        return Value(f"{cast(value, BOOL)}.to({value.kind})", value.kind, value.shape, 1)
    whole = cast(value, I32) if value.kind.is_float else value
    return cast(whole._replace(text=f"({whole} % {modulus})", bound=modulus - 1), value.kind)


def cast(value: Value, kind: Kind, limit: int | None = None) -> Value:
    """`value` as a `kind`, unchanged if it fits, and at most `limit` in size."""
    if limit is not None:
        return tame(cast(tame(value, limit), kind), limit)
    if value.kind == kind:
        return value
    if kind == BOOL:
        return Value(f"({cast(value, F32) if is_byte_float(value.kind) else value} > 0)", BOOL, value.shape, 1)
    if {kind, value.kind} & {E4M3, E5M2} and not {kind, value.kind} & {F16, BF16, F32}:
        value = cast(value, F32)
    if kind.is_float:
        value = tame(value, kind.capacity)
    elif value.kind.is_float and kind not in (I32, I64) and (value.bound > kind.capacity or kind.name.startswith("u")):
        value = cast(value, I32)  # out of range, a float's conversion is undefined
    signed = value.kind != BOOL and not value.kind.name.startswith("u")
    return result(f"{value}.to({kind})", kind, value.shape, value.bound, signed)


def is_byte_float(kind: Kind) -> bool:
    return kind.is_float and kind.bytes == 1


def numeric(value: Value) -> Value:
    """`value` in a type that has arithmetic."""
    return cast(value, I32) if value.kind == BOOL else cast(value, F16) if is_byte_float(value.kind) else value


def along(text: str, axis: int, rank: int) -> str:
    """A vector, laid along one axis of a tile."""
    return text if rank <= 1 else f"{text}[{', '.join(':' if at == axis else 'None' for at in range(rank))}]"
