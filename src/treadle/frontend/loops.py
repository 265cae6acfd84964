"""Unrolls loops over constants, and turns the others into the IR's `for` and `while`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from treadle import ir
from treadle.errors import CompilationError
from treadle.frontend.merging import (
    Mismatch,
    Slot,
    Unbound,
    carry,
    check_alike,
    is_number,
    same_constant,
    truth,
    zip_leaves,
)
from treadle.frontend.statements import Exit, Statements
from treadle.language import checks, hints
from treadle.language.conversion import as_tensor, convert, promote_integers
from treadle.language.debug import device_assert
from treadle.language.dtypes import int32, int64
from treadle.language.shapes import item
from treadle.language.values import map_tensors, tensor, tensors_in


def _assigned(statements: Sequence[ast.AST]) -> list[str]:
    """The names that `statements` may bind, in order."""
    names: list[str] = []
    for node in statements:
        if isinstance(node, ast.Name):
            names.append(node.id)
        else:
            for field in ("target", "targets", "elts", "items", "optional_vars", "body", "orelse"):
                children = getattr(node, field, None) or ()
                names += _assigned([children] if isinstance(children, ast.AST) else children)
    return names


class Loops(Statements):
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
        if type.is_int_unsigned() and any((bound.handle.constant or 0) < 0 for bound in bounds[:2]):
            type = int64  # as in range(unsigned, -1, -1)
        elif type.primitive_bitwidth < 32:
            type = int32
        known_step = bounds[2].handle.constant
        if known_step == 0:
            raise CompilationError("the step of a loop must not be 0")
        lower, upper = (convert(bound, type) for bound in bounds[:2])
        signed_type = int64 if type.primitive_bitwidth == 64 else int32
        step = convert(bounds[2], signed_type if bounds[2].dtype.is_int_signed() else type)
        if known_step is None and self.trace.options.debug:
            device_assert(step.__ne__(0), "the step of a loop is not 0")
        counter = ir.Value(type.ir.scalar)

        def body() -> None:
            self.at(node.iter)
            self.bind(node.target, tensor(counter, type))
            self.run(iter(node.body))

        index_names = _assigned([node.target])
        attrs: ir.Attributes = {} if loop.num_stages is None else {"num_stages": loop.num_stages}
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
                self.trace.op("yield", [truth(as_tensor(condition)).handle])
            self.run(iter(node.body))

        op = ir.Op("while", blocks=[test])
        self._loop(node, op, [], body, [])
        if test.yielded[0].constant:
            raise self.error(node.test, "this condition is a true constant, so the loop would never end")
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
        names = [name for name in dict.fromkeys(_assigned([*node.body, *within])) if name in outer and name not in own]
        slots = None
        while slots is None:
            entry = {name: carry(name, outer[name]) for name in names if not isinstance(outer[name], Unbound)}
            block, self.scope = ir.Block(leading), outer | entry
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
        for name in inner:
            if name in entry:
                outer[name] = map_tensors(lambda x: tensor(after[x.handle], x.dtype), entry[name])
            elif name not in outer:
                outer[name] = Unbound(f"it is first bound inside the loop at {op.span}")

    def _slots(
        self, node: ast.stmt, block: ir.Block, entry: dict[str, Any], inner: dict[str, Any]
    ) -> list[Slot] | None:
        """What the body carries; or None, if the scope had to change and the body must be built again."""
        slots: list[Slot] = []
        settled = True

        def leaf(arguments: Iterator[tensor], initial: Any, end: Any) -> Any:
            nonlocal settled
            if same_constant(initial, end):
                return initial
            check_alike(initial, end)
            if is_number(initial):
                settled = False
                return as_tensor(initial)
            with self.trace.inside(block):
                slots.append(Slot(initial.handle, next(arguments).handle, as_tensor(end).handle))
            return initial

        for name, value in entry.items():
            end = inner[name]
            if isinstance(end, Unbound):  # so the next turn must not read it either
                self.scope[name], settled = end, False
                continue
            try:
                self.scope[name] = zip_leaves(partial(leaf, iter(tensors_in(value))), self.scope[name], end)
            except Mismatch as error:
                message = f"`{name}` must keep its type through the loop, but before and after the body it is"
                raise self.error(_last_assignment(node, name), f"{message} {error.message}") from None
        return slots if settled else None


def _last_assignment(loop: ast.stmt, name: str) -> ast.stmt:
    kinds = ast.Assign | ast.AugAssign | ast.AnnAssign
    found = [node for node in ast.walk(loop) if isinstance(node, kinds) and name in _assigned([node])]
    return max(found, key=lambda node: node.lineno, default=loop)
