"""Runs statements, and turns Python's control flow into the IR's structured `if`, `for` and `while`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from treadle import ir
from treadle.errors import CompilationError
from treadle.frontend.expressions import Expressions
from treadle.frontend.merging import (
    Branch,
    Mismatch,
    Slot,
    Unbound,
    carry,
    check_alike,
    is_number,
    run_time,
    same_constant,
    truth,
    zip_leaves,
)
from treadle.language import checks, hints
from treadle.language.aggregate import Aggregate
from treadle.language.conversion import as_tensor, convert, promote_integers
from treadle.language.debug import device_assert
from treadle.language.dtypes import int32
from treadle.language.shapes import item
from treadle.language.source import MISSING
from treadle.language.values import constexpr, map_tensors, tensor, tensors_in


class Exit(NamedTuple):
    """A `return` was reached: for certain, or only if `when` holds."""

    value: Any
    when: tensor | None = None


Arm = Callable[[], Exit | None]

_END = ast.Pass()  # follows a function's last statement, and stands for the result of getting there
_NEW = Unbound("")


def _assigned(statements: Sequence[ast.AST]) -> list[str]:
    """The names that `statements` may bind, in order."""
    names: list[str] = []
    for node in statements:
        if isinstance(node, ast.Name):
            names.append(node.id)
        else:
            for field in ("target", "targets", "elts", "body", "orelse"):
                children = getattr(node, field, ())
                names += _assigned([children] if isinstance(children, ast.AST) else children)
    return names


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
            self.declared_constant.update(_assigned([node.target]) if is_constexpr else ())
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

    def visit_If(self, node: ast.If) -> Exit | None:
        condition = self.visit(node.test)
        if not isinstance(condition, tensor):
            return self.run(iter(node.body if condition else node.orelse))
        self.at(node.test)
        return self._branch(node, condition, lambda: self.run(iter(node.body)), lambda: self.run(iter(node.orelse)))

    def _private_scope(self, scope: dict[str, Any]) -> dict[str, Any]:
        """A copy of `scope`. An aggregate's methods may change it in place, so it is copied too."""
        return {name: map_tensors(lambda x: x, v) if isinstance(v, Aggregate) else v for name, v in scope.items()}

    def _branch(self, node: ast.stmt, condition: tensor, *arms: Arm) -> Exit | None:
        branch, outer = Branch(self.trace, condition), self.scope
        exits, scopes = [], []
        for block, arm in zip(branch.arms, arms, strict=True):
            self.scope = self._private_scope(outer)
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
            raise CompilationError(f"`{name}` must have one type after both arms, but is {error.message}") from None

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
                raise CompilationError(f"a function must return one type, but returns {error.message}") from None
        taken = [False if exit is None else True if exit.when is None else exit.when for exit in (first, second)]
        when = branch.merge(taken[0], taken[1])
        return Exit(value, None if when is True else when)

    def visit_For(self, node: ast.For) -> Exit | None:
        if node.orelse:
            raise self.unsupported(node, "a loop cannot have an `else`")
        iterable = self.visit(node.iter)
        if isinstance(iterable, hints.range):
            self._counted_loop(node, iterable)
            return None

        def unrolled() -> Iterator[ast.stmt]:
            for value in self.iterate(node.iter, iterable):
                self.bind(node.target, value)
                yield from node.body

        return self.run(unrolled())

    def _counted_loop(self, node: ast.For, loop: hints.range) -> None:
        self.at(node.iter)
        bounds = [item(bound) for bound in (loop.start, loop.end, loop.step)]
        if wrong := [bound for bound in bounds if not bound.dtype.is_int()]:
            raise checks.expected("each bound of a loop", "an integer", wrong[0])
        type = reduce(promote_integers, [bound.dtype for bound in bounds])
        type = int32 if type.primitive_bitwidth < 32 else type
        known_step = bounds[2].handle.constant
        if known_step == 0:
            raise CompilationError("the step of a loop must not be 0")
        downward = known_step is not None and known_step < 0
        if downward:  # count up over the same interval, and mirror the index
            bounds = [bounds[1], bounds[0], as_tensor(-known_step)]
        lower, upper, step = (convert(bound, type) for bound in bounds)
        counter = ir.Value(type.ir.scalar)

        def body() -> None:
            self.at(node.iter)
            index = tensor(counter, type)
            self.bind(node.target, upper - (index - lower) if downward else index)
            self.run(iter(node.body))

        index_names = _assigned([node.target])
        attrs = {} if loop.num_stages is None else {"num_stages": loop.num_stages}
        op = ir.Op("for", [lower.handle, upper.handle, step.handle], (), attrs)
        self._loop(node, op, [counter], body, index_names)
        for name in index_names:
            self.scope[name] = Unbound(f"it is the index of the loop at {op.span}, which has ended")

    def visit_While(self, node: ast.While) -> None:
        if node.orelse:
            raise self.unsupported(node, "a loop cannot have an `else`")
        if ":=" in self.source.src and any(isinstance(each, ast.NamedExpr) for each in ast.walk(node.test)):
            raise self.unsupported(node.test, "the condition of a `while` cannot assign")
        test = ir.Block()

        def body() -> None:
            test.ops.clear()
            with self.trace.inside(test):
                condition = self.visit(node.test)
                self.at(node.test)
                condition = condition.arg1 if isinstance(condition, hints.condition) else condition
                if not isinstance(condition, tensor) and condition:
                    raise CompilationError("this condition is a true constant, so the loop would never end")
                self.trace.op("yield", [truth(as_tensor(condition)).handle])
            self.run(iter(node.body))

        op = ir.Op("while", blocks=[test])
        self._loop(node, op, [], body, [])
        carried = op.blocks[1].args
        test.args = [value.like() for value in carried]
        test.substitute(dict(zip(carried, test.args, strict=True)))

    def _loop(
        self, node: ast.For | ast.While, op: ir.Op, leading: list[ir.Value], body: Callable[[], None], own: list[str]
    ) -> None:
        """Complete `op` with a block that `body` fills, and with what that carries, and append it.

        Every tensor in a variable that the body may assign is carried at first, and dropped again if it turns out
        unchanged. So the body is built once, unless it changes a constant, which must then be made a tensor.
        """
        outer = self.scope
        nodes = ast.walk(node) if ":=" in self.source.src else ()  # a walk is slow, and `:=` is rare
        within = [each.target for each in nodes if isinstance(each, ast.NamedExpr)]
        candidates = [
            *_assigned([*node.body, *within]),
            *(name for name, v in outer.items() if isinstance(v, Aggregate)),
        ]
        names = [n for n in dict.fromkeys(candidates) if n not in own and not isinstance(outer.get(n, _NEW), Unbound)]
        slots = None
        while slots is None:
            block, entry = ir.Block(leading), {name: carry(name, outer[name]) for name in names}
            self.scope = self._private_scope(outer | entry)
            self.loop_depth += 1
            with self.trace.inside(block):
                body()
            self.loop_depth -= 1
            inner, self.scope = self.scope, outer
            self.at(node)
            slots = self._slots(node, block, entry, inner)
        op.span, op.blocks = self.trace.span, [*op.blocks, block]
        kept = [slot for slot in slots if slot.next is not slot.argument]
        op.operands += [slot.initial for slot in kept]
        op.results = [slot.argument.like(op) for slot in kept]
        block.args += [slot.argument for slot in kept]
        block.ops.append(ir.Op("yield", [slot.next for slot in kept], span=op.span))
        after = {slot.argument: slot.initial for slot in slots if slot.next is slot.argument}
        for each in op.blocks:
            each.substitute(after)
        self.trace.block.ops.append(op)
        after.update(zip((slot.argument for slot in kept), op.results, strict=True))
        for name, value in inner.items():
            if name in entry and not isinstance(value, Unbound):
                outer[name] = map_tensors(lambda x: tensor(after[x.handle], x.dtype), entry[name])
            elif name in entry or name not in outer:
                outer[name] = Unbound(f"it is first bound inside the loop at {op.span}")

    def _slots(
        self, node: ast.stmt, block: ir.Block, entry: dict[str, Any], inner: dict[str, Any]
    ) -> list[Slot] | None:
        """What the body carries; or None, once the constants that it changes have been made tensors."""
        slots: list[Slot] = []
        settled = True

        def leaf(start: tuple[Any, Any], end: Any) -> Any:
            nonlocal settled
            initial, argument = start
            if same_constant(initial, end):
                return initial
            check_alike(initial, end)
            if is_number(initial):
                settled = False
                return as_tensor(initial)
            with self.trace.inside(block):
                slots.append(Slot(initial.handle, argument.handle, as_tensor(end).handle))
            return initial

        for name, value in entry.items():
            starts: list[tuple[Any, Any]] = []
            zip_leaves(lambda *pair: starts.append(pair), self.scope[name], value)  # noqa: B023
            end = value if isinstance(inner[name], Unbound) else inner[name]
            try:
                self.scope[name] = zip_leaves(lambda _, x: leaf(starts.pop(0), x), value, end)  # noqa: B023
            except Mismatch as error:
                message = f"`{name}` must keep its type through the loop, but before and after the body it is"
                raise self.error(_last_assignment(node, name), f"{message} {error.message}") from None
        return slots if settled else None


def _last_assignment(loop: ast.stmt, name: str) -> ast.stmt:
    kinds = ast.Assign | ast.AugAssign | ast.AnnAssign
    found = [node for node in ast.walk(loop) if isinstance(node, kinds) and name in _assigned([node])]
    return max(found, key=lambda node: node.lineno, default=loop)
