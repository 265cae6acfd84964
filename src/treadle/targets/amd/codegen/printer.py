"""Prints thread IR as an LLVM function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby

from treadle.ir import Block, Function, Op, Span, Value
from treadle.ir.records import VECTOR_BYTES
from treadle.ir.types import f16, f32, i1
from treadle.lower.bounded import split_constant
from treadle.lower.uniformity import Uniform
from treadle.targets.amd.codegen import caching, hazards, instructions
from treadle.targets.amd.codegen.builder import BUFFER_BIAS, OUT_OF_RANGE
from treadle.targets.amd.codegen.emitter import Emitter, bits_of, quoted, vector_of
from treadle.targets.amd.codegen.instructions import CONSTANT_POINTER, SCOPES, call, type_of

_GLOBAL, _LDS, _DESCRIPTOR = (f"ptr addrspace({space})" for space in (1, 3, 8))
_RAW_BUFFER = 0x27000  # a descriptor's last word: 32-bit data, no swizzle
_UNTIL_LDS_IS_DONE = 0xC07F  # lgkmcnt(0), and the other counters at their greatest
_PARTIAL = 1  # the discriminator of accesses that take bytes beside the wanted ones, which the simulator must allow
_FIRST_UNIFORM = 1 << 19  # from here on, it says which threads must agree, above a bit that is set for a float
_FIRST_STORE = 1 << 20  # from here on, a discriminator tells the simulator which instructions make up one store
_TRANSPOSING_READS = {  # by the bytes of an element
    1: ("<2 x i32>", "amdgcn.ds.read.tr8.b64.v2i32"),
    2: ("<4 x i16>", "amdgcn.ds.read.tr16.b64.v4i16"),
}
_MODULE_FLAGS = {"Debug Info Version": 3, "Dwarf Version": 4, "amdhsa_code_object_version": 500}
_STORES = ("store_global", "store_shared", "add_shared")
_Incoming = tuple[str, list[str]]  # a block's label, and what it passes on


def _bundles(values: Sequence[Value]) -> list[slice]:
    """Runs of `values` that are all the results of one instruction. They cross blocks as one vector, without copies."""
    found, start = [], 0
    while start < len(values):
        op = values[start].op
        length = 1
        if op and not op.blocks and list(values[start : start + len(op.results)]) == op.results:
            length = len(op.results)
        found.append(slice(start, start + length))
        start += length
    return found


def _store_predicate(op: Op) -> Value | None:
    return op.operands[0] if op.opcode in _STORES else None


def _screen(op: Op) -> str | None:
    """An intrinsic that hides where the first operand comes from, if LLVM 22 could lose a zero's sign by seeing it."""
    if op.opcode == "sub" and repr(op.operands[0].constant) == "0.0":  # its users would take it as a negation
        return "arithmetic.fence"
    if op.opcode == "cast" and op.operands[0].dtype is f32 and op.result.dtype is f16:
        # A product and its cast would become a `v_fma_mix` that adds +0. LLVM refuses a fence on a float that it
        # computes alike for all lanes; this costs no instruction after arithmetic, and the cast does as much anyway.
        return "canonicalize"
    return None


