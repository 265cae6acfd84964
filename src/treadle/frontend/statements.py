"""Runs statements. Conditions and loops over constants are settled here; `branches` and `loops` build the others."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

from treadle.frontend import lists, loops, names
from treadle.frontend.branches import END_OF_FUNCTION, Exit, build_if, return_after_loop
from treadle.frontend.expressions import attribute_of, call, evaluate, evaluate_optional, iterate, member, operate
from treadle.frontend.frame import Frame
from treadle.language import hints
from treadle.language.as_python import python_assert
from treadle.language.debug import device_assert
from treadle.language.values import List, constexpr, tensor


def run_function(frame: Frame) -> Any:
    """Run the frame's function, and give what it returns."""
    with lists.pinned(frame, tuple(frame.scope.values()), "it is the caller's"):
        exit = run(frame, [*frame.source.definition.body, END_OF_FUNCTION])
    if exit is None or exit.value is END_OF_FUNCTION:
        return None
    return exit.value


def run(frame: Frame, statements: Iterable[ast.stmt]) -> Exit | None:
    """Run statements until one jumps."""
    remaining = iter(statements)
    for statement in remaining:
        frame.trace.grow()
        runner = _RUNNERS.get(type(statement))
        if runner is None:
            raise frame.unsupported(statement)
        exit = runner(frame, statement)
        if exit is None:
            continue
        if exit.when is None:
            return exit
        # What follows a conditional jump becomes the other arm of a test of whether it was taken.
        jump, rest = partial(exit._replace, when=None), partial(run, frame, remaining)
        return build_if(frame, statement, exit.when, jump, rest, skips=exit.ends_loop is not True)
    return None


# Simple statements


def _pass(frame: Frame, node: ast.Pass) -> Exit | None:
    return Exit(END_OF_FUNCTION) if node is END_OF_FUNCTION else None


def _expression(frame: Frame, node: ast.Expr) -> None:
    if isinstance(node.value, ast.Call):
        _call_for_effect(frame, node.value)
    else:
        evaluate(frame, node.value)


def _call_for_effect(frame: Frame, node: ast.Call) -> None:
    if isinstance(node.func, ast.Attribute):
        owner = evaluate(frame, node.func.value)
        if isinstance(owner, List) and lists.is_change(node):
            lists.call_method(frame, node, node.func, owner)
            return
        function = attribute_of(frame, node.func, owner)
    else:
        function = evaluate(frame, node.func)
    advice = getattr(function, "_must_use_result", None)
    if advice is not None:
        raise frame.error(node, f"The result of {ast.unparse(node.func)} is not being used. {advice}".strip())
    result = call(frame, node, function)
    # A hint that stands alone, such as `tl.multiple_of(x, 16)`, holds of `x` from there on.
    if getattr(function, "refines_argument", False) and node.args and isinstance(node.args[0], ast.Name):
        frame.scope[node.args[0].id] = result


def _assert(frame: Frame, node: ast.Assert) -> None:
    condition = evaluate(frame, node.test)
    message = evaluate(frame, node.msg) if node.msg else ast.unparse(node.test)
    frame.at(node)
    (python_assert if frame.trace.backend.as_python else device_assert)(condition, message)


def _import(frame: Frame, node: ast.Import) -> None:
    """For `import pdb; pdb.set_trace()`."""
    if not frame.trace.backend.as_python:
        raise frame.unsupported(node)
    frame.at(node)
    for alias in node.names:
        name = alias.name if alias.asname else alias.name.partition(".")[0]
        import_module(alias.name)
        frame.scope[alias.asname or name] = import_module(name)


def _return(frame: Frame, node: ast.Return) -> Exit:
    return Exit(evaluate_optional(frame, node.value))


def _break_or_continue(frame: Frame, node: ast.Break | ast.Continue) -> Exit:
    return Exit(returns=False, ends_loop=isinstance(node, ast.Break), variables=dict(frame.scope))


# Assignments


def _assignment(frame: Frame, node: ast.Assign) -> None:
    lists.assign(frame, node, node.targets, evaluate(frame, node.value))


def _augmented_assignment(frame: Frame, node: ast.AugAssign) -> None:
    left = evaluate(frame, node.target)
    right = evaluate(frame, node.value)
    result = operate(frame, node, node.op, left, right)
    lists.assign(frame, node, [node.target], result)


def _annotated_assignment(frame: Frame, node: ast.AnnAssign) -> None:
    is_constexpr = _means_constexpr(frame, node.annotation)
    if node.value is None:
        if is_constexpr:
            frame.declared_constant.add(ast.unparse(node.target))
    elif is_constexpr:
        names.bind(frame, node.target, evaluate(frame, node.value))
    else:
        names.assign(frame, node, [node.target], evaluate(frame, node.value))


