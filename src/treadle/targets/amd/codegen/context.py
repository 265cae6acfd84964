"""Lowering for CDNA: the answers to what the shared lowering asks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.hardware.amd import OWN_FP8
from treadle.ir import Attributes, DType, Op, Space, Value
from treadle.ir.matrix import MatrixInstruction
from treadle.ir.types import bf16, e4m3, e5m2, f16, f32, f64, i1, i8, i32, integer, u8, u32
from treadle.lower.arithmetic import MINIFLOATS, portable
from treadle.lower.context import Lowering
from treadle.targets.amd.codegen import elementary, fp8, library
from treadle.targets.amd.codegen.builder import AmdBuilder
from treadle.targets.amd.codegen.elementary import Number
from treadle.targets.amd.codegen.instructions import SCOPES, call, hole, type_of, wait_for_loads

_QUIET_NAN = 0x7FC00000  # as f32
_WIDE_FORMATS = {e4m3: 0, e5m2: 1, u8: 4}  # as `f8f6f4` MFMAs number them; a u8 holds two e2m1
_PACKED_DOTS = {f16: ("fdot2", "<2 x half>"), bf16: ("fdot2.f32.bf16", "<2 x bfloat>"), i8: ("sdot4", "i32")}
# Selectors of `v_perm`, which move bytes 0 and 1, or 2 and 3, each to the top of a half, above zeros.
_BYTES_TO_HALVES = (0x010C000C, 0x030C020C)
# The controls that, one after the other, fetch from the lane whose number differs by the key.
_DPP = {1: (0xB1,), 2: (0x4E,), 4: (0x141, 0x1B), 8: (0x128,)}


class _Scale(NamedTuple):
    word: Value
    byte: int


class AmdLowering(Lowering):
    builder: AmdBuilder

    def begin(self) -> None:
        self.formats: dict[str, int] = {}  # of `printf`, with their keys
        # Then whatever reuses a copy's buffer can come after it. A loop's own copies have their waits.
        self.barriers_wait_for_copies = bool(self.plan.direct_loads)
        self.copies: dict[Op, int] = {}  # how many instructions each direct load has become
        self.copy_waits: dict[Op, Op] = {}  # the instruction of each wait for one

    def wait_for_copies(self) -> Op:
        return self.builder.op("native_effect", [], [], text=wait_for_loads(0))

    def sync(self, fences: tuple[Space, ...] = ()) -> None:
        if self.barriers_wait_for_copies:
            self.wait_for_copies()
        super().sync(fences)

    def uniform(self, value: Value) -> Value:
        return self.first_lane(value, uniform=True)

    def first_lane(self, value: Value, uniform: bool = False) -> Value:
        builder = self.builder
        # Safe because it is asked for a wave's own number, and for an operand whose author wrote the constraint `s`.
        text = call("i32", "amdgcn.readfirstlane", "{i32}")
        first = builder.op("native_read", [value], [value.type], gives="i32", text=text, uniform=uniform)
        builder.uniform.add(first.result)
        return builder.assume_bits(first.result, builder.bits(value))

    def shared_base(self) -> Value:
        # Safe because the LDS is all dynamic: `AmdModule` refuses code for which LLVM has taken any.
        return self.builder.index(0)

    def fence(self, scope: str) -> None:
        self.builder.op("native_effect", [], [], text=f"fence {SCOPES[scope]} acq_rel")

    def compute(self, opcode: str, operands: Sequence[Value], dtype: DType, attrs: Attributes) -> Value:
        builder = self.builder
        source = operands[0].dtype if operands else dtype
        if "symbol" in attrs:
            return library.extern(builder, attrs["symbol"], operands, dtype)
        if opcode == "cast":
            return self._cast(operands[0], dtype, attrs.get("rounding") == "rtz")
        if opcode == "fma" and source.is_integer:
            product = self.compute("mul", operands[:2], dtype, {})
            return self.compute("add", [product, operands[2]], dtype, {})
        if opcode in ("div", "rem") and source.kind == "int" and not any(map(builder.is_nonnegative, operands)):
            return self._divide_signed(opcode, *operands)
        if opcode in ("select", "bitcast", "abs") or not source.is_float or source.bits == 8:
            return portable(self, opcode, operands, dtype, attrs)
        return self._compute_floats(opcode, operands, dtype, attrs)

    def _divide_signed(self, opcode: str, dividend: Value, divisor: Value) -> Value:
        """LLVM divides in as few bits as the operands have, so -32768 // -1 would overflow even in an i64."""
        builder, dtype = self.builder, dividend.dtype
        negates = self.compute("eq", [divisor, builder.const(-1, dtype)], i1, {})
        harmless = builder.emit("select", negates, builder.const(1, dtype), divisor)
        result = portable(self, opcode, [dividend, harmless], dtype, {})
        if opcode == "rem":
            return result
        return builder.emit(
            "select", negates, self.compute("sub", [builder.const(0, dtype), result], dtype, {}), result
        )

    def _compute_floats(self, opcode: str, operands: Sequence[Value], dtype: DType, attrs: Attributes) -> Value:
        builder, source = self.builder, operands[0].dtype
        if opcode == "fma" and source is bf16:  # exact in f64, but for a sum that no longer matters, so rounded once
            wide = [self._cast(value, f64) for value in operands]
            return self._cast(builder.emit(opcode, *wide), dtype)
        if source is bf16 or (source is f16 and opcode not in ("add", "sub", "mul", "fma")):
            wide = [builder.cast(value, f32) for value in operands]
            result = self.compute(opcode, wide, i1 if dtype is i1 else f32, attrs)
            return builder.cast(result, dtype)
        if opcode == "exp" and source is f32:
            octaves = elementary.in_octaves(Number(builder, operands[0]))
            return elementary.exp2_with_subnormals(octaves).value
        if opcode in ("sin", "cos", "erf") or (source is f64 and opcode in ("exp", "exp2", "log", "log2", "rsqrt")):
            symbol = f"__nv_{opcode}f" if source is f32 else f"__nv_{opcode}"
            return library.extern(builder, symbol, operands, dtype)
        return portable(self, opcode, operands, dtype, attrs)

    def _cast(self, value: Value, dtype: DType, toward_zero: bool = False) -> Value:
        builder, source = self.builder, value.dtype
        if source is dtype:
            return value
        if source in (e4m3, e5m2, *OWN_FP8[self.machine.name]):
            wide = self._widened(value, prefer_f16=dtype is f16)
            return self._cast(wide, dtype, toward_zero)
        if dtype in OWN_FP8[self.machine.name] and not toward_zero:
            return self._narrowed_to_fp8(self._cast(value, f32), dtype)
        if source in (f16, bf16) and dtype is not f32 and dtype.bits > 8:
            return self._cast(builder.cast(value, f32), dtype, toward_zero)
        if source is f32 and dtype is bf16 and self.machine.name != "gfx950" and not toward_zero and _is_quiet(value):
            return self._quiet_to_bf16(value)
        if toward_zero and dtype.bits == 8:
            return portable(self, "cast", [value], dtype, {"rounding": "rtz"})
        if toward_zero and source.is_float and dtype.is_float and 8 < dtype.bits < source.bits:
            return self._narrowed_toward_zero(value, dtype)
        return portable(self, "cast", [value], dtype, {})

    def _narrowed_to_fp8(self, value: Value, dtype: DType) -> Value:
        """The converter does not saturate, so a median comes first; and that would drop a NaN."""
        builder, largest = self.builder, MINIFLOATS[dtype.name].largest
        bounds = builder.const(-largest, f32), builder.const(largest, f32)
        clamped = builder.pure("float", call("float", "amdgcn.fmed3.f32", *["{float}"] * 3), f32, value, *bounds)
        number = builder.emit("select", builder.emit("ne", value, value), builder.const(float("nan"), f32), clamped)
        word = builder.pure("i32", fp8.conversion(dtype), u32, number, number)  # the builder pairs it when it is packed
        return builder.unpack(word, dtype)[0]

    def _narrowed_toward_zero(self, value: Value, dtype: DType) -> Value:
        """Round to nearest, and step back if that has grown."""
        builder, as_integer = self.builder, integer(dtype.bits)
        nearest = builder.cast(value, dtype)
        new_size = builder.emit("abs", self._cast(nearest, value.dtype))
        grew = builder.emit("gt", new_size, builder.emit("abs", value))
        stepped = builder.emit("sub", builder.bitcast(nearest, as_integer), builder.cast(grew, as_integer))
        return builder.bitcast(stepped, dtype)

    def _widened(self, value: Value, prefer_f16: bool) -> Value:
        """An fp8 number as an f32, by the chip's converter; or as an f16, together with its neighbour in the word."""
        builder, source = self.builder, value.dtype
        whole, index = value, 0
        if part := value.made_by("unpack"):
            whole, index = part.operands[0], part.attrs["index"]
        word = builder.cast(builder.bitcast(whole, integer(whole.dtype.bits)), u32)
        if source in OWN_FP8[self.machine.name] and not (prefer_f16 and source is e5m2):
            name = f"amdgcn.cvt.f32.{fp8.name_of(source)}"
            return builder.pure("float", call("float", name, "{i32}", f"i32 {index}"), f32, word)
        which_pair, which_half = divmod(index, 2)
        selectors = f"i32 {_BYTES_TO_HALVES[which_pair]}"
        pair = builder.pure("i32", call("i32", "amdgcn.perm", "i32 0", "{i32}", selectors), u32, word)
        if source is e4m3:  # an e5m2 is the top byte of its f16, and needs no more
            pair = self._e4m3_to_halves(pair)
        return builder.unpack(pair, f16)[which_half]

    def _e4m3_to_halves(self, pair: Value) -> Value:
        """With an e4m3's bits in an f16's places, only the bias is wrong; and the NaN lacks one bit."""
        builder = self.builder
        shifted = builder.pure("<2 x i16>", "ashr {<2 x i16>}, splat (i16 1)", u32, pair)
        bits = builder.apply("and", shifted, 0xBF80BF80)
        incremented = builder.pure("i32", f"add {{i32}}, {0x00800080}", u32, bits)
        nan_bits = builder.apply("and", incremented, 0x40004000)  # only a NaN, all ones, carries so far
        rebias = builder.pack([builder.const(256, f16)] * 2)
        return builder.on_halves("mul", builder.emit("or", bits, nan_bits), rebias)

    def _quiet_to_bf16(self, value: Value) -> Value:
        """Rounds in integers. A quiet NaN survives that once its payload is capped, which takes no comparison."""
        builder = self.builder
        # Safe because this makes every NaN quiet. LLVM drops it where it can prove that they are.
        quiet = builder.pure("float", call("float", "canonicalize", "{float}"), f32, value, free=True)
        if value.made_by("exp2"):  # never negative
            bits = builder.apply("min", builder.bitcast(quiet, u32), _QUIET_NAN)
        else:
            signed = builder.apply("min", builder.bitcast(quiet, i32), _QUIET_NAN)
            bits = builder.apply("min", builder.bitcast(signed, u32), _QUIET_NAN | 1 << 31)
        odd = builder.pure("i32", call("i32", "amdgcn.ubfe", "{i32}", "i32 16", "i32 1"), u32, bits)
        rounded = builder.apply("add", builder.emit("add", bits, odd), 0x7FFF)  # a tie goes to even
        return builder.unpack(rounded, bf16)[1]

    def multiply(self, instruction: MatrixInstruction, a: list[Value], b: list[Value], c: list[Value]) -> list[Value]:
        if instruction.m == 1:
            return [self._packed_dot(instruction.result, a, b, c)]
        name, source = instruction.name, a[0].dtype
        if name.endswith("f8f6f4"):  # LLVM knows only its scaled form, and takes constant scales of 0 for none
            no_scales = [_Scale(self.builder.const(0, u32), 0)] * 2
            return self._wide_mfma(name.replace("mfma", "mfma.scale"), a, b, c, no_scales)
        if source.bits == 8 and source.is_float:
            name = ".".join([name, fp8.name_of(b[0].dtype), fp8.name_of(source)])
        return self._mfma(name, a, b, c, ["i32 0"] * 3)

    def multiply_scaled(
        self, instruction: MatrixInstruction, a: list[Value], b: list[Value], c: list[Value], scales: list[Value]
    ) -> list[Value]:
        # Every other byte of a narrow operand is padding.
        a, b = (values[::2] if name == instruction.narrow else values for name, values in (("a", a), ("b", b)))
        return self._wide_mfma(instruction.name, a, b, c, list(map(self._scale_in_word, scales)))

    def _scale_in_word(self, scale: Value) -> _Scale:
        """The MFMA picks a byte of a register, so four scales that were read as one word stay in it."""
        part = scale.made_by("unpack")
        if part and part.operands[0].dtype.bits == 32 and part.operands[0].constant is None:
            return _Scale(part.operands[0], part.attrs["index"])
        # With a bit above the byte, it is never an inline constant, or a 0 that means no scale.
        return _Scale(self.builder.apply("or", self.builder.cast(scale, u32), 1 << 8), 0)

    def _wide_mfma(
        self, name: str, a: list[Value], b: list[Value], c: list[Value], scales: list[_Scale]
    ) -> list[Value]:
        controls = [f"i32 {_WIDE_FORMATS[values[0].dtype]}" for values in (b, a)]
        for scale in reversed(scales):
            controls += [f"i32 {scale.byte}", "{i32}"]
        words = [scale.word for scale in reversed(scales)]
        return self._mfma(f"{name}.v{len(b) // 4}i32.v{len(a) // 4}i32", a, b, c, controls, words)

    def _mfma(
        self, name: str, a: list[Value], b: list[Value], c: list[Value], controls: list[str], last: Sequence[Value] = ()
    ) -> list[Value]:
        """The instruction takes the transposed product's operands, so b comes first."""
        factors = (hole(_mfma_operand_type(name, values)) for values in (b, a))
        gives = f"<{len(c)} x {type_of(c[0].dtype)}>"
        text = call(gives, f"amdgcn.{name}", *factors, hole(gives), *controls)
        if a[0].dtype.bits < 32:
            b, a = self.builder.to_words(b), self.builder.to_words(a)
        types = [value.type for value in c]
        return self.builder.op("native_read", [*b, *a, *c, *last], types, gives=gives, text=text, mfma=name).results

    def _packed_dot(self, result: DType, a: list[Value], b: list[Value], c: list[Value]) -> Value:
        """The vector ALU's product of two words, for a K that is too short for an MFMA."""
        builder, gives = self.builder, type_of(result)
        name, word = _PACKED_DOTS[a[0].dtype]
        text = call(gives, f"amdgcn.{name}", hole(word), hole(word), hole(gives), "i1 false")
        return builder.pure(gives, text, result, builder.pack(a), builder.pack(b), *c)

    def shuffle_word(self, word: Value, mask: int) -> Value:
        """Within 16 lanes, the ALU moves it. Further moves take the LDS's crossbar, but none of its memory."""
        # Safe because all lanes are active: branches around a shuffle are on scalars, and a block has whole waves.
        builder = self.builder

        def move(text: str, *operands: Value) -> Value:
            op = builder.op("native_read", operands, [u32.scalar], gives="i32", text=text, crossbar=mask not in _DPP)
            return op.result

        if mask == 16:
            return move(call("i32", "amdgcn.ds.swizzle", "{i32}", f"i32 {mask << 10 | 0x1F}"), word)
        if mask == 32:
            lane = builder.apply("and", self.thread, 63)
            other_lane = builder.apply("xor", lane, mask)
            address = builder.cast(builder.apply("mul", other_lane, 4), i32)
            return move(call("i32", "amdgcn.ds.bpermute", "{i32}", "{i32}"), address, word)
        for control in _DPP[mask]:  # in all rows and banks
            constants = f"i32 {control}", "i32 15", "i32 15", "i1 true"
            word = move(call("i32", "amdgcn.update.dpp", "i32 poison", "{i32}", *constants), word)
        return word


def _mfma_operand_type(name: str, elements: list[Value]) -> str:
    """As LLVM's intrinsic takes them."""
    source, count = elements[0].dtype, len(elements)
    if source.bits == 8:
        return f"<{count // 4} x i32>" if count > 8 else f"i{8 * count}"
    element = "i16" if name.endswith(".1k") else type_of(source)
    return f"<{count} x {element}>" if count > 1 else element


def _is_quiet(value: Value) -> bool:
    """Whether `value` comes from an instruction that gives no signalling NaN, unless LLVM folds it away."""
    return value.made_by("add", "sub", "mul", "div", "fma", "exp2") is not None
