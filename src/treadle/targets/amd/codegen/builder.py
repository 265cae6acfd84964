"""Builds thread IR with LLVM's instructions in it, and turns global accesses into buffer accesses.

A buffer access has a descriptor and a 32-bit offset. For `p + 4 * (row * stride - 3)`, the descriptor starts at
p - 2**31, and the offset is 2**31 + 4 * row * stride - 12, modulo 2**32. A masked lane gets an offset past its end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from treadle.ir import OPCODES, Attributes, Block, DType, Op, Type, Value
from treadle.ir.types import f16, f32, u16, u32, u64
from treadle.lower.bounded import split_constant
from treadle.lower.builder import ThreadBuilder
from treadle.targets.amd.codegen import fp8
from treadle.targets.amd.codegen.instructions import call

# A descriptor starts this far before its pointer, so that every offset into a storage within reach is positive.
BUFFER_BIAS = 2**31
BUFFER_REACH = BUFFER_BIAS - 2**13  # leaves room for an instruction's constant offset
OUT_OF_RANGE = 2**32 - 16  # a descriptor's length, and the offset of a masked lane
_MAX_TERMS = 200  # of an address that is taken apart; sums that share their parts would give exponentially many
_PER_PROGRAM = frozenset(("const", "program_id", "num_programs"))
_FROM_OPERANDS = frozenset(name for name, row in OPCODES.items() if row.elementwise) | {"copy"}


class AmdBuilder(ThreadBuilder):
    """In an instruction's text, each `{type}` takes as many operands as fill it. The results fill `gives`."""

    def __init__(self, block: Block, ocml: Path) -> None:
        super().__init__(block)
        self.params, self.ocml = block.args, ocml
        self.descriptors: dict[int, None] = {}  # the positions of the parameters that are accessed as buffers
        # Integers and addresses that are the same in all lanes. Safe because this only chooses between forms that are
        # both right, and orders sums: which values are really in scalar registers is LLVM's own proof.
        self.uniform: set[Value] = set(block.args)
        self.base: int | None = None  # the parameter that the next global accesses point into, if they surely do

    def pure(self, gives: str, text: str, dtype: DType, *operands: Value, free: bool = False) -> Value:
        """A `free` one is likely to take no instruction."""
        return self.emit("native", *operands, type=dtype.scalar, gives=gives, text=text, free=free)

    def is_uniform(self, value: Value) -> bool:
        return value in self.uniform or value.made_by(*_PER_PROGRAM) is not None

    def emit(self, opcode: str, *operands: Value, type: Type | None = None, **attrs: Unpack[Attributes]) -> Value:
        value = super().emit(opcode, *operands, type=type, **attrs)
        if opcode in _FROM_OPERANDS and not value.dtype.is_float and all(map(self.is_uniform, operands)):
            self.uniform.add(value)
        return value

    def fold(self, opcode: str, operands: Sequence[Value], type: Type, attrs: Attributes) -> Value | None:
        folded = super().fold(opcode, operands, type, attrs)
        if folded is None and opcode in ("min", "max") and type.dtype is f32:
            return self._in_threes(opcode, *operands)
        if folded is not None or opcode != "pack":
            return folded
        return self._paired_halves(operands) if operands[0].dtype is f16 else self._paired_fp8(operands)

    def _in_threes(self, opcode: str, first: Value, second: Value) -> Value | None:
        """Turns a tree of maxima into chains, of which `v_max3` takes two links at once. Their order changes no bit."""
        inner = second.made_by(opcode)
        if inner is None or not first.made_by(opcode) or self._level.get(first) != self._level.get(second):
            return None
        chained = self.op(opcode, [first, inner.operands[0]]).result
        return self.op(opcode, [chained, inner.operands[1]]).result

    def _paired_fp8(self, parts: Sequence[Value]) -> Value | None:
        numbers, dtype = [number for part in parts if (number := fp8.number_behind(part))], parts[0].dtype
        if len(numbers) < len(parts) or len(parts) not in (2, 4):
            return None
        word = self.pure("i32", fp8.conversion(dtype), u32, *numbers[:2])
        if len(parts) == 2:
            return self.unpack(word, u16)[0]
        return self.pure("i32", fp8.conversion(dtype, to_high_half=True), u32, *numbers[2:], word)

    def _paired_halves(self, operands: Sequence[Value]) -> Value | None:
        low, high = (value.made_by("add", "sub", "mul", "fma") for value in operands)
        if low is None or high is None or low.opcode != high.opcode:
            return None
        # Safe because the packed instructions round each half as the single ones do, and keep a zero's sign
        # (test_zero_minus_zero_is_positive_in_pairs_of_halves).
        return self.on_halves(low.opcode, *(self.pack(pair) for pair in zip(low.operands, high.operands, strict=True)))

    def on_halves(self, opcode: str, *words: Value) -> Value:
        """Arithmetic on two f16 at once."""
        if opcode == "fma":
            return self.pure("<2 x half>", call("<2 x half>", "fma.v2f16", *["{<2 x half>}"] * 3), u32, *words)
        return self.pure("<2 x half>", f"f{opcode} {{<2 x half>}}, {{=<2 x half>}}", u32, *words)

    def op(
        self,
        opcode: str,
        operands: Sequence[Value] = (),
        types: Sequence[Type] | None = None,
        blocks: Sequence[Block] = (),
        **attrs: Unpack[Attributes],
    ) -> Op:
        if opcode in ("load_global", "store_global") and not attrs.get("volatile"):
            return self._buffer_access(opcode, operands, attrs) or super().op(opcode, operands, **attrs)
        return super().op(opcode, operands, types, blocks, **attrs)

    def _buffer_access(self, opcode: str, operands: Sequence[Value], attrs: Attributes) -> Op | None:
        """With the attribute {base}, the address is an offset, and the hardware's range check does the masking."""
        wanted, address, *words = operands
        # A scalar load is better, though its cache sees no store of this launch. Safe because LLVM makes one only where
        # it proves that no store, atomic or volatile load can come first, and because a later store to the same bytes
        # gets a barrier, which waits for it (test_a_scalar_is_loaded_afresh_after_a_store_or_an_atomic).
        if opcode == "load_global" and self.is_uniform(address):
            return None
        offset = self.buffer_offset(wanted, address)
        if offset is None or self.base is None:
            return None
        attrs = attrs | {"base": self.base}
        if opcode == "store_global":
            return super().op(opcode, [self.true, offset, *words], **attrs)
        zeros = [self.const(0, word.dtype) for word in words]
        load = super().op(opcode, [self.true, offset, *zeros], **attrs)
        if zeros == words:
            return load
        chosen = Op(opcode)  # stands for the load, to the caller
        chosen.results = [self.emit("select", wanted, *pair) for pair in zip(load.results, words, strict=True)]
        return chosen

    def buffer_offset(self, wanted: Value, address: Value) -> Value | None:
        """Into the descriptor of `base`, if the address is known to count from there."""
        terms = self._terms(address) if self.base is not None else Counter()
        if self.base is None or terms.pop(self.bitcast(self.params[self.base], u64), 0) != 1:
            return None
        # Safe because the launch checks that the storage of each of `descriptors` has at most BUFFER_REACH bytes, and
        # else runs a variant without that one. Wherever `base` lies in it, every other byte of it is then within 2**31
        # (test_buffers_reach_from_either_end_of_a_storage_to_the_other). Triton too cuts such an offset to 32 bits.
        self.descriptors[self.base] = None
        # Safe because the choice comes last, so no constant is added to OUT_OF_RANGE; and the hardware reads zeros and
        # drops stores there (test_masked_lanes_touch_nothing_wherever_they_point).
        return self.emit("select", wanted, self._offset(terms), self.const(OUT_OF_RANGE, u32))

    def _terms(self, address: Value) -> Counter[Value]:
        """`address` as a sum of multiples of values, in its low 32 bits. There, widening changes nothing."""
        # Safe because sums and products modulo 2**32 obey the usual laws, whether or not they wrap, and every value
        # that is taken apart has 32 bits or more. Narrower ones stay whole (test_offsets_wrap_in_their_own_type).
        terms: Counter[Value] = Counter()
        work = [(address, 1)]
        for value, factor in work:
            op = value.op if value.dtype.is_integer and len(work) < _MAX_TERMS else None
            if value.constant is not None:
                terms[self.const(1, u32)] += factor * value.constant
            elif op and op.opcode in ("add", "sub"):
                work += [(op.operands[0], factor), (op.operands[1], factor if op.opcode == "add" else -factor)]
            elif op and op.opcode == "mul" and op.operands[1].constant is not None:
                work.append((op.operands[0], factor * op.operands[1].constant))
            elif op and op.opcode == "mul" and (pair := self._row_and_stride(op)):
                (row, number), stride = split_constant(pair[0]), pair[1]
                work += [(self.emit("mul", row, stride), factor), (stride, factor * number)]
            elif op and op.opcode == "cast" and op.operands[0].dtype.is_integer and op.operands[0].dtype.bits >= 32:
                work.append((op.operands[0], factor))
            else:
                terms[value] += factor
        return terms

    def _row_and_stride(self, product: Op) -> tuple[Value, Value] | None:
        """The factors, if one is a sum with a number and the other is uniform: then a tile's rows share a register."""
        pairs = (product.operands, product.operands[::-1])
        return next(
            ((row, stride) for row, stride in pairs if split_constant(row)[1] and self.is_uniform(stride)), None
        )

    def _offset(self, terms: Counter[Value]) -> Value:
        """What varies by lane is summed first, where it can leave the loop; then comes one scalar, and one number."""
        number = terms.pop(self.const(1, u32), 0)
        sums = {False: self.const(0, u32), True: self.const(0, u32)}
        for term in sorted(terms, key=lambda term: self._level.get(term, 0)):
            part = self.apply("mul", self._low_word(term), terms[term])
            sums[self.is_uniform(term)] = self.emit("add", sums[self.is_uniform(term)], part)
        # Hidden from the folding of constants, which would move the bias out again. LLVM may move up to 4,095 of
        # `number` into the instruction, where the addition must not carry. Safe because BUFFER_REACH leaves that room.
        biased = self.pure("i32", f"add {{i32}}, {BUFFER_BIAS}", u32, sums[False])
        return self.apply("add", self.emit("add", biased, sums[True]), number)

    def _low_word(self, value: Value) -> Value:
        if value.dtype.bits == 64 and (op := value.made_by("mul")):
            return self.emit("mul", *(self.cast(factor, u32) for factor in op.operands))
        return self.cast(value, u32)
