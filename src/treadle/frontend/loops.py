"""Turns run-time loops into the IR's `for` and `while`, which name each value that goes from one iteration to the next.

    total, scale = 0.0, s               total = for i in range(n) carrying t = 0.0:
    for i in range(n):                      x = load(p + i)
        x = tl.load(p + i)                  yield t + x * s
        total += x * scale
        scale = scale

Which variables change is known only once the body is built. So every tensor in a variable that the body may assign
gets a block argument first: here `total` and `scale`. One that comes out as it went in, as `scale` does, is dropped
again, and its uses read the value from before the loop. `x` had no value before the loop, so it has none after it.

The body is thus built once, unless it changes a constant, such as an argument that was specialised to 1. That must
become a tensor before the loop, and the body is then built again.

A loop that may end early also carries whether it has returned and what, and last of all whether it has ended.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from treadle import ir
from treadle.errors import CompilationError
from treadle.frontend import lists, names
from treadle.frontend.branches import Exit, return_after_loop
from treadle.frontend.expressions import evaluate
from treadle.frontend.frame import Frame, Scope, Unbound
from treadle.frontend.merging import Mismatch, check_alike, is_number, same_constant, truth, zip_leaves
from treadle.language import checks, hints
from treadle.language.conversion import as_tensor, constant, convert, promote_integers
from treadle.language.debug import device_assert
from treadle.language.dtypes import dtype, int32, int64
from treadle.language.shapes import item
from treadle.language.values import map_tensors, tensor, tensors_in

RunBody = Callable[[], Exit]  # runs the statements of a loop's body

# The fields of a node that hold the targets of assignments, or statements that may have some.
_BINDING_FIELDS = ("target", "targets", "elts", "items", "optional_vars", "body", "orelse")


class _Slot(NamedTuple):
    """One IR value that a loop may carry."""

    initial: ir.Value
    argument: ir.Value
    next: ir.Value


class _Body(NamedTuple):
    block: ir.Block
    entry: Scope  # the variables that the body may assign, made of the block's arguments
    end: Scope  # every variable, after the body
    exit: Exit  # how the body ends


def build_for(frame: Frame, node: ast.For, loop: hints.range, run_body: RunBody) -> Exit | None:
    frame.at(node.iter)
    lower, upper, step = _bounds(frame, loop)
    counter = ir.Value(lower.dtype.ir.scalar)

    def bind_counter_and_run() -> Exit:
        frame.at(node.iter)
        names.bind(frame, node.target, tensor(counter, lower.dtype))
        return run_body()

    attrs: ir.Attributes = {} if loop.num_stages is None else {"num_stages": loop.num_stages}
    op = ir.Op("for", [lower.handle, upper.handle, step.handle], (), attrs)
    exit = _complete(frame, node, op, [counter], bind_counter_and_run)
    if exit.ends_loop is not False:
        op.attrs["breaks"] = True
    for name in _assigned([node.target]):
        frame.scope[name] = Unbound(f"it is the index of the loop at {op.span}, which has ended")
    return return_after_loop(exit.value, exit.returns)


def _bounds(frame: Frame, loop: hints.range) -> tuple[tensor, tensor, tensor]:
    """The bounds in the counter's type, and the step. A signed step stays signed, so that it can count down."""
    lower, upper, step = item(loop.start), item(loop.end), item(loop.step)
    type = _counter_type(lower, upper, step)
    known_step = step.handle.constant
    if known_step == 0:
        raise CompilationError("the step of a loop must not be 0")
    step_type = type
    if step.dtype.is_int_signed():
        step_type = int64 if type.primitive_bitwidth == 64 else int32
    lower, upper, step = convert(lower, type), convert(upper, type), convert(step, step_type)
    if known_step is None and frame.trace.options.debug:
        device_assert(step.__ne__(0), "the step of a loop is not 0")
    return lower, upper, step


def _counter_type(lower: tensor, upper: tensor, step: tensor) -> dtype:
    for bound in (lower, upper, step):
        if not bound.dtype.is_int():
            raise checks.expected("each bound of a loop", "an integer", bound)
    type = reduce(promote_integers, (lower.dtype, upper.dtype, step.dtype))
    has_negative_bound = any((bound.handle.constant or 0) < 0 for bound in (lower, upper))
    if type.is_int_unsigned() and has_negative_bound:  # as in range(unsigned, -1, -1)
        return int64
    return int32 if type.primitive_bitwidth < 32 else type


