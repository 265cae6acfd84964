"""Turns a run-time `if`, and a `return`, `break` or `continue` under one, into the IR's structured `if`.

Each arm is built in a block and a scope of its own. The two scopes are then compared, name by name:

    x, y = a, b                 x = if c:
    if c:                             yield a + 1
        x = a + 1                   else:
        z = a                         yield a

The arms disagree about `x`, so it becomes a result. `y` stays as it was. Only one arm binds `z`, so it is `Unbound`,
which is an error only if it is read.

The IR has no jump, so an arm that returns hands back an `Exit` instead: the value, and the condition under which the
function has ended. The statements that follow then become the other arm of a second `if`, on that condition:

    if c:                       v = if c: yield a + 1, else: yield 0       # nothing reads the 0
        return a + 1            result = if c: yield v, else: yield a * 2
    return a * 2

A `break` or a `continue` is an exit too. It skips the rest of its loop's body, and hands back the variables.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle import ir
from treadle.errors import CompilationError
from treadle.frontend.frame import Frame, Scope, Unbound
from treadle.frontend.merging import Mismatch, check_alike, same_constant, truth, zip_leaves
from treadle.language.conversion import as_tensor, constant
from treadle.language.source import MISSING
from treadle.language.trace import Trace
from treadle.language.values import map_tensors, tensor, tensors_in

Flag = bool | tensor

THEN, ELSE = 0, 1
END_OF_FUNCTION = ast.Pass()  # follows a function's last statement, and stands for the result of getting there


class Exit(NamedTuple):
    """A jump was reached: for certain, or only if `when` holds. The other fields say what it does if it is taken."""

    value: Any = None  # that it returns
    when: tensor | None = None
    returns: Flag = True
    ends_loop: Flag = True  # as all but a `continue` do
    variables: Scope | None = None  # as they were at a `break` or a `continue`


Arm = Callable[[], Exit | None]  # runs an arm's statements


class Branch:
    """An `if` op under construction. Fill `arms`, `merge` what they give, then `close` it."""

    def __init__(self, trace: Trace, condition: tensor) -> None:
        self.trace = trace
        self.condition = truth(condition)
        self.arms = ir.Block(), ir.Block()
        self.op = ir.Op("if", [self.condition.handle], (), {}, self.arms, trace.span)
        self.yields: tuple[list[ir.Value], list[ir.Value]] = [], []

    def merge(self, first: Any, second: Any, name: str = "") -> Any:
        """The value that is `first` after the first arm, and `second` after the other."""
        return zip_leaves(lambda a, b: self._merge_leaves(a, b, name), first, second)

    def _merge_leaves(self, a: Any, b: Any, name: str) -> Any:
        if a is b or same_constant(a, b):
            return a
        check_alike(a, b)
        if isinstance(a, tensor) and isinstance(b, tensor) and a.handle is b.handle:
            return a
        for arm, yielded, value in zip(self.arms, self.yields, (a, b), strict=True):
            with self.trace.inside(arm):
                given = as_tensor(value)
            yielded.append(given.handle)
        result = ir.Value(given.handle.type, self.op, name)
        self.op.results.append(result)
        return tensor(result, given.dtype)

    def export(self, arm: int, value: Any, name: str = "") -> Any:
        """A value of one arm, which nothing reads if the other arm ran. That arm yields zeros in its place."""
        made_in_arm = {result for op in self.arms[arm].ops for result in op.results}

        def stand_in(leaf: tensor) -> tensor:
            return constant(0, leaf.dtype, leaf.shape) if leaf.handle in made_in_arm else leaf

        other_arm = ELSE if arm == THEN else THEN
        with self.trace.inside(self.arms[other_arm]):
            filler = map_tensors(stand_in, value)
        if arm == THEN:
            return self.merge(value, filler, name)
        return self.merge(filler, value, name)

    def close(self) -> None:
        """Append the op, unless it is empty."""
        if self.op.results or any(arm.ops for arm in self.arms):
            for arm, yielded in zip(self.arms, self.yields, strict=True):
                arm.ops.append(ir.Op("yield", yielded, span=self.op.span))
            self.trace.block.ops.append(self.op)


def build_if(
    frame: Frame, node: ast.stmt, condition: tensor, then: Arm, otherwise: Arm, skips: bool = False
) -> Exit | None:
    """Append an `if` with these arms, and leave the frame's variables as they are after it.

    It `skips` if its first arm stands for a `continue`.
    """
    branch = Branch(frame.trace, condition)
    if skips:
        branch.op.attrs["skips"] = True
    exits: dict[int, Exit] = {}
    continuing: dict[int, Scope] = {}  # the scope at the end of each arm that may go on to the next statement
    for arm, run_arm in ((THEN, then), (ELSE, otherwise)):
        with frame.inner_scope() as scope, frame.trace.inside(branch.arms[arm]):
            exit = run_arm()
        if exit is not None:
            exits[arm] = exit
        if exit is None or exit.when is not None:
            continuing[arm] = scope
    frame.at(node)
    after = _merge_scopes(branch, frame.scope, continuing, strict=True)
    merged_exit = _merge_exits(branch, frame.scope, exits) if exits else None
    frame.scope.update(after)
    branch.close()
    return merged_exit


def return_after_loop(value: Any, returns: Flag) -> Exit | None:
    """The exit of a whole loop, which has ended by a `return` if that flag holds."""
    if isinstance(returns, tensor):
        return Exit(value, returns)
    return Exit(value) if returns else None


def _merge_scopes(branch: Branch, outer: Scope, scopes: dict[int, Scope], strict: bool) -> Scope:
    """Unless it is `strict`, tensors of two types are an error only if their variable is read later."""
    merged = {}
    for name in dict.fromkeys(name for scope in scopes.values() for name in scope):
        before = outer.get(name, MISSING)
        values = {arm: scope.get(name, MISSING) for arm, scope in scopes.items()}
        is_changed = any(value is not before for value in values.values())
        merged[name] = _merge_variable(branch, name, values, strict) if is_changed else before
    return merged


def _merge_variable(branch: Branch, name: str, values: dict[int, Any], strict: bool) -> Any:
    """What `name` holds after the `if`, given what it holds at the end of each arm that goes on."""
    span = branch.trace.span
    for value in values.values():
        if value is MISSING:
            return Unbound(f"only one arm of the `if` at {span} binds it")
        if isinstance(value, Unbound):
            return value
    if len(values) == 1:
        [(arm, value)] = values.items()
        return branch.export(arm, value, name)
    try:
        return branch.merge(values[THEN], values[ELSE], name)
    except Mismatch as error:
        if strict and tensors_in(values[THEN]) and tensors_in(values[ELSE]):
            raise CompilationError(f"Mismatched type for {name}: the arms leave it as {error.message}") from None
        # A constexpr is local to its arm, unless it is read later.
        return Unbound(f"the arms of the `if` at {span} leave it as {error.message}")


def _merge_exits(branch: Branch, outer: Scope, exits: dict[int, Exit]) -> Exit:
    """The exit of the whole `if`, given those of its arms."""
    returned = {arm: exit.value for arm, exit in exits.items() if exit.returns is not False}
    scopes = {arm: exit.variables for arm, exit in exits.items() if exit.variables is not None}
    return Exit(
        value=_merge_returned_values(branch, returned),
        when=_merge_conditions(branch, exits),
        returns=_merge_flags(branch, {arm: exit.returns for arm, exit in exits.items()}),
        ends_loop=_merge_flags(branch, {arm: exit.ends_loop for arm, exit in exits.items()}),
        variables=_merge_scopes(branch, outer, scopes, strict=False) if scopes else None,
    )


def _merge_returned_values(branch: Branch, values: dict[int, Any]) -> Any:
    if not values:
        return None
    if len(values) == 1 or values[ELSE] is END_OF_FUNCTION:
        arm = min(values)
        return branch.export(arm, values[arm])
    try:
        return branch.merge(values[THEN], values[ELSE])
    except Mismatch as error:
        raise CompilationError(f"Inconsistent return types: {error.message}") from None


def _merge_conditions(branch: Branch, exits: dict[int, Exit]) -> tensor | None:
    is_taken: dict[int, Flag] = {THEN: False, ELSE: False}
    is_taken |= {arm: True if exit.when is None else exit.when for arm, exit in exits.items()}
    when = _merge_flags(branch, is_taken)
    return when if isinstance(when, tensor) else None


def _merge_flags(branch: Branch, flags: dict[int, Flag]) -> Flag:
    if flags.get(THEN) is True and flags.get(ELSE) is False:
        return branch.condition
    if flags.get(THEN) is False and flags.get(ELSE) is True:
        return ~branch.condition
    merged: Flag = branch.export(*flags.popitem()) if len(flags) == 1 else branch.merge(flags[THEN], flags[ELSE])
    return merged