def _means_constexpr(frame: Frame, annotation: ast.expr) -> bool:
    if isinstance(annotation, ast.Attribute):
        return annotation.attr == "constexpr"
    return isinstance(annotation, ast.Name) and frame.source.resolve(annotation.id) is constexpr


# Compound statements


def _if(frame: Frame, node: ast.If) -> Exit | None:
    condition = evaluate(frame, node.test)
    if not isinstance(condition, tensor):
        return run(frame, node.body if condition else node.orelse)
    frame.at(node.test)
    return build_if(frame, node, condition, lambda: run(frame, node.body), lambda: run(frame, node.orelse))


def _for(frame: Frame, node: ast.For) -> Exit | None:
    _refuse_else(frame, node)
    iterable = evaluate(frame, node.iter)
    if isinstance(iterable, hints.range):
        return loops.build_for(frame, node, iterable, partial(_run_trip, frame, node))
    with lists.pinned(frame, iterable, "a loop runs over it"):
        return _unroll(frame, node, iterate(frame, node.iter, iterable))


def _unroll(frame: Frame, node: ast.For, items: Iterator[Any]) -> Exit | None:
    if not _breaks_or_continues(node.body):
        return run(frame, _unrolled(frame, node, items))

    def run_next_trip(item: Any) -> Exit:
        names.bind(frame, node.target, item)
        return _run_trip(frame, node)

    last = Exit(returns=False, ends_loop=False)
    for item in items:
        if isinstance(last.ends_loop, tensor):  # the trips follow each other, so that branches nest no deeper
            ended = partial(last._replace, ends_loop=True)
            last = _resumed(frame, build_if(frame, node, last.ends_loop, ended, partial(run_next_trip, item)))
        else:
            last = run_next_trip(item)
        if last.ends_loop is True:
            break
    return return_after_loop(last.value, last.returns)


def _unrolled(frame: Frame, node: ast.For, items: Iterator[Any]) -> Iterator[ast.stmt]:
    """The body's statements, once for each item. The index is bound when the first statement of a copy is asked for."""
    for item in items:
        names.bind(frame, node.target, item)
        yield from node.body


def _breaks_or_continues(statements: Iterable[ast.stmt]) -> bool:
    """Those of inner loops do not count."""
    for statement in statements:
        if isinstance(statement, ast.Break | ast.Continue):
            return True
        if isinstance(statement, ast.If) and _breaks_or_continues([*statement.body, *statement.orelse]):
            return True
        if isinstance(statement, ast.With) and _breaks_or_continues(statement.body):
            return True
    return False


def _run_trip(frame: Frame, node: ast.For | ast.While) -> Exit:
    """Run a loop's body once. Its end counts as a `continue`, so all ways through it meet in one exit."""
    return _resumed(frame, run(frame, [*node.body, ast.Continue()]))


def _resumed(frame: Frame, exit: Exit | None) -> Exit:
    """Go on with the variables that a `break` or a `continue` has left. A `return` leaves none."""
    assert exit is not None and exit.when is None
    if exit.variables is not None:
        frame.scope.clear()
        frame.scope.update(exit.variables)
    return exit


def _while(frame: Frame, node: ast.While) -> Exit | None:
    _refuse_else(frame, node)
    return loops.build_while(frame, node, partial(_run_trip, frame, node))


def _refuse_else(frame: Frame, node: ast.For | ast.While) -> None:
    if node.orelse:
        raise frame.unsupported(node, "a loop cannot have an `else`")


def _with(frame: Frame, node: ast.With) -> None:
    """A context manager is an aggregate or a library's own object. Nothing is raised, so `__exit__` gets Nones."""
    exit_methods = []
    for item in node.items:
        manager = evaluate(frame, item.context_expr)
        frame.at(item.context_expr)
        exit_methods.append(member(manager, "__exit__"))
        entered = frame.trace.call(member(manager, "__enter__"), [], {})
        if item.optional_vars:
            names.bind(frame, item.optional_vars, entered)
    if run(frame, node.body) is not None:
        raise frame.unsupported(node, "the body of a `with` cannot return, break or continue")
    frame.at(node)
    for exit_method in reversed(exit_methods):
        frame.trace.call(exit_method, [None, None, None], {})


_RUNNERS: dict[type[ast.stmt], Callable[[Frame, Any], Exit | None]] = {
    ast.Pass: _pass,
    ast.Expr: _expression,
    ast.Assert: _assert,
    ast.Import: _import,
    ast.Return: _return,
    ast.Break: _break_or_continue,
    ast.Continue: _break_or_continue,
    ast.Assign: _assignment,
    ast.AugAssign: _augmented_assignment,
    ast.AnnAssign: _annotated_assignment,
    ast.If: _if,
    ast.For: _for,
    ast.While: _while,
    ast.With: _with,
}
