"""A random kernel as data, and as a script that reproduces it."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from treadle.ir.types import Shape


class Kind(NamedTuple):
    """An element type. Every whole number up to `capacity` in size has an exact value in it."""

    name: str
    bytes: int
    capacity: int

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    def __str__(self) -> str:
        return f"tl.{self.name}"


BOOL = Kind("int1", 1, 1)
I8, I16, I32, I64 = (Kind(f"int{8 * size}", size, 2 ** (8 * size - 1) - 1) for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (Kind(f"uint{8 * size}", size, 2 ** (8 * size) - 1) for size in (1, 2, 4, 8))
E4M3, E5M2 = Kind("float8e4nv", 1, 16), Kind("float8e5", 1, 8)
F16, BF16, F32 = Kind("float16", 2, 2**11), Kind("bfloat16", 2, 2**8), Kind("float32", 4, 2**24)
F64 = Kind("float64", 8, 2**30)  # it holds more, but this still goes through an int32
NOT_A_NUMBER = -1  # the bound of a pointer or a descriptor


class Value(NamedTuple):
    """An expression whose elements are whole numbers, at most `bound` in size.

    Floats never leave their capacity, so no order of summing and no fusing changes a bit, and any mismatch is a fault.
    """

    text: str
    kind: Kind
    shape: Shape
    bound: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return self.text


class Buffer(NamedTuple):
    """An array argument, filled with random whole numbers up to `bound` in size."""

    type: str
    size: int
    bound: int
    offset: int = 0  # how many elements its storage has before it. That starts at an address that is well aligned.
    tolerance: float = 0.0  # for an output that an approximate function has made
    storage: str = ""  # arguments that name the same one are views of it
    contents: Sequence[int] = ()  # what fills it instead, over and over
    modulus: int = 0  # of those contents
    is_extreme: bool = False  # it holds NaN, infinities and the like, and even the sign of a zero is compared
    is_law: bool = False  # it must stay zero, whatever the reference says
    is_scratch: bool = False  # it is not compared
    sums_in_any_order: bool = False  # atomics add floats in it
    points_to: str = ""  # it holds the address of that argument, and is not compared

    def __repr__(self) -> str:
        given = (
            f"{name}={value!r}" for name, value in self._asdict().items() if value != self._field_defaults.get(name)
        )
        return f"Buffer({', '.join(given)})"


class Feature(StrEnum):
    """What a run counts, to show what it covered."""

    WRAPPED = "wrapped indices"
    CLAMPED = "clamped indices"
    GATHERED = "gathered indices"
    NEGATIVE_OFFSETS = "negative offsets"
    NEGATIVE_STEPS = "negative steps"
    NEGATIVE_STRIDES = "negative strides"
    ALIASED = "aliased arguments"
    EXTREMES = "ties, NaN, infinities and subnormals"
    REDUCED_BRANCHES = "branches on reduced values"
    HINTS = "hints"
    NESTED = "nested loops"
    LOCKS = "locks"
    TICKETS = "tickets"
    HALF_ATOMICS = "atomics on 16-bit floats"
    OLD_VALUES = "tiles that atomics return"
    PACKED_WEIGHTS = "packed weights"
    POINTERS_FROM_MEMORY = "pointers read from memory"
    BLOCK_SCALES = "block scales"
    PADDING = "padded heads"
    MASKED_SCORES = "masks on a dot's result"
    BREAK = "`break`"
    CONTINUE = "`continue`"
    RETURN_IN_LOOP = "`return` in a loop"
    SLICES = "slices"
    LISTS = "lists"
    ODD_EXTENTS = "extents that are not powers of two"
    PYTHON = "a law from Python and NumPy"
    ASSEMBLY = "inline PTX"
    TWO_PLANS = "real numbers under two plans"
    PIPELINED = "pipelined"
    BATCHED = "trips in batches"
    TENSOR_CORES = "tensor cores"
    SWAPPED = "swapped wgmma"
    COARSENED = "merged trips"
    SEARCHED = "jumps that are searched for"
    PRODUCER = "a producer"
    PERSISTENT = "a persistent grid"
    PACKED = "programs side by side"
    IN_TURN = "programs in turn"
    CONVERSION = "layout conversion"


class Statement(NamedTuple):
    text: str
    defines: tuple[Value, ...] = ()
    body: tuple[Statement, ...] | None = None
    orelse: tuple[Statement, ...] = ()


class Launch(NamedTuple):
    grid: tuple[int, int]
    options: dict[str, int | str]
    arguments: dict[str, Buffer | int]
    other_plan: dict[str, int | str] | None = None  # options under which real numbers must give the same bits


def names_in(text: str) -> list[str]:
    """A variable or an argument is one letter and a number."""
    return re.findall(r"(?<![\w.])[a-z]\d+\b", text)


def _lines(block: Sequence[Statement]) -> Iterator[str]:
    for statement in block:
        yield statement.text
        if statement.body is not None:
            yield textwrap.indent("\n".join(_lines(statement.body)) or "pass", "    ")
        if statement.orelse:
            yield "else:\n" + textwrap.indent("\n".join(_lines(statement.orelse)), "    ")


_SCRIPT = '''"""Random kernel {seed}. Run this file with a target, such as sm90, and "gpu" after it for a real one."""

import sys

import treadle
import treadle.language as tl
from treadle.fuzz.kernel import Buffer, Launch
from treadle.fuzz.trial import compare


@treadle.jit
def larger(a, b):
    return tl.maximum(a, b).to(a.dtype)


@treadle.jit
def sum_and_larger(a, x, b, y):
    return a + b, larger(x, y)


@treadle.jit
def fill_forward(a, b):
    return tl.where(b != 0, b, a)


@treadle.jit
def doubled(x):
    return tl.interleave(x, x)


@treadle.jit
def kernel({parameters}):
    row, column = tl.program_id(0), tl.program_id(1)
{body}


LAUNCH = {launch!r}

if __name__ == "__main__":
    print(compare(kernel, LAUNCH, sys.argv[1], "gpu" in sys.argv[2:], seed={seed}))
'''


@dataclass(frozen=True)
class RandomKernel:
    seed: int
    body: tuple[Statement, ...]
    launch: Launch
    features: frozenset[Feature] = frozenset()

    def script(self) -> str:
        body = "\n".join(_lines(self.body))
        used = set(names_in(body))
        arguments = {name: argument for name, argument in self.launch.arguments.items() if name in used}
        launch = self.launch._replace(arguments=arguments)
        return _SCRIPT.format(
            seed=self.seed,
            parameters=", ".join([*arguments, "PTX: tl.constexpr"]),
            body=textwrap.indent(body, "    "),
            launch=launch,
        )
