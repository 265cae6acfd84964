"""The mistakes that can be planted in a kernel's text. Each changes one expression, and moves no line."""

import ast
import copy
from typing import NamedTuple

KINDS = ("wrong stride", "missing mask", "missing atomic", "wrong program id")


class Mistake(NamedTuple):
    kind: str
    node: ast.expr
    replacement: str

    def planted_in(self, source):
        lines = source.encode().splitlines(keepends=True)  # columns count bytes
        node = self.node
        before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
        after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
        breaks = "\n" * (node.end_lineno - node.lineno)
        return f"{before.decode()}({self.replacement}{breaks}){after.decode()}"


def mistakes_in(source, integers):
    """`integers` are the names of the kernel's integer parameters."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            yield from _wrong_strides(node, integers)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in ("load", "store", "atomic_add"):
                yield from _missing_mask(node)
            if node.func.attr == "atomic_add":
                yield from _missing_atomic(node)
            if node.func.attr == "program_id":
                yield from _wrong_program_ids(node)


def _wrong_strides(product, integers):
    """Another stride where the kernel has several; or one that is twice or half as large."""
    for factor in product.left, product.right:
        if isinstance(factor, ast.Name) and factor.id in integers:
            others = [name for name in integers if "stride" in name and "stride" in factor.id and name != factor.id]
            for replacement in *others[:2], f"2 * {factor.id}", f"{factor.id} // 2":
                yield Mistake("wrong stride", factor, replacement)


def _missing_mask(call):
    bare = copy.copy(call)
    bare.args = call.args[: 1 if call.func.attr == "load" else 2]
    guards = ("mask", "other", "boundary_check", "padding_option")
    bare.keywords = [keyword for keyword in call.keywords if keyword.arg not in guards]
    if (bare.args, bare.keywords) != (call.args, call.keywords):
        yield Mistake("missing mask", call, ast.unparse(bare))


def _missing_atomic(call):
    given = dict(zip(("pointer", "val", "mask"), call.args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in call.keywords}
    if "val" in given:
        pointer, value = ast.unparse(given["pointer"]), ast.unparse(given["val"])
        mask = ast.unparse(given["mask"]) if "mask" in given else "None"
        yield Mistake("missing atomic", call, f"tl.store({pointer}, tl.load({pointer}, {mask}) + ({value}), {mask})")


def _wrong_program_ids(call):
    text = ast.unparse(call)
    for replacement in *(f"tl.program_id({axis})" for axis in range(3)), f"{text} + 1":
        if replacement != text.replace("axis=", ""):
            yield Mistake("wrong program id", call, replacement)
