"""Prints thread IR as the body of a PTX kernel."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from treadle.ir import OPCODES, Block, Function, Op, Space, Span, Value
from treadle.ir.types import f32, f64, i1
from treadle.lower.bounded import split_constant
from treadle.lower.builder import bit_pattern
from treadle.lower.uniformity import Uniform
from treadle.targets.nvidia import caching
from treadle.targets.nvidia.coalescing import Coalescer
from treadle.targets.nvidia.instructions import access_suffix, atomic_text, move, register_bits, scalar_text, type_name

_CLASSES = {1: ("%p", ".pred"), 16: ("%h", ".b16"), 32: ("%r", ".b32"), 64: ("%d", ".b64")}
PROXY_FENCES = {Space.SHARED: "fence.proxy.async.shared::cta;", Space.GLOBAL: "fence.proxy.async.global;"}
_ADDRESSED = {"load_global": 1, "store_global": 1, "load_shared": 0, "store_shared": 1}


@lru_cache(4096)
def _template(text: str) -> str:
    escaped = text.replace("{", "{{").replace("}", "}}")
    return re.sub(r"\$(\$|\d+)", lambda found: "$" if found[1] == "$" else f"{{{found[1]}}}", escaped)


def fold_offsets(function: Function) -> None:
    """Move the constant part of each address into the access."""
    for op in function.walk():
        if (position := _ADDRESSED.get(op.opcode)) is not None:
            base, offset = split_constant(op.operands[position])
            offset -= (offset >> 63 > 0) << 64
            if abs(offset) < 2**31:
                op.operands[position], op.attrs["offset"] = base, offset


class Printer:
    def __init__(self, function: Function, capability: int, alike: Mapping[Value, Uniform]) -> None:
        self.function, self.capability, self.alike = function, capability, alike
        self.coalescer = Coalescer(function.body)
        self.names: dict[Value, str] = {}
        self.counts = dict.fromkeys(_CLASSES, 0)
        self.variables: dict[str, None] = {}
        self.files: dict[str, int] = {}
        self.constants: list[str] = []
        self.lines: list[str] = []
        self.labels = 0
        self.span: Span | None = None

    def body(self, opening: Iterable[str]) -> str:
        self.lines += opening
        for index, param in enumerate(self.function.params):
            if param.dtype is i1:
                self.add(f"{{ .reg .b32 byte; ld.param.u8 byte, [param_{index}]; setp.ne.u32 $0, byte, 0; }}", param)
            else:
                kind = "u8" if param.dtype.bits == 8 else f"b{param.dtype.bits}"
                self.add(f"ld.param.{kind} $0, [param_{index}];", param)
        self.block(self.function.body)
        declarations = [f".reg {kind} {prefix}<{self.counts[bits] + 1}>;" for bits, (prefix, kind) in _CLASSES.items()]
        declarations += [f".reg .b32 %{name};" for name in self.variables]
        code = "\n".join(self.lines)
        return "\n".join([*declarations, *caching.policies_for(code), *self.constants, code, "ret;"])

    def fresh(self, bits: int) -> str:
        self.counts[bits] += 1
        return f"{_CLASSES[bits][0]}{self.counts[bits]}"

    def register(self, value: Value) -> str:
        name = self.names.get(value)
        if name is None:
            leader = self.coalescer.leader(value)
            name = self.names[value] = (
                self.fresh(register_bits(value.dtype)) if leader is value else self.register(leader)
            )
            if value.constant is not None:
                self.constants.append(f"{move(value.dtype)} {name}, {self.literal(value)};")
        return name

    def literal(self, value: Value) -> str:
        pattern = bit_pattern(value.constant, value.dtype)
        if value.dtype in (f32, f64):
            return f"0f{pattern:08X}" if value.dtype is f32 else f"0d{pattern:016X}"
        return str(value.constant if value.dtype.kind == "int" else pattern)

    def operand(self, value: Value) -> str:
        """A literal where arithmetic takes one."""
        return self.literal(value) if value.constant is not None and value.dtype.bits >= 32 else self.register(value)

    def add(self, text: str, *values: Value) -> None:
        self.lines.append(_template(text).format(*map(self.register, values)))

    def label(self) -> str:
        self.labels += 1
        return f"$L{self.labels}"

    def copy(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """All at once."""
        pairs = [(t, self.register(t), self.operand(s)) for t, s in zip(targets, sources, strict=False)]
        pairs = [(value, target, source) for value, target, source in pairs if target != source]
        overwritten, later = {target for _, target, _ in pairs}, []
        for value, target, source in pairs:
            if source in overwritten:
                kept = self.fresh(register_bits(value.dtype))
                self.lines.append(f"{move(value.dtype)} {kept}, {source};")
                source = kept
            later.append(f"{move(value.dtype)} {target}, {source};")
        self.lines += later

    def remark_on(self, values: Iterable[Value]) -> None:
        for value in values:
            if uniform := self.alike.get(value):
                self.lines.append(
                    f"// treadle: uniform {uniform.role} {uniform.copies} {value.dtype} {self.register(value)}"
                )

    def block(self, block: Block) -> None:
        if block is not self.function.body:
            self.remark_on(block.args)
        for op in block.ops[:-1]:
            if op.opcode == "const":
                continue
            span = op.span
            if span is not None and (self.span is None or span[:2] != self.span[:2]):
                self.span = span
                self.lines.append(
                    f".loc {self.files.setdefault(span.file, len(self.files) + 1)} {span.line} {span.column}"
                )
            if OPCODES[op.opcode].elementwise and op.opcode != "cast":
                self.arithmetic(op)
            else:
                getattr(self, f"print_{op.opcode}", self.print_scalar)(op)
            self.remark_on(op.results)

    def arithmetic(self, op: Op) -> None:
        text = scalar_text(op)
        names = map(self.register if text[0] == "{" else self.operand, op.operands)
        self.lines.append(_template(text).format(self.register(op.results[0]), *names))

    def print_scalar(self, op: Op) -> None:
        self.add(scalar_text(op), op.result, *op.operands)

    def print_native(self, op: Op) -> None:
        self.copy(op.results, op.operands[: op.attrs.get("tied", 0)])
        self.add(op.attrs["text"], *op.results, *op.operands)

    print_native_read = print_native_effect = print_native

    def guard(self, predicate: Value) -> str:
        return "" if predicate.constant else f"@{self.register(predicate)} "

    def access(self, op: Op, words: Sequence[Value]) -> tuple[str, str, str]:
        """The instruction's suffix, its address and its registers."""
        names = ", ".join(map(self.register, words))
        address = f"[{self.register(op.operands[_ADDRESSED[op.opcode]])}+{op.attrs.get('offset', 0)}]"
        return access_suffix(op, len(words), words[0].dtype.bits), address, f"{{{names}}}" if words[1:] else names

    def print_load_global(self, op: Op) -> None:
        suffix, address, words = self.access(op, op.results)
        if not op.operands[0].constant:
            self.copy(op.results, op.operands[2:])
        note = " // partial" if op.attrs.get("partial") else ""
        policy = caching.of_access(op.attrs).operand
        self.lines.append(f"{self.guard(op.operands[0])}ld{suffix} {words}, {address}{policy};{note}")

    def print_load_shared(self, op: Op) -> None:
        suffix, address, words = self.access(op, op.results)
        self.lines.append(f"ld{suffix} {words}, {address};")

    def print_store_global(self, op: Op) -> None:
        suffix, address, words = self.access(op, op.operands[2:])
        policy = caching.of_access(op.attrs).operand
        note = f" // store {op.attrs['store']}" if "store" in op.attrs else ""
        self.lines.append(f"{self.guard(op.operands[0])}st{suffix} {address}, {words}{policy};{note}")

    print_store_shared = print_store_global

    def print_add_shared(self, op: Op) -> None:
        self.add("@$0 red.shared.add.u32 [$1], $2;", *op.operands)

    def print_atomic_global(self, op: Op) -> None:
        self.add(atomic_text(op, self.capability), op.result, *op.operands)

    def print_get(self, op: Op) -> None:
        self.add(f"mov.b32 $0, %{op.attrs['variable']};", op.result)

    def print_set(self, op: Op) -> None:
        self.variables[op.attrs["variable"]] = None
        self.lines.append(f"mov.b32 %{op.attrs['variable']}, {self.operand(op.operands[0])};")

    def print_sync(self, op: Op) -> None:
        self.lines += [PROXY_FENCES[space] for space in op.attrs["fences"]]
        if op.attrs["threads"] == 32:
            self.print_warp_sync(op)
        else:
            self.lines.append(f"bar.sync {op.attrs['role'] + 1}, {op.attrs['threads']};")

    def print_warp_sync(self, op: Op) -> None:
        self.lines.append("bar.warp.sync -1;")

    def print_if(self, op: Op) -> None:
        (then, otherwise), skip, end = op.blocks, self.label(), self.label()
        self.lines.append(f"@!{self.register(op.operands[0])} bra {skip};")
        self.block(then)
        self.copy(op.results, then.yielded)
        self.lines += [f"bra {end};", f"{skip}:"]
        before = len(self.lines)
        self.block(otherwise)
        self.copy(op.results, otherwise.yielded)
        if len(self.lines) == before:
            del self.lines[-2]
        else:
            self.lines.append(f"{end}:")

    def print_for(self, op: Op) -> None:
        (body,), top, end, more = op.blocks, self.label(), self.label(), self.fresh(1)
        index, kind = self.register(body.args[0]), type_name(body.args[0].dtype)
        test = f"setp.lt.{kind} {more}, {index}, {self.operand(op.operands[1])};"
        self.copy(body.args, [op.operands[0], *op.operands[3:]])
        self.lines += [test, f"@!{more} bra {end};", f"{top}:"]
        if op.attrs.get("rolled"):
            self.lines.append('.pragma "nounroll";')
        if op.attrs.get("over_programs"):
            self.lines.append("// treadle: program")
        self.block(body)
        self.copy(body.args[1:], body.yielded)
        self.lines += [
            f"add.{kind} {index}, {index}, {self.operand(op.operands[2])};",
            test,
            f"@{more} bra {top};",
            f"{end}:",
        ]

    def print_while(self, op: Op) -> None:
        (test, body), top, end = op.blocks, self.label(), self.label()
        self.copy(op.results, op.operands)
        self.lines.append(f"{top}:")
        self.block(test)
        self.lines.append(f"@!{self.register(test.yielded[0])} bra {end};")
        self.block(body)
        self.copy(op.results, body.yielded)
        self.lines += [f"bra {top};", f"{end}:"]
