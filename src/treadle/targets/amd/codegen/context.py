"""Lowering for CDNA: the answers to what the shared lowering asks."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.hardware.amd import OWN_FP8
from treadle.ir import Attributes, DType, Value
from treadle.ir.matrix import MatrixInstruction
from treadle.ir.types import bf16, e4m3, e5m2, f16, f32, f64, i1, i8, i32, integer, u32
from treadle.lower.arithmetic import portable
from treadle.lower.context import Lowering
from treadle.targets.amd.codegen import elementary, library
from treadle.targets.amd.codegen.builder import AmdBuilder
from treadle.targets.amd.codegen.elementary import Number
from treadle.targets.amd.codegen.instructions import SCOPES, call, type_of

_QUIET_NAN = 0x7FC00000  # as f32
_PACKED_DOTS = {f16: ("fdot2", "<2 x half>"), bf16: ("fdot2.f32.bf16", "<2 x bfloat>"), i8: ("sdot4", "i32")}
# The controls that, one after the other, fetch from the lane whose number differs by the key.
_DPP = {1: (0xB1,), 2: (0x4E,), 4: (0x141, 0x1B), 8: (0x128,)}


class AmdLowering(Lowering):
    builder: AmdBuilder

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
        builder, source = self.builder, operands[0].dtype if operands else dtype
        if "symbol" in attrs:
            return library.extern(builder, attrs["symbol"], operands, dtype)
        if opcode == "cast":
            return self._cast(operands[0], dtype, attrs.get("rounding") == "rtz")
        if opcode == "fma" and source.is_integer:
            return self.compute("add", [self.compute("mul", operands[:2], dtype, {}), operands[2]], dtype, {})
        if opcode in ("select", "bitcast", "abs") or not source.is_float or source.bits == 8:
            return portable(self, opcode, operands, dtype, attrs)
        if opcode == "fma" and source is bf16:  # exact in f64, but for a sum that no longer matters, so rounded once
            return self._cast(builder.emit(opcode, *(self._cast(value, f64) for value in operands)), dtype)
        if source is bf16 or (source is f16 and opcode not in ("add", "sub", "mul", "fma")):
            wide = [builder.cast(value, f32) for value in operands]
            return builder.cast(self.compute(opcode, wide, dtype if dtype is i1 else f32, attrs), dtype)
        if opcode == "exp" and source is f32:
            return elementary.exp2_with_subnormals(elementary.in_octaves(Number(builder, operands[0]))).value
        if opcode in ("sin", "cos", "erf") or (source is f64 and opcode in ("exp", "exp2", "log", "log2", "rsqrt")):
            return library.extern(builder, f"__nv_{opcode}{'f' * (source is f32)}", operands, dtype)
        return portable(self, opcode, operands, dtype, attrs)

    def _cast(self, value: Value, dtype: DType, toward_zero: bool = False) -> Value:
        builder, source = self.builder, value.dtype
        if source is dtype:
            return value
        if source in (e4m3, e5m2, *OWN_FP8[self.machine.name]):
            return self._cast(self._widened(value, dtype is f16), dtype, toward_zero)
        if source in (f16, bf16) and dtype is not f32 and dtype.bits > 8:
            return self._cast(builder.cast(value, f32), dtype, toward_zero)
        if source is f32 and dtype is bf16 and self.machine.name != "gfx950" and not toward_zero and _is_quiet(value):
            return self._quiet_to_bf16(value)
        if not (toward_zero and source.is_float and dtype.is_float and 8 < dtype.bits < source.bits):
            how: Attributes = {"rounding": "rtz"} if toward_zero and dtype.bits == 8 else {}
            return portable(self, "cast", [value], dtype, how)
        # Toward zero: round to nearest, and step back if that has grown.
        nearest, bits = builder.cast(value, dtype), integer(dtype.bits)
        grew = builder.emit("gt", builder.emit("abs", self._cast(nearest, source)), builder.emit("abs", value))
        return builder.bitcast(builder.emit("sub", builder.bitcast(nearest, bits), builder.cast(grew, bits)), dtype)

    def _widened(self, value: Value, prefer_f16: bool) -> Value:
        """An fp8 number as an f32, by the chip's converter; or as an f16, together with its neighbour in the word."""
        builder, source, part = self.builder, value.dtype, value.made_by("unpack")
        whole, index = (part.operands[0], part.attrs["index"]) if part else (value, 0)
        word = builder.cast(builder.bitcast(whole, integer(whole.dtype.bits)), u32)
        if source in OWN_FP8[self.machine.name] and not (prefer_f16 and source is e5m2):
            name = f"amdgcn.cvt.f32.{_fp8_name(source)}"
            return builder.pure("float", call("float", name, "{i32}", f"i32 {index}"), f32, word)
        selectors = 0x010C000C + (index & 2) * 0x01000100  # each byte to the top of a half, above zeros
        pair = builder.pure("i32", call("i32", "amdgcn.perm", "i32 0", "{i32}", f"i32 {selectors}"), u32, word)
        if source is e4m3:  # with its bits in an f16's places, only the bias is wrong; and the NaN lacks one bit
            shifted = builder.pure("<2 x i16>", "ashr {<2 x i16>}, splat (i16 1)", u32, pair)
            bits = builder.apply("and", shifted, 0xBF80BF80)
            carry = builder.apply("and", builder.pure("i32", f"add {{i32}}, {0x00800080}", u32, bits), 0x40004000)
            rebias = builder.pack([builder.const(256, f16)] * 2)
            pair = builder.on_halves("mul", builder.emit("or", bits, carry), rebias)
        return builder.unpack(pair, f16)[index & 1]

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
        return builder.unpack(builder.apply("add", builder.emit("add", bits, odd), 0x7FFF), bf16)[1]

    def multiply(self, instruction: MatrixInstruction, a: list[Value], b: list[Value], c: list[Value]) -> list[Value]:
        builder, source, result = self.builder, a[0].dtype, type_of(instruction.result)
        if instruction.m == 1:
            name, words = _PACKED_DOTS[source]
            text = call(result, f"amdgcn.{name}", *[f"{{{words}}}"] * 2, f"{{{result}}}", "i1 false")
            return [builder.pure(result, text, instruction.result, builder.pack(a), builder.pack(b), *c)]
        name, element = instruction.name, "i16" if instruction.name.endswith(".1k") else type_of(source)
        operand = f"<{len(a)} x {element}>" if len(a) > 1 else element
        if source.bits == 8:
            operand = "<4 x i32>" if len(a) == 16 else f"i{8 * len(a)}"
            if source.is_float:
                name += "".join(f".{_fp8_name(side[0].dtype)}" for side in (b, a))
        gives = f"<{len(c)} x {result}>"
        text = call(gives, f"amdgcn.{name}", *[f"{{{operand}}}"] * 2, f"{{{gives}}}", *["i32 0"] * 3)
        first, second = (side if source.bits >= 32 else builder.to_words(side) for side in (b, a))
        types = [value.type for value in c]
        return builder.op("native_read", [*first, *second, *c], types, gives=gives, text=text, mfma=name).results

    def shuffle_word(self, word: Value, mask: int) -> Value:
        """Within 16 lanes, the ALU moves it. Further moves take the LDS's crossbar, but none of its memory."""
        # Safe because all lanes are active: branches around a shuffle are on scalars, and a block has whole waves.
        builder = self.builder

        def move(text: str, *operands: Value) -> Value:
            return builder.op(
                "native_read", operands, [u32.scalar], gives="i32", text=text, crossbar=mask not in _DPP
            ).result

        if mask == 16:
            return move(call("i32", "amdgcn.ds.swizzle", "{i32}", f"i32 {mask << 10 | 0x1F}"), word)
        if mask == 32:
            other = builder.apply("mul", builder.apply("xor", builder.apply("and", self.thread, 63), mask), 4)
            return move(call("i32", "amdgcn.ds.bpermute", "{i32}", "{i32}"), builder.cast(other, i32), word)
        for control in _DPP[mask]:  # in all rows and banks
            constants = f"i32 {control}", "i32 15", "i32 15", "i1 true"
            word = move(call("i32", "amdgcn.update.dpp", "i32 poison", "{i32}", *constants), word)
        return word


def _fp8_name(dtype: DType) -> str:
    return "bf8" if dtype.name.startswith("e5m2") else "fp8"


def _is_quiet(value: Value) -> bool:
    """Whether `value` comes from an instruction that gives no signalling NaN, unless LLVM folds it away."""
    return value.made_by("add", "sub", "mul", "div", "fma", "exp2") is not None
