"""Runs statements, and turns Python's `if` and early `return` into the IR's structured `if`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from treadle.errors import CompilationError
from treadle.frontend.expressions import Expressions
from treadle.frontend.merging import Branch, Mismatch, Unbound, run_time
from treadle.language.debug import device_assert
from treadle.language.source import MISSING
from treadle.language.values import constexpr, tensor, tensors_in


class Exit(NamedTuple):
    """A `return` was reached: for certain, or only if `when` holds."""

    value: Any
    when: tensor | None = None


Arm = Callable[[], Exit | None]

_END = ast.Pass()  # follows a function's last statement, and stands for the result of getting there


class Statements(Expressions):
    loop_depth = 0

    def run_function(self) -> Any:
        exit = self.run(iter([*self.source.definition.body, _END]))
        return None if exit is None or exit.value is _END else exit.value

    def run(self, statements: Iterator[ast.stmt]) -> Exit | None:
        for statement in statements:
            self.trace.grow()
            exit: Exit | None = self.visit(statement)
            if exit is None:
                continue
            if exit.when is None:
                return exit
            # What follows a conditional return becomes the other arm of a test of whether it was taken.
            returned = Exit(exit.value)
            return self._branch(statement, exit.when, lambda: returned, lambda: self.run(statements))  # noqa: B023
        return None

    def visit_Pass(self, node: ast.Pass) -> Exit | None:
        return Exit(_END) if node is _END else None

    def visit_Expr(self, node: ast.Expr) -> None:
        call = node.value
        if not isinstance(call, ast.Call):
            self.visit(call)
            return
        function = self.visit(call.func)
        if (advice := getattr(function, "_must_use_result", None)) is not None:
            raise self.error(call, f"The result of {ast.unparse(call.func)} is not being used. {advice}".strip())
        result = self.call(call, function)
        if getattr(function, "refines_argument", False) and call.args and isinstance(name := call.args[0], ast.Name):
            self.scope[name.id] = result

    def visit_Assert(self, node: ast.Assert) -> None:
        condition, message = self.visit(node.test), self.visit(node.msg) if node.msg else ast.unparse(node.test)
        self.at(node)
        device_assert(condition, message)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._assign(node, node.targets, self.visit(node.value))

    def _assign(self, node: ast.AST, targets: Sequence[ast.expr], value: Any) -> None:
        self.at(node)
        for target in targets:
            self.bind(target, self._assigned_value(target, value))

    def _assigned_value(self, target: ast.expr, value: Any) -> Any:
        if isinstance(target, ast.Tuple) and isinstance(value, tuple) and len(value) == len(target.elts):
            return tuple(map(self._assigned_value, target.elts, value))
        return value if isinstance(target, ast.Name) and target.id in self.declared_constant else run_time(value)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self._assign(node, [node.target], self.visit(node.value))
        return self.scope[node.target.id]

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(node, [node.target], self.operate(node, node.op, self.visit(node.target), self.visit(node.value)))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        is_constexpr = getattr(node.annotation, "attr", None) == "constexpr" or (
            isinstance(node.annotation, ast.Name) and self.source.resolve(node.annotation.id) is constexpr
        )
        if node.value is None:
            self.declared_constant.update([ast.unparse(node.target)] if is_constexpr else [])
        elif is_constexpr:
            self.bind(node.target, self.visit(node.value))
        else:
            self._assign(node, [node.target], self.visit(node.value))

    def visit_Return(self, node: ast.Return) -> Exit:
        if self.loop_depth:
            raise self.unsupported(node, "Cannot have `return` statements inside `while` or `for` statements")
        return Exit(node.value and self.visit(node.value))

    def visit_Break(self, node: ast.Break | ast.Continue) -> None:
        raise self.unsupported(node, "`break` and `continue` are not part of the tile language: use `if` or `while`")

    visit_Continue = visit_Break

    def visit_With(self, node: ast.With) -> None:
        """A context manager is an aggregate or a library's own object. Nothing is raised, so `__exit__` gets Nones."""
        exits = []
        for item in node.items:
            manager = self.visit(item.context_expr)
            self.at(item.context_expr)
            exits.append(self.member(manager, "__exit__"))
            entered = self.trace.call(self.member(manager, "__enter__"), [], {})
            if item.optional_vars:
                self.bind(item.optional_vars, entered)
        if self.run(iter(node.body)) is not None:
            raise self.unsupported(node, "the body of a `with` cannot return")
        self.at(node)
        for exit in reversed(exits):
            self.trace.call(exit, [None] * 3, {})

    def visit_If(self, node: ast.If) -> Exit | None:
        condition = self.visit(node.test)
        if not isinstance(condition, tensor):
            return self.run(iter(node.body if condition else node.orelse))
        self.at(node.test)
        return self._branch(node, condition, lambda: self.run(iter(node.body)), lambda: self.run(iter(node.orelse)))

    def _branch(self, node: ast.stmt, condition: tensor, *arms: Arm) -> Exit | None:
        branch, outer = Branch(self.trace, condition), self.scope
        exits, scopes = [], []
        for block, arm in zip(branch.arms, arms, strict=True):
            self.scope = dict(outer)
            with self.trace.inside(block):
                exits.append(arm())
            scopes.append(self.scope)
        self.at(node)
        self.scope = outer
        continuing = [index for index, exit in enumerate(exits) if exit is None or exit.when is not None]
        for name in dict.fromkeys(name for index in continuing for name in scopes[index]):
            values = [scopes[index].get(name, MISSING) for index in continuing]
            if any(value is not outer.get(name, MISSING) for value in values):
                outer[name] = self._merge_variable(branch, name, values, continuing[0])
        merged = self._merge_exits(branch, *exits)
        branch.close()
        return merged

    def _merge_variable(self, branch: Branch, name: str, values: list[Any], arm: int) -> Any:
        for value in values:
            if value is MISSING:
                return Unbound(f"only one arm of the `if` at {self.trace.span} binds it")
            if isinstance(value, Unbound):
                return value
        if len(values) == 1:
            return branch.export(arm, values[0], name)
        try:
            return branch.merge(values[0], values[1], name)
        except Mismatch as error:
            if not all(map(tensors_in, values)):  # a constexpr is local to its arm, unless it is read later
                return Unbound(f"the arms of the `if` at {self.trace.span} leave it as {error.message}")
            raise CompilationError(f"Mismatched type for {name}: the arms leave it as {error.message}") from None

    def _merge_exits(self, branch: Branch, first: Exit | None, second: Exit | None) -> Exit | None:
        if first is None or second is None:
            if (only := first or second) is None:
                return None
            value = branch.export(int(first is None), only.value)
            if only.when is None:
                return Exit(value, branch.condition if second is None else ~branch.condition)
        elif second.value is _END:
            value = branch.export(0, first.value)
        else:
            try:
                value = branch.merge(first.value, second.value)
            except Mismatch as error:
                raise CompilationError(f"Inconsistent return types: {error.message}") from None
        taken = [False if exit is None else True if exit.when is None else exit.when for exit in (first, second)]
        when = branch.merge(taken[0], taken[1])
        return Exit(value, None if when is True else when)
