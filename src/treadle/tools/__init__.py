"""Host-side helpers, under the names that Triton gives them."""

from treadle.tools import tensor_descriptor

__all__ = ["tensor_descriptor"]
