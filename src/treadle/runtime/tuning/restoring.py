"""What `reset_to_zero` and `restore_value` do to the arguments that they name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from treadle.runtime.launch import placement
from treadle.runtime.launch.arrays import TensorWrapper, as_array, is_tensor_class
from treadle.runtime.tuning.snapshots import Snapshot, snapshot_of
from treadle.tools.tensor_descriptor import TensorDescriptor


def arrays_in(value: Any) -> list[Any]:
    """The libraries' own arrays, in an argument of any kind."""
    if isinstance(value, tuple):
        return [array for item in value for array in arrays_in(item)]
    if isinstance(value, TensorDescriptor | TensorWrapper):
        return arrays_in(value.base)
    return [value] if is_tensor_class(type(value)) or as_array(value) else []


def arrays_named(names: Iterable[str], arguments: Mapping[str, Any]) -> list[Any]:
    return [array for name in names for array in arrays_in(arguments.get(name))]


def zero(array: Any) -> None:
    if hasattr(array, "zero_"):
        _outside_autograd(array).zero_()
    else:
        array[...] = 0


def copy_of(array: Any, name: str) -> Snapshot:
    """Of a tensor, only the view's elements: far less than its storage, if that is a large pool."""
    if hasattr(array, "clone"):
        return _Clone(_outside_autograd(array))
    described = as_array(array)
    assert described is not None
    return snapshot_of(described, placement.device_for([described]), name)


def _outside_autograd(array: Any) -> Any:
    return array.data if is_tensor_class(type(array)) else array


class _Clone:
    def __init__(self, tensor: Any) -> None:
        self.tensor, self.copy = tensor, tensor.clone()

    def restore(self) -> None:
        self.tensor.copy_(self.copy)
