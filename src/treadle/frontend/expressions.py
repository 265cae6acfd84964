"""Evaluates expressions: constants in Python, and the rest by the language's operations, which append IR."""

from __future__ import annotations

import ast
import difflib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from types import ModuleType
from typing import TYPE_CHECKING, Any

from treadle.errors import CompilationError, UnsupportedLanguageConstruct
from treadle.frontend.merging import Branch, Mismatch, Unbound
from treadle.frontend.operators import METHODS, OPERATORS
from treadle.frontend.pybuiltins import BUILTINS, attribute
from treadle.ir import Span
from treadle.language import checks, hints
from treadle.language.aggregate import Aggregate
from treadle.language.arithmetic import boolean, logical_and, logical_or
from treadle.language.source import MISSING, KernelSource
from treadle.language.values import Composite, constexpr, describe, tensor, unwrap

if TYPE_CHECKING:
    from treadle.frontend.inliner import Inliner


class BoundMethod:
    """A function of the tile language that was read from an aggregate."""

    def __init__(self, owner: Composite, function: KernelSource) -> None:
        self.owner, self.function = owner, function


def _may_be_global(value: Any) -> bool:
    """Whether kernels may read this global. A plain number could change unseen after compiling."""
    return (
        value is None
        or isinstance(value, ModuleType | KernelSource | constexpr)
        or getattr(value, "__triton_builtin__", False)
        or str(getattr(value, "__module__", "")).startswith(("treadle", "triton"))
        or (isinstance(value, type) and issubclass(value, tuple))
        or os.environ.get("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS") == "1"
    )


def _suggestion(name: str, known: Sequence[str]) -> str:
    return "".join(f"; did you mean `{close}`?" for close in difflib.get_close_matches(name, known, 1))


