"""Counter-based random numbers: Philox (Salmon et al., 2011), with the same bits as Triton's."""

from __future__ import annotations

import math
from typing import Any

from treadle.language import checks
from treadle.language.arithmetic import maximum, where
from treadle.language.conversion import as_tensor, constant, convert, reinterpret
from treadle.language.dtypes import float32, get_int_dtype, uint32, uint64
from treadle.language.math import cos, log, sin, sqrt, umulhi
from treadle.language.trace import operation
from treadle.language.values import tensor

__all__ = [
    "pair_uniform_to_normal",
    "philox",
    "philox_impl",
    "rand",
    "rand4x",
    "randint",
    "randint4x",
    "randn",
    "randn4x",
    "uint_to_uniform_float",
]

N_ROUNDS_DEFAULT = 10
_MAX_ROUNDS = 256
_MULTIPLIERS = {32: (0xD2511F53, 0xCD9E8D57), 64: (0xD2E7470EE14C6C93, 0xCA5A826395121157)}
_KEY_STEPS = {32: (0x9E3779B9, 0xBB67AE85), 64: (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)}
_UNIT = {32: 4.6566127342e-10, 64: 1.0842020432385337e-19}  # just under 2**(1 - width), so that 1.0 never comes


def _word(value: Any, what: str) -> tensor:
    x = as_tensor(value)
    if not x.dtype.is_int() or x.dtype.primitive_bitwidth not in _MULTIPLIERS:
        raise checks.expected(what, "an integer of 32 or 64 bits", x)
    return x


def _integer(value: Any, what: str) -> tensor:
    x = as_tensor(value)
    if not x.dtype.is_int():
        raise checks.expected(what, "an integer", x)
    return x


@operation
def philox_impl(
    c0: Any, c1: Any, c2: Any, c3: Any, k0: Any, k1: Any, n_rounds: int = N_ROUNDS_DEFAULT
) -> tuple[tensor, ...]:
    """Philox on four unsigned counters and two keys of one width."""
    width = _word(c0, "the counter").dtype.primitive_bitwidth
    if not 0 <= checks.integer(n_rounds, "`n_rounds`") <= _MAX_ROUNDS:
        raise checks.expected("`n_rounds`", f"from 0 to {_MAX_ROUNDS}", n_rounds)
    c0, c1, c2, c3, k0, k1 = map(as_tensor, (c0, c1, c2, c3, k0, k1))
    (a, b), (step0, step1) = _MULTIPLIERS[width], _KEY_STEPS[width]
    for _ in range(n_rounds):
        c0, c1, c2, c3 = umulhi(b, c2) ^ c1 ^ k0, c2 * b, umulhi(a, c0) ^ c3 ^ k1, c0 * a
        k0, k1 = k0 + step0, k1 + step1
    return c0, c1, c2, c3


@operation
def philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> tuple[tensor, ...]:
    """Four random words for each set of four counters."""
    key = convert(_integer(seed, "the seed"), uint64)
    type = get_int_dtype(_word(c0, "the counter").dtype.primitive_bitwidth, False)
    high = convert(key >> 32, type) if type is uint32 else constant(0, type)
    c0, c1, c2, c3 = (reinterpret(as_tensor(counter), type) for counter in (c0, c1, c2, c3))
    return philox_impl(c0, c1, c2, c3, convert(key, type), high, n_rounds)


@operation
def randint4x(seed: Any, offset: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> tuple[tensor, ...]:
    """Four tiles of random 32-bit words."""
    position = as_tensor(offset)
    zero = constant(0, uint32, position.shape)
    high = convert(position >> 32, uint32) if position.dtype.primitive_bitwidth > 32 else zero
    return philox(seed, convert(position, uint32), high, zero, zero, n_rounds)


@operation
def randint(seed: Any, offset: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> tensor:
    """A random 32-bit word for each offset."""
    return randint4x(seed, offset, n_rounds)[0]


@operation
def uint_to_uniform_float(x: Any) -> tensor:
    """Random words as f32 in [0, 1)."""
    word = _word(x, "the argument")
    width = word.dtype.primitive_bitwidth
    signed = reinterpret(word, get_int_dtype(width, True))
    return convert(where(signed < 0, ~signed, signed), float32) * _UNIT[width]


@operation
def rand(seed: Any, offset: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> tensor:
    """A uniform f32 in [0, 1) for each offset."""
    return uint_to_uniform_float(randint(seed, offset, n_rounds))


@operation
def rand4x(seed: Any, offsets: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> tuple[tensor, ...]:
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


@operation
def pair_uniform_to_normal(u1: Any, u2: Any) -> tuple[tensor, tensor]:
    """The Box-Muller transform."""
    radius = sqrt(-2.0 * log(maximum(1e-7, u1)))
    angle = math.tau * as_tensor(u2)
    return radius * cos(angle), radius * sin(angle)


@operation
def randn(seed: Any, offset: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> tensor:
    """A standard normal f32 for each offset."""
    first, second, _, _ = randint4x(seed, offset, n_rounds)
    normal, _ = pair_uniform_to_normal(uint_to_uniform_float(first), uint_to_uniform_float(second))
    return normal


@operation
def randn4x(seed: Any, offset: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> tuple[tensor, ...]:
    uniform = rand4x(seed, offset, n_rounds)
    return pair_uniform_to_normal(*uniform[:2]) + pair_uniform_to_normal(*uniform[2:])