def build_while(frame: Frame, node: ast.While, run_body: RunBody) -> Exit | None:
    if _walrus_targets(frame, node.test):
        raise frame.unsupported(node.test, "the condition of a `while` cannot assign")
    test = ir.Block()

    def test_and_run() -> Exit:
        test.ops.clear()  # the loop may be built more than once
        with frame.trace.inside(test):
            condition = evaluate(frame, node.test)
            frame.at(node.test)
            if isinstance(condition, hints.condition):
                condition = condition.arg1
            holds = truth(as_tensor(condition))
            frame.trace.op("yield", [holds.handle])
        return run_body()

    op = ir.Op("while", blocks=[test])
    exit = _complete(frame, node, op, [], test_and_run)
    carried = op.blocks[1].args
    if exit.ends_loop is not False:
        _skip_test_if(carried[-1], test, op.span)
    elif test.yielded[0].constant:
        raise frame.error(node.test, "this condition is a true constant, so the loop would never end")
    # The test was built on the arguments of the body's block, and needs its own.
    test.args = [value.like() for value in carried]
    test.substitute(dict(zip(carried, test.args, strict=True)))
    return return_after_loop(exit.value, exit.returns)


def _skip_test_if(has_ended: ir.Value, test: ir.Block, span: ir.Span | None) -> None:
    """After a `break`, the test might read memory that the loop must not."""
    ended, running = ir.Builder(span=span), ir.Block(ops=test.ops)
    ended.op("yield", [ended.const(0, has_ended.dtype)])
    test.ops = []
    builder = ir.Builder(test, span)
    builder.op("yield", builder.op("if", [has_ended], [has_ended.type], [ended.block, running]).results)


def _complete(frame: Frame, node: ast.For | ast.While, op: ir.Op, counters: list[ir.Value], run_body: RunBody) -> Exit:
    """Give `op` its body and what that carries, append it, and leave the frame's variables as they are after it.

    Returns how the last trip has ended.
    """
    variables = _variables_to_carry(frame, node)
    slots = None
    while slots is None:
        body = _build_body(frame, variables, counters, run_body)
        frame.at(node)
        slots = _match_ends(frame, node, body)
    op.span = frame.trace.span
    outcome = _carry_outcome(frame, body, slots)
    after = _attach_body(op, body.block, slots)
    frame.trace.block.ops.append(op)

    def after_loop(value: Any) -> Any:
        return map_tensors(lambda leaf: tensor(after[leaf.handle], leaf.dtype), value)

    carried = lists.after_trips(frame, node, body.entry, body.end)
    for name in body.end:
        if name in carried:
            frame.scope[name] = after_loop(carried[name])
        elif name not in frame.scope:
            frame.scope[name] = Unbound(f"it is first bound inside the loop at {op.span}")
    value, returns, ends_loop = after_loop(outcome)
    return Exit(value, returns=returns, ends_loop=ends_loop)


def _carry_outcome(frame: Frame, body: _Body, slots: list[_Slot]) -> Any:
    """Add slots for the body's exit, which start at zero. Gives its value and its two flags, as their arguments."""

    def carry(leaf: tensor) -> tensor:
        argument = ir.Value(leaf.handle.type)
        slots.append(_Slot(constant(0, leaf.dtype, leaf.shape).handle, argument, leaf.handle))
        return tensor(argument, leaf.dtype)

    with frame.trace.inside(body.block):  # even a certain jump is not taken in a loop of no trips
        flags = [as_tensor(flag) if flag is True else flag for flag in (body.exit.returns, body.exit.ends_loop)]
    return map_tensors(carry, (body.exit.value, *flags))


def _variables_to_carry(frame: Frame, node: ast.For | ast.While) -> list[str]:
    """Those that exist before the loop, and that its body may assign."""
    assigned = _assigned([*node.body, *_walrus_targets(frame, node)]) + lists.changed_in(frame, node)
    indices = _assigned([node.target]) if isinstance(node, ast.For) else []
    return [name for name in dict.fromkeys(assigned) if name in frame.scope and name not in indices]


