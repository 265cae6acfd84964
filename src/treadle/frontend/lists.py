"""Changes of lists: `kept.append(x)`, `kept.extend(more)` and `kept[i] = x`.

A change makes a new list, and assigns it to the variable. Branches and loops so carry lists as they carry tuples. In
Python, the change would also show through any other name for that list. Such a name loses its value here, so that a
kernel which depends on that is refused.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from treadle.errors import CompilationError
from treadle.frontend import names
from treadle.frontend.expressions import evaluate, iterate, position_in
from treadle.frontend.frame import Frame, Scope, Unbound
from treadle.language.values import List, describe, parts_of, rebuild

_METHODS = ("append", "extend")


def lists_in(value: Any) -> list[List]:
    inner = [each for part in parts_of(value) or () for each in lists_in(part)]
    return [value, *inner] if isinstance(value, List) else inner


def _map_lists(function: Callable[[List], List], value: Any) -> Any:
    if not lists_in(value):
        return value
    rebuilt = rebuild(value, [_map_lists(function, part) for part in parts_of(value)])
    return function(rebuilt) if isinstance(rebuilt, List) else rebuilt


def _may_be(one: List, others: Iterable[List]) -> int:
    """How many of `others` may be the same list in Python."""
    return sum(not one.origins.isdisjoint(other.origins) for other in others)


@contextmanager
def pinned(frame: Frame, value: Any, reason: str) -> Iterator[None]:
    """Refuse changes to the lists in `value`, which something holds that no variable stands for."""
    outer = frame.pinned
    frame.pinned = [*outer, *((each, reason) for each in lists_in(value))]
    yield
    frame.pinned = outer


def assign(frame: Frame, node: ast.AST, targets: Sequence[ast.expr], value: Any) -> None:
    """An assignment whose targets may be items of lists."""
    for target in targets:
        if isinstance(target, ast.Subscript):
            _set_item(frame, target, value)
        elif isinstance(target, ast.Tuple | ast.List) and any(isinstance(n, ast.Subscript) for n in ast.walk(target)):
            with pinned(frame, value, "this statement also assigns it"):
                for each, part in names.unpacked(frame, target, value):
                    assign(frame, node, [each], part)
        else:
            names.assign(frame, node, [target], value)


def _set_item(frame: Frame, target: ast.Subscript, value: Any) -> None:
    old, index = evaluate(frame, target.value), evaluate(frame, target.slice)
    frame.at(target)
    if not isinstance(old, List):
        raise frame.unsupported(target, f"only a list's items can be assigned to, and {describe(old)} never changes")
    items = list(old)
    items[position_in(old, index)] = value
    _replace(frame, target.value, old, items)


def is_change(node: ast.AST) -> bool:
    """Whether it has the form of one."""
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)


def call_method(frame: Frame, node: ast.Call, method: ast.Attribute, old: List) -> None:
    if len(node.args) != 1 or node.keywords:
        raise frame.error(node, f"`{method.attr}` takes one argument")
    argument = evaluate(frame, node.args[0])
    added = [argument] if method.attr == "append" else list(iterate(frame, node.args[0], argument))
    frame.at(node)
    frame.trace.grow(len(added))
    _replace(frame, method.value, old, [*old, *added])


def _replace(frame: Frame, place: ast.expr, old: List, items: list[Any]) -> None:
    """Give new items to `old`, which is the value of `place`."""
    while isinstance(place, ast.Subscript | ast.Attribute):
        place = place.value
    for other, reason in frame.pinned:
        if _may_be(old, [other]):
            raise CompilationError(f"this list cannot change, since {reason}: change a copy, made by `list(...)`")
    if not isinstance(place, ast.Name) or _may_be(old, lists_in(frame.scope.get(place.id))) != 1:
        raise CompilationError("a list can change only through a variable that holds it just once")

    def with_change(each: List) -> List:
        return List(items, each.origins) if _may_be(old, [each]) else each

    stale = Unbound(f"it holds a list that has changed through `{place.id}` at {frame.trace.span}")
    for name, value in frame.scope.items():
        if _may_be(old, lists_in(value)):
            frame.scope[name] = _map_lists(with_change, value) if name == place.id else stale


def changed_in(frame: Frame, loop: ast.stmt) -> list[str]:
    """The variables whose lists a run-time loop may change."""
    holders = [name for name, value in frame.scope.items() if lists_in(value)]
    return holders if holders and any(map(is_change, ast.walk(loop))) else []


def after_trips(frame: Frame, loop: ast.stmt, entry: Scope, end: Scope) -> Scope:
    """The variables of `entry`, with lists that stand for all that they may be after any number of trips."""
    pairs = [pair for name in entry for pair in zip(lists_in(entry[name]), lists_in(end[name]), strict=False)]
    replaced = [(before, after) for before, after in pairs if not after.origins <= before.origins]
    if not replaced:
        return entry
    # The body was built for the lists that were one at its start, so it cannot change any that become one later.
    held = [after for _, after in pairs] + [each for each, _ in frame.pinned]
    if changed_in(frame, loop) and any(_may_be(after, held) > 1 for _, after in replaced):
        message = "this loop changes a list, and gives one a second name: assign a copy, made by `list(...)`"
        raise frame.error(loop, message)
    origins = frozenset[object]().union(*(each.origins for pair in replaced for each in pair))

    def widened(old: List) -> List:
        return List(old, origins) if any(old.origins == before.origins for before, _ in replaced) else old

    return {name: _map_lists(widened, value) for name, value in entry.items()}
