"""Where control flow joins: which values become results of an `if`, and which a loop carries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from treadle import ir
from treadle.errors import CompilationError
from treadle.language import checks
from treadle.language.conversion import as_tensor, constant, convert, literal_type, reshaped
from treadle.language.dtypes import dtype, int1
from treadle.language.trace import Trace
from treadle.language.values import Composite, describe, map_tensors, parts_of, rebuild, tensor


class Unbound:
    """Stands for a name that control flow has left without a value, and says why."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Mismatch(CompilationError):
    """Two values that meet are not of one type."""


def truth(value: tensor) -> tensor:
    if value.numel != 1:
        raise checks.expected("a condition", "a scalar (tl.where chooses by element)", value)
    return convert(reshaped(value, ()), int1)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def same_constant(a: Any, b: Any) -> bool:
    if isinstance(a, tensor) or isinstance(b, tensor):
        return False
    if isinstance(a, float) and isinstance(b, float):  # 0.0 is not -0.0, and a NaN is itself
        return a.hex() == b.hex()
    return a is b or (type(a) is type(b) and bool(a == b))


def run_time(value: Any) -> Any:
    """What a plain assignment binds: numbers, in tuples too, become run-time scalars."""
    if isinstance(value, tuple):
        return rebuild(value, map(run_time, value))
    return as_tensor(value) if is_number(value) else value


def zip_leaves(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """`function` of each pair of leaves of two values of one structure, in that structure."""
    left, right = parts_of(a), parts_of(b)
    if left is None and right is None:
        return function(a, b)
    if (
        left is None
        or right is None
        or len(left) != len(right)
        or (isinstance(a, Composite) and type(a) is not type(b))
    ):
        raise Mismatch(f"{describe(a)} and {describe(b)}")
    return rebuild(a, [zip_leaves(function, x, y) for x, y in zip(left, right, strict=True)])


def _run_time_type(value: Any) -> dtype:
    return value.type if isinstance(value, tensor) else literal_type(value)


def check_alike(a: Any, b: Any) -> None:
    if not all(isinstance(x, tensor) or is_number(x) for x in (a, b)) or _run_time_type(a) is not _run_time_type(b):
        raise Mismatch(f"{describe(a)} and {describe(b)}")


class Branch:
    """An `if` op under construction. Fill `arms`, `merge` what they give, then `close` it."""

    def __init__(self, trace: Trace, condition: tensor) -> None:
        self.trace, self.condition = trace, truth(condition)
        self.arms = ir.Block(), ir.Block()
        self.op = ir.Op("if", [self.condition.handle], (), {}, self.arms, trace.span)
        self.yields: tuple[list[ir.Value], list[ir.Value]] = [], []

    def merge(self, first: Any, second: Any, name: str = "") -> Any:
        """The value that is `first` after the first arm, and `second` after the other."""

        def leaf(a: Any, b: Any) -> Any:
            if a is b or same_constant(a, b):
                return a
            check_alike(a, b)
            if isinstance(a, tensor) and isinstance(b, tensor) and a.handle is b.handle:
                return a
            for arm, yielded, value in zip(self.arms, self.yields, (a, b), strict=True):
                with self.trace.inside(arm):
                    given = as_tensor(value)
                yielded.append(given.handle)
            self.op.results.append(ir.Value(given.handle.type, self.op, name))
            return tensor(self.op.results[-1], given.dtype)

        return zip_leaves(leaf, first, second)

    def export(self, arm: int, value: Any, name: str = "") -> Any:
        """A value of one arm, which nothing reads if the other arm ran."""
        inner = {result for op in self.arms[arm].ops for result in op.results}
        with self.trace.inside(self.arms[1 - arm]):
            filler = map_tensors(lambda x: constant(0, x.dtype, x.shape) if x.handle in inner else x, value)
        return self.merge(filler, value, name) if arm else self.merge(value, filler, name)

    def close(self) -> None:
        if self.op.results or any(arm.ops for arm in self.arms):
            for arm, yielded in zip(self.arms, self.yields, strict=True):
                arm.ops.append(ir.Op("yield", yielded, span=self.op.span))
            self.trace.block.ops.append(self.op)


class Slot(NamedTuple):
    """One IR value that a loop carries."""

    initial: ir.Value
    argument: ir.Value
    next: ir.Value


def carry(name: str, value: Any) -> Any:
    """`value` as a loop's body sees it: each tensor in it is a new argument of the block."""
    return map_tensors(lambda x: tensor(ir.Value(x.handle.type, name=name), x.dtype), value)
