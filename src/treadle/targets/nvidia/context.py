"""Lowering to PTX: the state, and the answers to what the shared lowering asks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.abi.contract import TensorMapRecipe
from treadle.analysis.queries import behind
from treadle.errors import CompilationError, TreadleError
from treadle.hardware.machine import Machine
from treadle.ir import Attributes, DType, Op, Value
from treadle.ir.matrix import MatrixInstruction
from treadle.ir.types import bf16, e4m3, e5m2, f16, f32, f64, i1, i32, i64, u8, u32, u64
from treadle.layout.movement import Transfer
from treadle.lower.arithmetic import portable
from treadle.lower.bounded import split_constant
from treadle.lower.context import Lowering, Scheduled
from treadle.memory.ring_groups import parts_of
from treadle.targets.nvidia import libdevice, subnormals
from treadle.targets.nvidia.builder import PtxBuilder

SHARED_SYMBOL = "shared_memory"
_FROM_LIBRARY = {"log": "log", "log2": "log2", "sin": "sin", "cos": "cos", "erf": "erf", "rem": "fmod"}


def operand_type(dtype: DType) -> str:
    """As a matrix instruction names it."""
    return {"f32": "tf32", "i8": "s8", "i32": "s32"}.get(dtype.name, dtype.name)


def register_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def _is_negation(value: Value) -> bool:
    value = behind(value, "cast", "bitcast")
    op = value.made_by("sub", "mul")
    return op is not None and (op.operands[0].constant == 0 or op.operands[1].constant == value.dtype.wrap(-1))


def _before_widening(value: Value) -> Value | None:
    """The 32-bit integer that a signed 64-bit one was made from. It converts faster, to the same number."""
    widening = value.made_by("cast") if value.dtype is i64 else None
    return widening.operands[0] if widening and widening.operands[0].dtype in (i32, u32) else None


class PtxLowering(Lowering):
    builder: PtxBuilder
    tensor_base: Value  # the address of the block's tensor memory, if it has any

    def __init__(self, builder: PtxBuilder, machine: Machine, kernel: Scheduled) -> None:
        super().__init__(builder, machine, kernel)
        self.capability, options = builder.capability, kernel.options
        self.symbols: dict[str, None] = {}  # of the device library
        self.expansions: set[str] = set()  # their texts
        self.linkage = libdevice.Linkage(bool(options.enable_reflect_ftz), options.extern_libs)
        self.strings: dict[str, str] = {}  # constants in global memory, by their text
        self.tensor_maps: list[TensorMapRecipe] = []
        self.read_in_flight: dict[int, list[Value]] = {}  # the registers that a dot reads, by its id
        self.ring_parts = parts_of(kernel.function)
        self.ring_slots: dict[Op, Value] = {}  # that the first push or wait of each group has taken

    def uniform(self, value: Value) -> Value:
        builder = self.builder
        moved = builder.op("native_read", [value], [value.type], text="shfl.sync.idx.b32 $0, $1, 0, 31, -1;").result
        return builder.assume_bits(moved, builder.bits(value))

    def shuffle_word(self, word: Value, mask: int) -> Value:
        text = f"shfl.sync.bfly.b32 $0, $1, {mask}, 31, -1;"
        return self.builder.op("native_read", [word], [word.type], text=text).result

    def reduce_lanes(self, opcode: str, value: Value) -> Value | None:
        if value.dtype not in (i32, u32) or opcode not in ("add", "min", "max", "and", "or", "xor"):
            return None
        type = "b32" if opcode in ("and", "or", "xor") else operand_type(value.dtype)
        text = f"redux.sync.{opcode}.{type} $0, $1, -1;"
        return self.builder.op("native_read", [value], [value.type], text=text).result

    def shared_base(self) -> Value:
        return self.builder.assume_bits(self.builder.pure(f"mov.u32 $0, {SHARED_SYMBOL};", i32), 0x3FC00)

    def leader(self) -> Value:
        """True in one lane of the warp, always the same one."""
        if self.capability < 90:
            return self.is_first_copy((0,) * 5)
        return self.builder.op("native_read", [], [i1.scalar], text="elect.sync _|$0, -1;").result

    def fence(self, scope: str) -> None:
        self.builder.effect(f"fence.acq_rel.{scope};")

    def add_vector(self, wanted: Value, address: Value, values: list[Value], scope: str, unused: bool) -> list[Value]:
        dtype, words = values[0].dtype, self.builder.to_words(values)
        count = len(words)
        form = f"v{count}.f32" if dtype is f32 else f"noftz.v{count}.{dtype}x2"
        operation = f"relaxed.{scope}.global.add.{form}"
        if unused:
            self.builder.effect(f"red.{operation} [$0], {register_list(1, count)};", address, *words, when=wanted)
            return []
        cleared = "".join(f"mov.b32 ${index}, 0;\n" for index in range(count))
        olds, terms = register_list(0, count), register_list(count + 2, count)
        text = f"{cleared}@${count} atom.{operation} {olds}, [${count + 1}], {terms};"
        op = self.builder.op("native_effect", [wanted, address, *words], [u32.scalar] * count, text=text)
        return self.builder.from_words(op.results, dtype)

    def link(self, symbol: str, flush: bool = True) -> str:
        """Have the module declare what a function needs. Returns the text of one that is expanded in place."""
        try:
            text = libdevice.expansion(symbol, self.linkage if flush else self.linkage._replace(flush=False)).text
        except TreadleError as error:
            raise CompilationError(str(error), self.builder.span) from None
        self.symbols[symbol] = None
        self.expansions.add(text)
        return text

    def compute(self, opcode: str, operands: Sequence[Value], dtype: DType, attrs: Attributes) -> Value:
        builder, source = self.builder, operands[0].dtype if operands else dtype
        if opcode == "extern":
            return builder.pure(self.link(attrs["symbol"]), dtype, *operands)
        if opcode == "cast":
            return self._cast(operands[0], dtype, attrs)
        if opcode in ("min", "max") and dtype in (i32, u32) and any(map(_is_negation, operands)):
            # ptxas 12.8 to 13.3 drop a negation when they fuse two of these into one instruction with three inputs.
            first = builder.emit("lt" if opcode == "min" else "gt", *operands)
            return builder.emit("select", first, *operands)
        if opcode in ("select", "bitcast", "abs") or not source.is_float or source.bits == 8:
            return portable(self, opcode, operands, dtype, attrs)
        if source.bits > 16:
            return self._of_wide_floats(opcode, operands, dtype, attrs)
        if opcode == "fma" or (opcode in ("add", "sub", "mul") and builder.has_arithmetic(source)):
            return builder.emit(opcode, *operands)
        widened = [builder.cast(value, f32) for value in operands]
        return builder.cast(self.compute(opcode, widened, dtype if dtype is i1 else f32, attrs), dtype)

    def _of_wide_floats(self, opcode: str, operands: Sequence[Value], dtype: DType, attrs: Attributes) -> Value:
        builder, source = self.builder, operands[0].dtype
        if opcode in _FROM_LIBRARY or (source is f64 and opcode in ("exp", "exp2", "rsqrt")):
            name = _FROM_LIBRARY.get(opcode, opcode)
            # Triton's `%` is not libdevice's, and keeps subnormal numbers.
            text = self.link(f"__nv_{name}f" if source is f32 else f"__nv_{name}", flush=opcode != "rem")
            return builder.pure(text, dtype, *operands)
        if source is f32 and (instruction := subnormals.instruction_for(opcode, attrs, self.linkage.flush)):
            if opcode == "exp":
                operands = [builder.apply("mul", operands[0], math.log2(math.e))]
            names = ", ".join(f"${index}" for index in range(len(operands) + 1))
            return builder.pure(f"{instruction} {names};", dtype, *operands)
        if opcode == "div" and source is f32 and operands[1].constant is None:
            return self._divide(*operands)
        if opcode in ("min_nan", "max_nan") and source is f64:
            unordered = builder.emit("or", *(builder.emit("ne", value, value) for value in operands))
            return builder.emit("select", unordered, builder.const(math.nan, f64), builder.emit(opcode[:3], *operands))
        return portable(self, opcode, operands, dtype, attrs)

    def _divide(self, dividend: Value, divisor: Value) -> Value:
        """The steps of `div.full`, spelt out so that the elements of a row share those on its one divisor."""
        builder, size = self.builder, self.builder.emit("abs", divisor)
        is_subnormal = builder.apply("lt", size, 2.0**-126)
        scale = builder.emit("select", is_subnormal, builder.const(2.0**24, f32), builder.const(1, f32))
        scale = builder.emit("select", builder.apply("gt", size, 2.0**126), builder.const(0.25, f32), scale)
        inverse = builder.pure("rcp.approx.ftz.f32 $0, $1;", f32, builder.emit("mul", divisor, scale))
        return builder.emit("mul", builder.emit("mul", dividend, scale), inverse)

    def _cast(self, value: Value, dtype: DType, attrs: Attributes) -> Value:
        builder, source = self.builder, value.dtype
        how: Attributes = {"rounding": "rtz"} if attrs.get("rounding") == "rtz" else {}
        if source is dtype:
            return value
        if source.bits == 64 and dtype.is_float and (narrow := _before_widening(value)):
            return self._cast(narrow, dtype, attrs)
        if self.capability >= 89 and source in (e4m3, e5m2):
            return self._cast(builder.cast(value, f16), dtype, attrs)
        if self.capability >= 89 and dtype in (e4m3, e5m2) and not how and source is not i1:
            return builder.cast(self._cast(value, f32, {}), dtype)
        direct = f32 in (source, dtype) or (dtype is bf16 and source.bits >= 32 and self.capability >= 90)
        if bf16 in (source, dtype) and not direct and source.bits > 8:
            return self._cast(self._cast(value, f32, how), dtype, attrs)
        return portable(self, "cast", [value], dtype, how)

    def multiply(self, instruction: MatrixInstruction, a: list[Value], b: list[Value], c: list[Value]) -> list[Value]:
        builder = self.builder
        if instruction.m == 1:
            return [builder.pure("dp4a.s32.s32 $0, $1, $2, $3;", i32, builder.pack(a), builder.pack(b), *c)]
        if instruction.swapped:
            return self.multiply(instruction.transposed(), b, a, c)
        left, right = (part if instruction.result is f64 else builder.to_words(part) for part in (a, b))
        result = "f32" if instruction.result is f32 else operand_type(instruction.result)
        types = f"{result}.{operand_type(a[0].dtype)}.{operand_type(b[0].dtype)}.{result}"
        counts = [len(c), len(left), len(right), len(c)]
        lists = ", ".join(register_list(sum(counts[:index]), count) for index, count in enumerate(counts))
        text = f"mma.sync.aligned.m{instruction.m}n{instruction.n}k{instruction.k}.row.col.{types} {lists};"
        return builder.op("native_read", [*left, *right, *c], [value.type for value in c], text=text).results

    def multiply_scaled(
        self, instruction: MatrixInstruction, a: list[Value], b: list[Value], c: list[Value], scales: list[Value]
    ) -> list[Value]:
        builder, count = self.builder, len(scales) // 2
        if a[0].dtype is u8:
            form = f"m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::{count}X.f32.e2m1.e2m1"
        else:
            form = f"m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.{a[0].dtype}.{b[0].dtype}"
        scale_type = "ue8m0" if instruction.scale_type is u8 else "ue4m3"
        lists = ", ".join(register_list(first, length) for first, length in ((0, 4), (4, 4), (8, 2), (10, 4)))
        text = f"mma.sync.aligned.{form}.f32.{scale_type} {lists}, $14, {{0, 0}}, $15, {{0, 0}};"
        words = [builder.cast(builder.pack(part), u32) for part in (scales[:count], scales[count:])]
        operands = [*builder.to_words(a), *builder.to_words(b), *c, *words]
        return builder.op("native_read", operands, [value.type for value in c], text=text).results

    def move_matrices(self, transfer: Transfer, address: Value, words: Sequence[Value] = ()) -> list[Value]:
        count, (base, offset) = 1 << len(transfer.rows) - 3, split_constant(address)
        form = f"matrix.sync.aligned.m8n8.x{count}{'.trans' if transfer.transposed else ''}.shared.b16"
        if words:
            self.builder.effect(f"st{form} [${count}+{offset}], {register_list(0, count)};", *words, base)
            return []
        text = f"ld{form} {register_list(0, count)}, [${count}+{offset}];"
        return self.builder.op("native_read", [base], [u32.scalar] * count, text=text).results

    def string(self, text: str) -> Value:
        name = self.strings.setdefault(text, f"text_{len(self.strings)}")
        return self.builder.pure(f"cvta.global.u64 $0, {name};", u64)
