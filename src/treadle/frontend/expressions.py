"""Evaluates expressions: constants in Python, and the rest by the language's operations, which append IR."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from types import ModuleType
from typing import Any

from treadle import language
from treadle.errors import CompilationError
from treadle.frontend import names
from treadle.frontend.branches import Branch
from treadle.frontend.frame import Frame, Unbound
from treadle.frontend.merging import Mismatch
from treadle.frontend.operators import METHODS, OPERATORS
from treadle.frontend.pybuiltins import attribute, opens_debugger
from treadle.language import checks, hints
from treadle.language.aggregate import Aggregate
from treadle.language.arithmetic import boolean, logical_and, logical_or
from treadle.language.as_python import HOW_TO_DEBUG, Field, RunTimeText, python_breakpoint
from treadle.language.extra import libdevice
from treadle.language.source import MISSING, KernelSource
from treadle.language.values import Composite, List, describe, tensor, tensors_in, unwrap


class BoundMethod:
    """A function of the tile language that was read from an aggregate."""

    def __init__(self, owner: Composite, function: KernelSource) -> None:
        self.owner, self.function = owner, function


def evaluate(frame: Frame, node: ast.expr) -> Any:
    evaluator = _EVALUATORS.get(type(node))
    if evaluator is None:
        raise frame.unsupported(node)
    return evaluator(frame, node)


def evaluate_optional(frame: Frame, node: ast.expr | None) -> Any:
    return None if node is None else evaluate(frame, node)


def _constant(frame: Frame, node: ast.Constant) -> Any:
    return node.value


def _named_expression(frame: Frame, node: ast.NamedExpr) -> Any:
    names.assign(frame, node, [node.target], evaluate(frame, node.value))
    return frame.scope[node.target.id]


# Attributes, subscripts and calls


def _attribute(frame: Frame, node: ast.Attribute) -> Any:
    return attribute_of(frame, node, evaluate(frame, node.value))


def attribute_of(frame: Frame, node: ast.Attribute, owner: Any) -> Any:
    """`owner` is the value of `node.value`."""
    if isinstance(owner, ModuleType):
        if not hasattr(owner, node.attr):
            close = names.suggestion(node.attr, dir(owner))
            if owner.__name__.startswith(language.__name__) and node.attr in libdevice.__all__:
                close = f"; it is `libdevice.{node.attr}`, after `from triton.language.extra import libdevice`"
            raise frame.error(node, f"`{ast.unparse(node.value)}` has no attribute `{node.attr}`{close}")
        return unwrap(getattr(owner, node.attr))
    frame.at(node)
    return member(owner, node.attr)


def member(owner: Any, name: str) -> Any:
    value = unwrap(attribute(owner, name))
    is_method = isinstance(owner, Composite) and isinstance(value, KernelSource) and name not in owner.fields
    return BoundMethod(owner, value) if is_method else value


def _slice(frame: Frame, node: ast.Slice) -> slice:
    lower, upper, step = (evaluate_optional(frame, part) for part in (node.lower, node.upper, node.step))
    return slice(lower, upper, step)


def _subscript(frame: Frame, node: ast.Subscript) -> Any:
    owner = evaluate(frame, node.value)
    index = evaluate(frame, node.slice)
    frame.at(node)
    if isinstance(owner, Composite | int | float):
        return frame.trace.call(member(owner, "__getitem__"), [index], {})
    if not hasattr(owner, "__getitem__"):
        raise CompilationError(f"{describe(owner)} cannot be indexed")
    if isinstance(owner, tuple) and not isinstance(index, slice):
        index = position_in(owner, index)
    return unwrap(owner[index])


def position_in(items: tuple[Any, ...], index: Any) -> int:
    kind = "list" if isinstance(items, List) else "tuple"
    position = checks.integer(index, f"an index into a {kind}")
    if not -len(items) <= position < len(items):
        raise CompilationError(f"index {index} is out of range for a {kind} of {len(items)}")
    return position


def _call(frame: Frame, node: ast.Call) -> Any:
    return call(frame, node, evaluate(frame, node.func))


def call(frame: Frame, node: ast.Call, function: Any) -> Any:
    """Call `function`, which is the value of `node.func`, with the node's arguments."""
    args = _items(frame, node.args)
    kwargs = {}
    for keyword in node.keywords:
        if keyword.arg is None:
            raise frame.unsupported(keyword, "`**` arguments are not part of the tile language")
        kwargs[keyword.arg] = evaluate(frame, keyword.value)
    frame.at(node)
    if opens_debugger(function):
        variables = {name: value for name, value in frame.scope.items() if name.isidentifier()}
        return python_breakpoint({name: value for name, value in variables.items() if not isinstance(value, Unbound)})
    return frame.trace.call(function, args, kwargs)