class Printer(Emitter):
    """An op is printed by the method `print_<opcode>`, or else by `print_scalar`."""

    def __init__(
        self, function: Function, chip: str, alike: Mapping[Value, Uniform], accumulator_file: bool = False
    ) -> None:
        super().__init__()
        self.accumulator_file = accumulator_file
        self.function, self.chip, self.alike = function, chip, alike
        self.descriptors: dict[int, str] = {}
        self.span = function.span or Span("", 0)
        file = self.file(self.span)
        self.unit = self.node(
            f"distinct !DICompileUnit(language: DW_LANG_C, file: {file}, emissionKind: LineTablesOnly)"
        )
        self.scope = self.node(
            f"distinct !DISubprogram(name: {quoted(function.name)}, file: {file}, line: {self.span.line}, "
            f"type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition, unit: {self.unit})"
        )
        self._locations: dict[tuple[Span | None, int], str] = {}
        self.has_copies = any(op.opcode == "copy_global" for op in function.walk())
        self.inline_assembly: dict[int, Op] = {}  # by the discriminators that mark them

    def module(
        self, buffers: Sequence[int], attributes: Sequence[str], declarations: Sequence[str], formats: Mapping[str, int]
    ) -> str:
        """`buffers` are the positions of the parameters that need a descriptor. `formats` are those of `printf`."""
        self.start("entry")
        self.locate(None)
        params = [self._parameter(value, f"%p{index}") for index, value in enumerate(self.function.params)]
        for position in buffers:
            self.descriptors[position] = self._descriptor(self.function.params[position])
        self.block(self.function.body)
        self.do("ret void")
        flags = [self.node(f'!{{i32 1, !"{name}", i32 {number}}}') for name, number in _MODULE_FLAGS.items()]
        printed = [self.node(f"!{{!{quoted(f'0:0:{key:x},{form}')}}}") for form, key in formats.items()]
        lines = [
            'target triple = "amdgcn-amd-amdhsa"',
            *declarations,
            f"define amdgpu_kernel void @{quoted(self.function.name)}({', '.join(params)}) #0 !dbg {self.scope} {{",
            *self.lines,
            "}",
            f"attributes #0 = {{ {' '.join(attributes)} }}",
            f"!llvm.dbg.cu = !{{{self.unit}}}",
            f"!llvm.module.flags = !{{{', '.join(flags)}}}",
            *([f"!llvm.printf.fmts = !{{{', '.join(printed)}}}"] if printed else []),
            *(f"{name} = {text}" for text, name in self.metadata.items()),
        ]
        return "\n".join(lines) + "\n"

    def _descriptor(self, pointer: Value, length: int | str = OUT_OF_RANGE) -> str:
        # Safe because a descriptor's start need not be mapped: only the sum with an offset in range is accessed.
        address = self.let(f"sub i64 {self.name(pointer)}, {BUFFER_BIAS}")
        start = self.let(f"inttoptr i64 {address} to {_GLOBAL}")
        fields = f"{_GLOBAL} {start}", "i16 0", f"i64 {length}", f"i32 {_RAW_BUFFER}"
        return self.let(call(_DESCRIPTOR, "amdgcn.make.buffer.rsrc", *fields))

    def _parameter(self, value: Value, name: str) -> str:
        if value.dtype.pointee:
            self.names[value] = self.let(f"ptrtoint {_GLOBAL} {name} to i64")
            return f"{_GLOBAL} {name}"
        if value.dtype is i1:
            self.names[value] = self.let(f"icmp ne i8 {name}, 0")
            return f"i8 {name}"
        self.names[value] = name
        return self.typed(value)

    def locate(self, span: Span | None, discriminator: int = 0) -> None:
        """The discriminator is printed in the assembly's `.loc`, so it can mark the instructions that follow."""
        if (span, discriminator) not in self._locations:
            at = span or self.span
            fields = f"scope: {self.scope}, file: {self.file(at)}, discriminator: {discriminator}"
            scope = self.node(f"!DILexicalBlockFile({fields})")
            place = self.node(f"!DILocation(line: {at.line}, column: {min(at.column, 65535)}, scope: {scope})")
            self._locations[span, discriminator] = f", !dbg {place}"
        self.location = self._locations[span, discriminator]

    def block(self, block: Block) -> None:
        """Neighbouring stores with one predicate share a branch."""
        ops = (op for op in block.ops[:-1] if op.opcode != "const")
        for predicate, neighbours in groupby(ops, _store_predicate):
            if predicate is None:
                self.ops(list(neighbours))
            else:
                self.guarded(predicate, partial(self.ops, list(neighbours)))

    def ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.locate(op.span, self._discriminator(op))
            print_op = getattr(self, f"print_{op.opcode}", self.print_scalar)
            print_op(op)

    def _discriminator(self, op: Op) -> int:
        """What the simulator is told about `op`. Unlike a debugger's variable, this changes none of LLVM's choices."""
        in_word = op.opcode == "atomic_global" and op.result.dtype.bits < 32  # LLVM swaps the word around it
        if in_word or op.attrs.get("partial"):
            return _PARTIAL
        if "store" in op.attrs:
            return _FIRST_STORE + int(op.attrs["store"])
        if op.attrs.get("uniform"):
            return _FIRST_UNIFORM
        if op.opcode in ("select", "add", "fma") and (uniform := self.alike.get(op.result)):
            dtype = op.result.dtype
            is_one_instruction = dtype is f32 or (op.opcode == "select" and dtype.bits == 32)
            if uniform.role == "reduction" and is_one_instruction:
                return _FIRST_UNIFORM + 2 * uniform.copies + int(dtype.is_float)
        return 0

    def guarded(self, predicate: Value, action: Callable[[], str | None], type: str = "", otherwise: str = "") -> str:
        """Run `action` in the lanes where `predicate` holds. With a `type`, gives its result, or else `otherwise`."""
        if predicate.constant:
            return action() or ""
        before, then, end = self.label, self.fresh("masked"), self.fresh("unmasked")
        self.do(f"br i1 {self.name(predicate)}, label %{then}, label %{end}")
        self.start(then)
        result = action()
        self.do(f"br label %{end}")
        self.start(end)
        if not type:
            return ""
        return self.let(f"phi {type} [{result}, %{then}], [{otherwise}, %{before}]")

    # Arithmetic.

    def print_scalar(self, op: Op) -> None:
        operands = list(op.operands)
        if screen := _screen(op):
            hidden = self.let(call(type_of(operands[0].dtype), screen, self.typed(operands[0])))
            operands[0] = Value(operands[0].type)
            self.names[operands[0]] = hidden
        text = self.filled(instructions.scalar_text(op), operands)
        self.names[op.result] = self.let(text)

    def print_pack(self, op: Op) -> None:
        self.names[op.result] = self.gather(op.operands, type_of(op.result.dtype))

    def print_unpack(self, op: Op) -> None:
        count = op.operands[0].dtype.bits // op.result.dtype.bits
        vector = vector_of([op.result] * count)
        whole = self.gather(op.operands, vector)
        self.names[op.result] = self.let(f"extractelement {vector} {whole}, i32 {op.attrs['index']}")

    def print_mulhi(self, op: Op) -> None:
        narrow, wide = type_of(op.result.dtype), f"i{2 * op.result.dtype.bits}"
        a, b = (self.let(f"zext {narrow} {self.name(value)} to {wide}") for value in op.operands)
        product = self.let(f"mul {wide} {a}, {b}")
        high = self.let(f"lshr {wide} {product}, {op.result.dtype.bits}")
        self.names[op.result] = self.let(f"trunc {wide} {high} to {narrow}")

    def print_funnel(self, op: Op) -> None:
        low, high, bits = (f"i32 {self.name(value)}" for value in op.operands)
        self.names[op.result] = self.let(call("i32", "fshr", high, low, bits))

    def print_num_programs(self, op: Op) -> None:
        # Safe because HIP fills in the hidden arguments that the metadata lists, and this op makes LLVM list them.
        hidden = self.let(call(CONSTANT_POINTER, "amdgcn.implicitarg.ptr"))  # they start with the grid
        address = self.let(f"getelementptr i32, {CONSTANT_POINTER} {hidden}, i32 {op.attrs['axis']}")
        self.names[op.result] = self.let(f"load i32, {CONSTANT_POINTER} {address}, align 4")

    def print_native(self, op: Op) -> None:
        if "hold" in op.attrs:
            self.hold(op.operands)
        elif "wait" in op.attrs:
            self._delay(op)
        elif "assembly" in op.attrs:
            self._leave_room(op)
        else:
            text = self.filled(op.attrs["text"], op.operands)
            if op.results:
                name = self.let(text)
                self.scatter(name, op.attrs["gives"], op.results)
            else:
                self.do(text)

    print_native_read = print_native_effect = print_native

    def _delay(self, op: Op) -> None:
        """The results are the operands, {wait} wait states later. Empty statements tie them to both ends of that."""
        type = vector_of(op.operands)

        def tied(name: str) -> str:
            return self.let(f'call {type} asm sideeffect "", "=v,0"({type} {name})')

        before = tied(self.gather(op.operands, type))
        for operand in hazards.nop_operands(op.attrs["wait"]):
            self.do(call("void", "amdgcn.s.nop", f"i16 {operand}"))
        after = tied(before)
        self.scatter(after, type, op.results)

    def _leave_room(self, op: Op) -> None:
        """An empty statement for inline assembly. Its number is an operand too, so that LLVM merges no two."""
        number = _PARTIAL + 1 + len(self.inline_assembly)
        self.inline_assembly[number] = op
        constraints = quoted(",".join([*op.attrs["operand_registers"], "i", *op.attrs["clobbers"]]))
        arguments = ", ".join([*map(self.typed, op.operands), f"i32 {number}"])
        fields = ", ".join(type_of(value.dtype) for value in op.results)
        gives = f"{{{fields}}}" if len(op.results) > 1 else fields
        self.locate(op.span, number)
        whole = self.let(f'call {gives} asm sideeffect "", {constraints}({arguments}) convergent')
        for at, value in enumerate(op.results):
            self.names[value] = self.let(f"extractvalue {gives} {whole}, {at}") if len(op.results) > 1 else whole

    # Memory.

    def pointer(self, address: Value, space: str) -> str:
        base, offset = split_constant(address)
        kind = type_of(address.dtype)
        pointer = self.let(f"inttoptr {kind} {self.name(base)} to {space}")
        if offset:
            pointer = self.let(f"getelementptr i8, {space} {pointer}, {kind} {offset}")
        return f"{space} {pointer}"

    def _access(self, op: Op, operand: str, type: str, address: Value, space: str) -> str:
        """A load's or a store's text after its opcode. `operand` is the type to load, or the value to store."""
        volatile = "volatile " if caching.is_coherent(op) else ""
        streaming = f", !nontemporal {self.node('!{i32 1}')}" if caching.is_streaming(op) else ""
        pointer = self.pointer(address, space)
        apart = self._apart_from_copies() if space == _LDS else ""
        return f"{volatile}{operand}, {pointer}, align {bits_of(type) // 8}{streaming}{apart}"

    def _alias_scope(self, name: str) -> str:
        domain = self.node('!{!"LDS"}')
        scope = self.node(f'!{{!"{name}", {domain}}}')
        return self.node(f"!{{{scope}}}")

    def _apart_from_copies(self) -> str:
        """Else LLVM waits for all copies before each access to the LDS."""
        # Safe because a wait and a barrier stand between any copy and an access that could meet it.
        if not self.has_copies:
            return ""
        return f", !alias.scope {self._alias_scope('accesses')}, !noalias {self._alias_scope('copies')}"

    def _load(self, op: Op, address: Value, space: str) -> str:
        type = vector_of(op.results)
        return self.let(f"load {self._access(op, type, type, address, space)}")

    def _buffer(self, op: Op) -> tuple[str, ...]:
        descriptor, offset = self.descriptors[op.attrs["base"]], self.name(op.operands[1])
        return f"{_DESCRIPTOR} {descriptor}", f"i32 {offset}", "i32 0", f"i32 {caching.buffer_bits(op, self.chip)}"

    def print_load_global(self, op: Op) -> None:
        type = vector_of(op.results)
        wanted, address, *other = op.operands
        if "base" in op.attrs:
            if caching.is_coherent(op):  # LLVM ignores the bits, and would move the load out of a loop that polls
                self.hold([])
            name = self.let(call(type, "amdgcn.raw.ptr.buffer.load", *self._buffer(op)))
        else:
            otherwise = self.gather(other, type)
            name = self.guarded(wanted, lambda: self._load(op, address, _GLOBAL), type, otherwise)
        self.scatter(name, type, op.results)

    def print_copy_global(self, op: Op) -> None:
        _, offset, scalar_offset, bits = self._buffer(op)
        length = self.let(f"zext {self.typed(op.operands[2])} to i64")
        descriptor = f"{_DESCRIPTOR} {self._descriptor(self.function.params[op.attrs['base']], length)}"
        target = self.pointer(op.operands[0], _LDS)
        arguments = descriptor, target, f"i32 {VECTOR_BYTES}", offset, scalar_offset, "i32 0", bits
        self.do(
            f"{call('void', 'amdgcn.raw.ptr.buffer.load.lds', *arguments)}, !alias.scope {self._alias_scope('copies')}"
        )

    def print_load_shared(self, op: Op) -> None:
        type = vector_of(op.results)
        if "transposes" in op.attrs:
            type, function = _TRANSPOSING_READS[op.attrs["transposes"]]
            name = self.let(call(type, function, self.pointer(op.operands[0], _LDS)) + self._apart_from_copies())
        else:
            name = self._load(op, op.operands[0], _LDS)
        self.scatter(name, type, op.results)

    def print_store_global(self, op: Op, space: str = _GLOBAL) -> None:
        _, address, *values = op.operands
        type = vector_of(values)
        words = f"{type} {self.gather(values, type)}"
        if "base" in op.attrs:
            self.do(call("void", "amdgcn.raw.ptr.buffer.store", words, *self._buffer(op)))
        else:
            self.do(f"store {self._access(op, words, type, address, space)}")

    def print_store_shared(self, op: Op) -> None:
        self.print_store_global(op, _LDS)

    def print_add_shared(self, op: Op) -> None:
        pointer, addend = self.pointer(op.operands[1], _LDS), self.name(op.operands[2])
        self.let(f"atomicrmw add {pointer}, i32 {addend} {SCOPES['cta']} monotonic")

    def print_atomic_global(self, op: Op) -> None:
        operation, type = instructions.atomic_operation(op)
        ordering = instructions.atomic_ordering(op)

        def action() -> str:
            pointer = self.pointer(op.operands[1], _GLOBAL)
            values = ", ".join(f"{type} {self.gather([value], type)}" for value in op.operands[2:])
            if op.attrs["kind"] == "cas":
                failing = "acquire" if "acq" in ordering else "monotonic"
                outcome = self.let(f"cmpxchg {pointer}, {values} {ordering} {failing}")
                return self.let(f"extractvalue {{{type}, i1}} {outcome}, 0")
            # Nothing is promised about the memory, so LLVM makes a loop of compare-and-swap where the chip's own
            # instruction would miss the host's memory, or flush subnormal numbers.
            return self.let(f"atomicrmw {operation} {pointer}, {values} {ordering}")

        old = self.guarded(op.operands[0], action, type, "zeroinitializer")
        self.scatter(old, type, op.results)

    def _barrier(self, scope: str, barrier: str) -> None:
        if self.has_copies:  # a fence would wait for those
            self.hold([])
            self.do(call("void", barrier))
        else:
            for text in (f"fence {scope} release", call("void", barrier), f"fence {scope} acquire"):
                self.do(text)
        self.hold([])

    def hold(self, values: Sequence[Value]) -> None:
        """LLVM sinks loads into the later block that uses them, even past a fence; but not past what may store.

        Nor does it sink `values` past this use of them.
        """
        arguments = ", ".join(map(self.typed, values))
        constraints = "v," * len(values) + "~{memory}"
        self.do(f'call void asm sideeffect "", "{constraints}"({arguments})')

    def print_sync(self, op: Op) -> None:
        # LLVM drops the fence's own wait if the accesses that it is for come round a loop. So we write it.
        # Safe because it covers the LDS and scalar loads, and a block's waves share one vector cache, which
        # keeps their global accesses in order; Triton's barrier is the same. The simulator checks every wait count.
        self.do(call("void", "amdgcn.s.waitcnt", f"i32 {_UNTIL_LDS_IS_DONE}"))
        self._barrier(SCOPES["cta"], "amdgcn.s.barrier")

    def print_warp_sync(self, op: Op) -> None:
        # Safe because the LDS serves one wave's accesses in order, so only LLVM must be kept from moving them.
        self._barrier('syncscope("wavefront")', "amdgcn.wave.barrier")

    # Control flow.

    def _leave(self, values: Sequence[Value], bundles: Sequence[slice], target: str, condition: str = "") -> _Incoming:
        names = [self.gather(values[part], vector_of(values[part])) for part in bundles]
        self.do(f"br {condition}label %{target}")
        return self.label, names

    def _join(self, label: str, values: Sequence[Value], bundles: Sequence[slice]) -> Callable[..., None]:
        """Start a block that defines `values`. The returned function takes the edges, once they are all known."""
        self.start(label)
        first = len(self.lines)
        names = [self.fresh() for _ in bundles]
        self.lines += names  # these lines hold the places of the phis
        for name, part in zip(names, bundles, strict=True):
            self.scatter(name, vector_of(values[part]), values[part])

        def connect(*edges: _Incoming) -> None:
            for index, (name, part) in enumerate(zip(names, bundles, strict=True)):
                sources = ", ".join(f"[{passed[index]}, %{block}]" for block, passed in edges)
                self.lines[first + index] = f"  {name} = phi {vector_of(values[part])} {sources}"

        return connect

    def print_if(self, op: Op) -> None:
        labels = self.fresh("then"), self.fresh("else")
        end = self.fresh("joined")
        edges = []
        bundles = _bundles(op.blocks[0].yielded)
        self.do(f"br i1 {self.name(op.operands[0])}, label %{labels[0]}, label %{labels[1]}")
        for label, block in zip(labels, op.blocks, strict=True):
            self.start(label)
            self.block(block)
            edges.append(self._leave(block.yielded, bundles, end))
        connect_end = self._join(end, op.results, bundles)
        connect_end(*edges)

    def print_for(self, op: Op) -> None:
        """The test comes last, and once before the first trip."""
        (body,) = op.blocks
        lower, upper, step, *initial = op.operands
        top = op.attrs.get("label") or self.fresh("for")
        end = self.fresh("done")
        kind, counter = type_of(lower.dtype), Value(lower.type)
        bundles = _bundles([counter, *body.yielded])

        def leave(values: Sequence[Value]) -> _Incoming:
            below = "slt" if lower.dtype.kind == "int" else "ult"
            test = self.let(f"icmp {below} {self.typed(values[0])}, {self.name(upper)}")
            return self._leave(values, bundles, end, f"i1 {test}, label %{top}, ")

        accumulators = self._accumulators(op)
        for part in accumulators:
            tied = [Value(value.type) for value in initial[part]]
            self._tie_to_accumulator_file(initial[part], tied)
            initial[part] = tied
        entry = leave([lower, *initial])
        connect_top = self._join(top, body.args, bundles)
        self.block(body)
        self.locate(op.span)
        self.names[counter] = self.let(f"add {kind} {self.name(body.args[0])}, {self.name(step)}")
        back = leave([counter, *body.yielded])
        connect_top(entry, back)
        connect_end = self._join(end, [counter, *op.results], bundles)
        connect_end(entry, back)
        for part in accumulators:
            for value in op.results[part]:  # one by one, so that each can leave just before its use
                self._tie_to_accumulator_file([value], [value])

    def _accumulators(self, op: Op) -> list[slice]:
        """Of a loop, the runs of carried values that belong in the accumulator file, since only MFMAs take them."""
        if op.opcode != "for" or not self.accumulator_file:
            return []
        (body,) = op.blocks
        carried, following = body.args[1:], body.yielded
        taken_otherwise = {value for inner in body.walk() if "mfma" not in inner.attrs for value in inner.operands}
        sums = (part for part in _bundles(following) if (last := following[part.start].op) and "mfma" in last.attrs)
        return [part for part in sums if taken_otherwise.isdisjoint(carried[part])]

    def _tie_to_accumulator_file(self, values: Sequence[Value], results: Sequence[Value]) -> None:
        """Else LLVM copies a loop's sums to vector registers in each trip, in case it is the last, and spills them."""
        type = vector_of(values)
        tied = self.let(f'call {type} asm "", "=a,0"({type} {self.gather(values, type)})')
        self.scatter(tied, type, results)

    def print_while(self, op: Op) -> None:
        test, body = op.blocks
        top, more, end = self.fresh("while"), self.fresh("more"), self.fresh("done")
        bundles = _bundles(body.yielded)
        entry = self._leave(op.operands, bundles, top)
        connect_top = self._join(top, test.args, bundles)
        for values in (body.args, op.results):
            self.names.update(zip(values, map(self.name, test.args), strict=True))
        self.block(test)
        self.do(f"br i1 {self.name(test.yielded[0])}, label %{more}, label %{end}")
        self.start(more)
        self.block(body)
        back = self._leave(body.yielded, bundles, top)
        connect_top(entry, back)
        self.start(end)
