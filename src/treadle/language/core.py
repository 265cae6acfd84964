"""The names that Triton keeps in `triton.language.core`, where libraries look for them."""

from builtins import slice, tuple

from treadle.language.aggregate import aggregate as _aggregate
from treadle.language.aggregate import aggregate_replace
from treadle.language.arithmetic import PropagateNan, clamp, maximum, minimum, where
from treadle.language.checks import MAX_TILE_ELEMENTS as TRITON_MAX_TENSOR_NUMEL
from treadle.language.combining import associative_scan, map_elementwise, reduce
from treadle.language.conversion import cast, to_tensor
from treadle.language.debug import device_assert, device_print, expect_zero, static_assert, static_print
from treadle.language.dtypes import (
    bfloat16,
    block_type,
    const,
    dtype,
    float8e4b8,
    float8e4b15,
    float8e4nv,
    float8e5,
    float8e5b16,
    float16,
    float32,
    float64,
    get_int_dtype,
    int1,
    int8,
    int16,
    int32,
    int64,
    pi32_t,
    pointer_type,
    str_to_ty,
    uint8,
    uint16,
    uint32,
    uint64,
    void,
)
from treadle.language.foreign import extern_elementwise, inline_asm_elementwise
from treadle.language.hints import assume, condition, max_constancy, max_contiguous, multiple_of, range, static_range
from treadle.language.matmul import dot, dot_scaled
from treadle.language.memory import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
    debug_barrier,
    load,
    store,
)
from treadle.language.overflow import add, mul, sub
from treadle.language.shapes import (
    arange,
    broadcast,
    broadcast_to,
    cat,
    expand_dims,
    full,
    gather,
    histogram,
    item,
    join,
    num_programs,
    permute,
    program_id,
    reshape,
    split,
    squeeze,
    trans,
    unsqueeze,
    view,
)
from treadle.language.signalling import atomic_load, atomic_poll, atomic_store
from treadle.language.trace import builtin, must_use_result
from treadle.language.trace import builtin as extern
from treadle.language.values import constexpr, constexpr_type, tensor, tuple_type
from treadle.language.values import unwrap as _unwrap_if_constexpr
from treadle.language.windows import (
    advance,
    load_tensor_descriptor,
    make_block_ptr,
    make_tensor_descriptor,
    store_tensor_descriptor,
    tensor_descriptor,
    tensor_descriptor_type,
)

CONSTEXPR_0 = constexpr(0)

__all__ = [
    "CONSTEXPR_0", "TRITON_MAX_TENSOR_NUMEL", "PropagateNan", "_aggregate", "_unwrap_if_constexpr", "add", "advance",
    "aggregate_replace", "arange", "associative_scan", "assume", "atomic_add", "atomic_and", "atomic_cas",
    "atomic_load", "atomic_max", "atomic_min", "atomic_or", "atomic_poll", "atomic_store", "atomic_xchg", "atomic_xor",
    "bfloat16", "block_type", "broadcast", "broadcast_to", "builtin", "cast", "cat", "clamp", "condition", "const",
    "constexpr", "constexpr_type", "debug_barrier", "device_assert", "device_print", "dot", "dot_scaled", "dtype",
    "expand_dims", "expect_zero", "extern", "extern_elementwise", "float8e4b8", "float8e4b15", "float8e4nv", "float8e5",
    "float8e5b16", "float16", "float32", "float64", "full", "gather", "get_int_dtype", "histogram",
    "inline_asm_elementwise", "int1", "int8", "int16", "int32", "int64", "item", "join", "load",
    "load_tensor_descriptor", "make_block_ptr", "make_tensor_descriptor", "map_elementwise", "max_constancy",
    "max_contiguous", "maximum", "minimum", "mul", "multiple_of", "must_use_result", "num_programs", "permute",
    "pi32_t", "pointer_type", "program_id", "range", "reduce", "reshape", "slice", "split", "squeeze", "static_assert",
    "static_print", "static_range", "store", "store_tensor_descriptor", "str_to_ty", "sub", "tensor",
    "tensor_descriptor", "tensor_descriptor_type", "to_tensor", "trans", "tuple", "tuple_type", "uint8", "uint16",
    "uint32", "uint64", "unsqueeze", "view", "void", "where",
]  # fmt: skip
