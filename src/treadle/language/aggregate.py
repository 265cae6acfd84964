"""Classes whose instances kernels may make, pass and carry through loops."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any, Self

from treadle.errors import CompilationError
from treadle.language import checks
from treadle.language.source import KernelSource
from treadle.language.trace import operation
from treadle.language.values import Composite, constexpr, tensors_in
from treadle.support.signatures import annotated_names


class Aggregate(Composite):
    """The base that `aggregate` gives a class. Each field is set once, by the constructor."""

    __triton_builtin__ = __triton_aggregate__ = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.fields:
            raise CompilationError(f"{type(self).__name__} has no field `{name}`")
        if name in vars(self):
            raise CompilationError(f"`{name}` is already set: tl.aggregate_replace makes a changed copy")
        super().__setattr__(name, value)

    def with_parts(self, parts: Iterable[Any]) -> Self:
        return super().with_parts(part if tensors_in(part) else constexpr(part) for part in parts)


def aggregate(cls: type) -> type:
    """Make a class usable in kernels. Its fields are those that it annotates, which it takes in order by default."""
    fields = tuple(dict.fromkeys(name for base in cls.__mro__[::-1] for name in annotated_names(base)))
    members = [getattr(cls, name) for name in dir(cls) if isinstance(getattr(cls, name, None), KernelSource)]
    namespace = {
        "fields": tuple(name for name in fields if name != "fields"),
        "hash_attrs": tuple(members),
        **{name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")},
    }

    def initialise(self: Aggregate, *args: Any, **kwargs: Any) -> None:
        if len(args) > len(self.fields):
            raise CompilationError(f"{cls.__name__} has {len(self.fields)} fields, but got {len(args)} values")
        for name, value in (*zip(self.fields, args, strict=False), *kwargs.items()):
            setattr(self, name, value)

    if inspect.getattr_static(cls, "__init__") is object.__init__:
        namespace["__init__"] = initialise
    return type(cls.__name__, (cls,) if issubclass(cls, Aggregate) else (cls, Aggregate), namespace)


@operation
def aggregate_replace(instance: Any, **changes: Any) -> Any:
    """A copy of an aggregate, with other values in the named fields."""
    if not isinstance(instance, Aggregate):
        raise checks.expected("the first argument", "an aggregate", instance)
    if unknown := changes.keys() - instance.fields:
        raise CompilationError(f"{type(instance).__name__} has no field `{min(unknown)}`")
    return instance.with_parts(map(changes.get, instance.fields, instance.parts()))
