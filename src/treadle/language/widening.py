"""Where Triton 3.6 gives a wider type than 3.9.

`tl.maximum(x, 0.0)` of an f16 `x` is f16 in 3.9, and f32 in 3.6. So only 3.6 accepts `tl.exp(tl.maximum(x, 0.0))`,
since `exp` takes no f16. A kernel gets 3.9's types. If those make it an error, and it has used one of the functions
that differ, the front end builds it once more with 3.6's.
"""

from __future__ import annotations

from typing import Any

from treadle.language.conversion import as_tensor, convert
from treadle.language.dtypes import bfloat16, float32
from treadle.language.trace import current
from treadle.language.values import tensor


def follows_36() -> bool:
    """To be asked only where the answer may change a type."""
    trace = current()
    trace.releases_differ = True
    return trace.follows_36


def typed_literal(x: Any) -> Any:
    """In 3.6, a number has a type of its own here, where in 3.9 it takes that of the tensor beside it."""
    return as_tensor(x) if not isinstance(x, tensor) and follows_36() else x


def widened_bfloat16(x: Any) -> Any:
    """In 3.6, bf16 becomes f32 here."""
    is_bfloat16 = isinstance(x, tensor) and x.dtype is bfloat16
    return convert(x, float32) if is_bfloat16 and follows_36() else x