class Expressions:
    """One activation of a function. A node of class `ast.X` is handled by the method `visit_X`."""

    def __init__(self, trace: Inliner, source: KernelSource, scope: dict[str, Any], caller: Span | None) -> None:
        self.trace, self.source, self.scope, self.caller = trace, source, scope, caller
        self.declared_constant: set[str] = set()  # by `name: tl.constexpr`, ahead of the assignment

    def at(self, node: ast.AST) -> None:
        """Attribute the ops and errors that follow to `node`."""
        self.trace.span = self.source.span(node, self.caller)

    def error(self, node: ast.AST, message: str, kind: type[CompilationError] = CompilationError) -> CompilationError:
        return kind(message, self.source.span(node, self.caller))

    def unsupported(self, node: ast.AST, message: str = "") -> CompilationError:
        message = message or f"Python's {type(node).__name__} is not part of the tile language"
        return self.error(node, message, UnsupportedLanguageConstruct)

    def visit(self, node: ast.AST) -> Any:
        handler = getattr(self, "visit_" + type(node).__name__, None)
        if handler is None:
            raise self.unsupported(node)
        return handler(node)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        name = node.id
        value = self.scope.get(name, MISSING)
        if value is not MISSING and not isinstance(value, Unbound):
            return value
        outer = self.source.resolve(name)
        if outer is not MISSING and _may_be_global(outer):
            self.trace.kernel.note_global(name, outer, self.source)
            return unwrap(outer)
        if isinstance(value, Unbound):
            raise self.error(node, f"`{name}` is not defined here: {value.reason}")
        if name in BUILTINS:
            return BUILTINS[name]
        if outer is not MISSING:
            advice = "decorate it with @jit" if callable(outer) else f"define it as `{name} = tl.constexpr(...)`"
            raise self.error(node, f"Cannot access global variable `{name}` from a kernel: {advice}")
        raise self.error(node, f"`{name}` is not defined{_suggestion(name, [*self.scope, *self.source.__globals__])}")

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if isinstance(owner, ModuleType):
            if not hasattr(owner, node.attr):
                close = _suggestion(node.attr, dir(owner))
                raise self.error(node, f"`{ast.unparse(node.value)}` has no attribute `{node.attr}`{close}")
            return unwrap(getattr(owner, node.attr))
        self.at(node)
        return self.member(owner, node.attr)

    def member(self, owner: Any, name: str) -> Any:
        value = unwrap(attribute(owner, name))
        is_method = isinstance(owner, Composite) and isinstance(value, KernelSource) and name not in owner.fields
        return BoundMethod(owner, value) if is_method else value

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.iterate(node.value, self.visit(node.value))
            else:
                items.append(self.visit(node))
        return items

    def iterate(self, node: ast.expr, value: Any) -> Iterator[Any]:
        """The items of a tuple or of a range with constant bounds."""
        self.at(node)
        if isinstance(value, hints.Range):
            bounds = [checks.integer(x, "a bound of an unrolled loop") for x in (value.start, value.end, value.step)]
            if bounds[2] == 0:
                raise CompilationError("the step of a loop must not be 0")
            value = range(*bounds)
        elif not isinstance(value, tuple):
            raise checks.expected("what is iterated over", "a range or a tuple", value)
        for item in value:
            self.trace.grow()
            yield item

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        return tuple(self._items(node.elts))

    visit_List = visit_Tuple

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
        def results(loops: Sequence[ast.comprehension]) -> Iterator[Any]:
            if not loops:
                yield self.visit(node.elt)
                return
            for item in self.iterate(loops[0].iter, self.visit(loops[0].iter)):
                self.bind(loops[0].target, item)
                if all(self.visit(test) for test in loops[0].ifs):
                    yield from results(loops[1:])

        outer, self.scope = self.scope, dict(self.scope)
        items = tuple(results(node.generators))
        self.scope = outer
        return items

    visit_GeneratorExp = visit_ListComp

    def bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.scope[target.id] = value
            if isinstance(value, tensor) and not value.handle.name:
                value.handle.name = target.id
        elif isinstance(target, ast.Tuple | ast.List):
            if not isinstance(value, tuple) or len(value) != len(target.elts):
                raise self.error(target, f"expected a tuple of {len(target.elts)} to unpack, but got {describe(value)}")
            for each, part in zip(target.elts, value, strict=True):
                self.bind(each, part)
        else:
            raise self.unsupported(target, "only names can be assigned to: tiles and tuples never change")

    def visit_Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        owner, index = self.visit(node.value), self.visit(node.slice)
        self.at(node)
        if isinstance(owner, Composite):
            return self.trace.call(self.member(owner, "__getitem__"), [index], {})
        if isinstance(owner, tuple) and not isinstance(index, slice):
            if not -len(owner) <= checks.integer(index, "an index into a tuple") < len(owner):
                raise CompilationError(f"index {index} is out of range for a tuple of {len(owner)}")
        elif isinstance(owner, int | float):
            return self.trace.call(attribute(owner, "__getitem__"), [index], {})
        elif not hasattr(owner, "__getitem__"):
            raise CompilationError(f"{describe(owner)} cannot be indexed")
        return unwrap(owner[index])

    def operate(self, node: ast.AST, operator: ast.AST, *operands: Any) -> Any:
        self.at(node)
        if type(operator) not in OPERATORS:
            raise self.unsupported(node, "`@` is not part of the tile language: use tl.dot")
        if isinstance(operands[0], Aggregate) or isinstance(operands[-1], Aggregate):
            name = METHODS.get(type(operator))
            for method, (owner, *rest) in ((f"__{name}__", operands), (f"__r{name}__", operands[::-1])):
                if isinstance(owner, Aggregate) and hasattr(owner, method):
                    return self.trace.call(self.member(owner, method), rest, {})
        return OPERATORS[type(operator)](*operands)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(node, node.op, self.visit(node.left), self.visit(node.right))

    def visit_Compare(self, node: ast.Compare) -> Any:
        pairs = pairwise(map(self.visit, (node.left, *node.comparators)))
        return self._connect(node, (self.operate(node, op, *pair) for op, pair in zip(node.ops, pairs, strict=True)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.visit(node.operand)
        if not isinstance(node.op, ast.Not):
            return self.operate(node, node.op, operand)
        self.at(node)
        return ~boolean(operand, "the operand of `not`") if isinstance(operand, tensor) else not operand

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._connect(node, map(self.visit, node.values), isinstance(node.op, ast.Or))

    def _connect(self, node: ast.expr, values: Iterator[Any], is_or: bool = False) -> Any:
        """`and` or `or`. Constants short-circuit. Tensors are all evaluated, and combined by element."""
        tensors = []
        for value in values:
            if isinstance(value, tensor):
                tensors.append(value)
            elif bool(value) == is_or:
                return value
        self.at(node)
        return reduce(logical_or if is_or else logical_and, tensors) if tensors else value

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.visit(node.test)
        if not isinstance(condition, tensor):
            return self.visit(node.body if condition else node.orelse)
        self.at(node.test)
        branch, values = Branch(self.trace, condition), []
        outer = self.scope
        for arm, expression in zip(branch.arms, (node.body, node.orelse), strict=True):
            self.scope = dict(outer)
            with self.trace.inside(arm):
                values.append(self.visit(expression))
            if any(value is not outer.get(name, MISSING) for name, value in self.scope.items()):
                raise self.unsupported(expression, "an arm of a run-time conditional expression cannot assign")
        self.scope = outer
        self.at(node)
        try:
            result = branch.merge(*values)
        except Mismatch as error:
            raise CompilationError(f"both arms must have one type, but they are {error.message}") from None
        branch.close()
        return result

    def visit_Call(self, node: ast.Call) -> Any:
        return self.call(node, self.visit(node.func))

    def call(self, node: ast.Call, function: Callable[..., Any]) -> Any:
        args, kwargs = self._items(node.args), {}
        for keyword in node.keywords:
            if keyword.arg is None:
                raise self.unsupported(keyword, "`**` arguments are not part of the tile language")
            kwargs[keyword.arg] = self.visit(keyword.value)
        self.at(node)
        return self.trace.call(function, args, kwargs)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> str:
        value = self.visit(node.value)
        if isinstance(value, tensor):
            raise self.error(node, f"an f-string is made at compile time, so it cannot show {describe(value)}")
        conversion = f"!{chr(node.conversion)}" if node.conversion >= 0 else ""
        return f"{{0{conversion}:{{1}}}}".format(value, self.visit(node.format_spec) if node.format_spec else "")