def _build_body(frame: Frame, variables: list[str], counters: list[ir.Value], run_body: RunBody) -> _Body:
    entry = {}
    for name in variables:
        if not isinstance(frame.scope[name], Unbound):
            entry[name] = _as_arguments(name, frame.scope[name])
    block = ir.Block(counters)
    with frame.inner_scope() as scope, frame.trace.inside(block):
        scope.update(entry)
        exit = run_body()
    return _Body(block, entry, scope, exit)


def _as_arguments(name: str, value: Any) -> Any:
    """`value` as a loop's body sees it: each tensor in it is a new argument of the block."""
    return map_tensors(lambda leaf: tensor(ir.Value(leaf.handle.type, name=name), leaf.dtype), value)


def _match_ends(frame: Frame, node: ast.stmt, body: _Body) -> list[_Slot] | None:
    """Pair each tensor before the loop with what the body makes of it.

    The result is None if a variable had to change before the loop, so that the body must be built again.
    """
    slots: list[_Slot] = []
    must_rebuild = False
    arguments: Iterator[tensor]  # of the variable at hand, in the order of its leaves

    def match_leaves(initial: Any, end: Any) -> Any:
        nonlocal must_rebuild
        if same_constant(initial, end):
            return initial
        check_alike(initial, end)
        if is_number(initial):
            must_rebuild = True
            return as_tensor(initial)
        argument = next(arguments)
        with frame.trace.inside(body.block):
            end = as_tensor(end)
        slots.append(_Slot(initial.handle, argument.handle, end.handle))
        return initial

    for name, entry in body.entry.items():
        end = body.end[name]
        if isinstance(end, Unbound):  # so the next iteration must not read it either
            frame.scope[name] = end
            must_rebuild = True
            continue
        arguments = iter(tensors_in(entry))
        try:
            frame.scope[name] = zip_leaves(match_leaves, frame.scope[name], end)
        except Mismatch as error:
            message = f"`{name}` must keep its type through the loop, but before and after the body it is"
            raise frame.error(_last_assignment(node, name), f"{message} {error.message}") from None
    return None if must_rebuild else slots


def _attach_body(op: ir.Op, block: ir.Block, slots: list[_Slot]) -> dict[ir.Value, ir.Value]:
    """Make `op` carry the slots that change. Returns, by each slot's argument, its value after the loop."""
    carried = [slot for slot in slots if slot.next is not slot.argument]
    op.blocks = [*op.blocks, block]
    op.operands += [slot.initial for slot in carried]
    op.results = [slot.argument.like(op) for slot in carried]
    block.args += [slot.argument for slot in carried]
    block.ops.append(ir.Op("yield", [slot.next for slot in carried], span=op.span))
    unchanged = {slot.argument: slot.initial for slot in slots if slot.next is slot.argument}
    for each in op.blocks:
        each.substitute(unchanged)
    return unchanged | {slot.argument: result for slot, result in zip(carried, op.results, strict=True)}


def _assigned(nodes: Sequence[ast.AST]) -> list[str]:
    """The names that statements or targets may bind, in order. Those of `:=` are not among them."""
    found: list[str] = []
    for node in nodes:
        if isinstance(node, ast.Name):
            found.append(node.id)
            continue
        for field in _BINDING_FIELDS:
            children = getattr(node, field, None)
            if children:
                found += _assigned(children if isinstance(children, list) else [children])
    return found


def _walrus_targets(frame: Frame, node: ast.AST) -> list[ast.Name]:
    if ":=" not in frame.source.src:  # a walk is slow, and `:=` is rare
        return []
    return [each.target for each in ast.walk(node) if isinstance(each, ast.NamedExpr)]


def _last_assignment(loop: ast.stmt, name: str) -> ast.stmt:
    kinds = ast.Assign | ast.AugAssign | ast.AnnAssign
    found = [node for node in ast.walk(loop) if isinstance(node, kinds) and name in _assigned([node])]
    return max(found, key=lambda node: node.lineno, default=loop)