# Tuples and comprehensions


def iterate(frame: Frame, node: ast.expr, value: Any) -> Iterator[Any]:
    """The items of a tuple or of a range with constant bounds."""
    frame.at(node)
    if isinstance(value, hints.Range):
        bounds = (value.start, value.end, value.step)
        start, end, step = [checks.integer(bound, "a bound of an unrolled loop") for bound in bounds]
        if step == 0:
            raise CompilationError("the step of a loop must not be 0")
        value = range(start, end, step)
    elif not isinstance(value, tuple):
        raise checks.expected("what is iterated over", "a range or a tuple", value)
    for item in value:
        frame.trace.grow()
        yield item


def _items(frame: Frame, nodes: Sequence[ast.expr]) -> list[Any]:
    items: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            items += iterate(frame, node.value, evaluate(frame, node.value))
        else:
            items.append(evaluate(frame, node))
    return items


def _tuple(frame: Frame, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
    return (List if isinstance(node, ast.List) else tuple)(_items(frame, node.elts))


def _comprehension(frame: Frame, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
    with frame.inner_scope():
        return (List if isinstance(node, ast.ListComp) else tuple)(_generate(frame, node.elt, node.generators))


def _generate(frame: Frame, element: ast.expr, loops: Sequence[ast.comprehension]) -> Iterator[Any]:
    """The value of `element` in each iteration of a nest of `for` clauses."""
    if not loops:
        yield evaluate(frame, element)
        return
    loop, *inner_loops = loops
    for item in iterate(frame, loop.iter, evaluate(frame, loop.iter)):
        names.bind(frame, loop.target, item)
        if all(evaluate(frame, test) for test in loop.ifs):
            yield from _generate(frame, element, inner_loops)


# Operators


def operate(frame: Frame, node: ast.AST, operator: ast.AST, *operands: Any) -> Any:
    """Apply a unary or binary operator. An aggregate may define it, with a method such as `__add__` or `__radd__`."""
    frame.at(node)
    if type(operator) not in OPERATORS:
        raise frame.unsupported(node, "`@` is not part of the tile language: use tl.dot")
    if isinstance(operands[0], Aggregate) or isinstance(operands[-1], Aggregate):
        name = METHODS.get(type(operator))
        attempts = {f"__{name}__": operands, f"__r{name}__": operands[::-1]}
        for method, (owner, *others) in attempts.items():
            if isinstance(owner, Aggregate) and hasattr(owner, method):
                return frame.trace.call(member(owner, method), others, {})
    return OPERATORS[type(operator)](*operands)


def _binary_operation(frame: Frame, node: ast.BinOp) -> Any:
    left = evaluate(frame, node.left)
    right = evaluate(frame, node.right)
    return operate(frame, node, node.op, left, right)


def _unary_operation(frame: Frame, node: ast.UnaryOp) -> Any:
    operand = evaluate(frame, node.operand)
    if not isinstance(node.op, ast.Not):
        return operate(frame, node, node.op, operand)
    frame.at(node)
    if isinstance(operand, tensor):
        return ~boolean(operand, "the operand of `not`")
    return not operand


def _comparison(frame: Frame, node: ast.Compare) -> Any:
    """`a < b < c` is `a < b and b < c`, with `b` evaluated once."""

    def links() -> Iterator[Any]:
        left = evaluate(frame, node.left)
        for operator, comparator in zip(node.ops, node.comparators, strict=True):
            right = evaluate(frame, comparator)
            yield operate(frame, node, operator, left, right)
            left = right

    return _connect(frame, node, links(), is_or=False)


def _boolean_operation(frame: Frame, node: ast.BoolOp) -> Any:
    values = (evaluate(frame, value) for value in node.values)
    return _connect(frame, node, values, is_or=isinstance(node.op, ast.Or))


def _connect(frame: Frame, node: ast.expr, values: Iterator[Any], is_or: bool) -> Any:
    """`and` or `or`. Constants short-circuit. Tensors are all evaluated, and combined by element."""
    tensors = []
    for value in values:
        if isinstance(value, tensor):
            tensors.append(value)
        elif bool(value) == is_or:
            return value
    frame.at(node)
    if not tensors:
        return value
    return reduce(logical_or if is_or else logical_and, tensors)


def _conditional(frame: Frame, node: ast.IfExp) -> Any:
    condition = evaluate(frame, node.test)
    if not isinstance(condition, tensor):
        return evaluate(frame, node.body if condition else node.orelse)
    frame.at(node.test)
    branch = Branch(frame.trace, condition)
    values = []
    for arm, expression in zip(branch.arms, (node.body, node.orelse), strict=True):
        with frame.inner_scope() as scope, frame.trace.inside(arm):
            values.append(evaluate(frame, expression))
        if any(value is not frame.scope.get(name, MISSING) for name, value in scope.items()):
            raise frame.unsupported(expression, "an arm of a run-time conditional expression cannot assign")
    frame.at(node)
    try:
        result = branch.merge(*values)
    except Mismatch as error:
        raise CompilationError(f"both arms must have one type, but they are {error.message}") from None
    branch.close()
    return result


# f-strings


def _f_string(frame: Frame, node: ast.JoinedStr) -> str | RunTimeText:
    parts = [evaluate(frame, part) for part in node.values]
    return "".join(parts) if all(isinstance(part, str) for part in parts) else RunTimeText(parts)


def _formatted_value(frame: Frame, node: ast.FormattedValue) -> str | Field:
    value = evaluate(frame, node.value)
    specification = evaluate_optional(frame, node.format_spec) or ""
    if frame.trace.backend.as_python and (tensors_in(value) or isinstance(value, RunTimeText)):
        return Field(value, chr(node.conversion) if node.conversion in _CONVERSIONS else "", specification)
    if isinstance(value, tensor):
        message = f"an f-string is made at compile time, so it cannot show {describe(value)}. To print one"
        raise frame.error(node, f"{message}, {HOW_TO_DEBUG}")
    if node.conversion in _CONVERSIONS:
        value = _CONVERSIONS[node.conversion](value)
    return format(value, specification)


_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}

_EVALUATORS: dict[type[ast.expr], Callable[[Frame, Any], Any]] = {
    ast.Constant: _constant,
    ast.Name: names.look_up,
    ast.NamedExpr: _named_expression,
    ast.Attribute: _attribute,
    ast.Slice: _slice,
    ast.Subscript: _subscript,
    ast.Call: _call,
    ast.Tuple: _tuple,
    ast.List: _tuple,
    ast.ListComp: _comprehension,
    ast.GeneratorExp: _comprehension,
    ast.BinOp: _binary_operation,
    ast.UnaryOp: _unary_operation,
    ast.Compare: _comparison,
    ast.BoolOp: _boolean_operation,
    ast.IfExp: _conditional,
    ast.JoinedStr: _f_string,
    ast.FormattedValue: _formatted_value,
}
