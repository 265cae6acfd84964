"""What an author may promise the compiler, and the ranges that loops run over."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from treadle.errors import CompilationError
from treadle.ir import Attributes
from treadle.language import checks
from treadle.language.conversion import as_tensor, literal_type
from treadle.language.trace import emit, operation
from treadle.language.values import tensor


def _hint(
    name: str, attribute: Literal["multiple_of", "contiguous", "constancy"], meaning: str
) -> Callable[[Any, Any], Any]:
    def function(input: Any, values: Any) -> Any:
        numbers = tuple(checks.integer(value, f"each value of tl.{name}") for value in checks.sequence(values))
        if not isinstance(input, tensor):
            literal_type(input)
            return input
        if len(numbers) != max(len(input.shape), 1):
            raise CompilationError(f"tl.{name} needs one value for each axis of {input}, but got {len(numbers)}")
        if input.dtype.is_floating() or input.handle.constant is not None or min(numbers) < 1:
            return input
        promise: Attributes = {}
        promise[attribute] = numbers
        return emit("hint", input.dtype, input.shape, input, **promise)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    vars(function)["refines_argument"] = True  # as a statement, it holds for the variable from there on
    return operation(function)


multiple_of = _hint(
    "multiple_of", "multiple_of", "Promise that each run starts at a multiple (for pointers, of bytes)."
)
max_contiguous = _hint("max_contiguous", "contiguous", "Promise that the elements count up by one, in runs this long.")
max_constancy = _hint("max_constancy", "constancy", "Promise that the elements are equal, in runs this long.")


@operation
def assume(cond: Any) -> None:
    """Promise that `cond` holds. No pass makes use of it."""
    as_tensor(cond)


class Range:
    def __init__(self, arg1: Any, arg2: Any = None, step: Any = None) -> None:
        self.start: Any = 0 if arg2 is None else arg1
        self.end: Any = arg1 if arg2 is None else arg2
        self.step = 1 if step is None else step


class static_range(Range):
    """A loop that is unrolled: its bounds and its index are constexprs."""


class range(Range):
    """A run-time loop, as with Python's `range`. The schedule is the compiler's, so only `num_stages` is read."""

    def __init__(
        self,
        arg1: Any,
        arg2: Any = None,
        step: Any = None,
        num_stages: int | None = None,
        loop_unroll_factor: int | None = None,
        disallow_acc_multi_buffer: bool = False,
        flatten: bool = False,
        warp_specialize: bool = False,
        disable_licm: bool = False,
    ) -> None:
        super().__init__(arg1, arg2, step)
        self.num_stages = None if num_stages is None else checks.integer(num_stages, "`num_stages`")


@dataclass
class condition:
    """The condition of a `while`, with hints that no pass reads."""

    arg1: Any
    disable_licm: bool = False
