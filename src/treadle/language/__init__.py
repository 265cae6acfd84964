"""The tile language: the interface of `triton.language`.

Each operation is a Python function that checks its arguments, applies the rules of promotion and broadcasting, and
appends IR to the kernel that is being built (`trace`). Larger ones are written with the smaller ones.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a kernel has the value itself, so for a type checker the annotation must allow whatever that does
    from typing import Any

    constexpr: Any

from treadle.language import core, extra, math, random, standard, target_info
from treadle.language.core import *  # noqa: F403
from treadle.language.math import *  # noqa: F403
from treadle.language.random import *  # noqa: F403
from treadle.language.standard import *  # noqa: F403

__all__ = ["core", "extra", "math", "random", "standard", "target_info"]
__all__ += core.__all__
__all__ += math.__all__
__all__ += random.__all__
__all__ += standard.__all__
