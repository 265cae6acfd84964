"""Reads annotations alike on every Python. From 3.14 on they are evaluated late, and may name what does not exist."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def signature_of(function: Callable[..., Any]) -> inspect.Signature:
        """An annotation that cannot be evaluated is its text, as under `from __future__ import annotations`."""
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        parameters = []
        for name, parameter in signature.parameters.items():
            if "ForwardRef(" in repr(parameter.annotation):  # perhaps deep inside, as in `list[Missing]`
                parameter = inspect.signature(function, annotation_format=Format.STRING).parameters[name]
            parameters.append(parameter)
        return signature.replace(parameters=parameters)

    def annotated_names(cls: type) -> list[str]:
        return list(get_annotations(cls, format=Format.FORWARDREF))

else:

    def signature_of(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function)

    def annotated_names(cls: type) -> list[str]:
        return list(inspect.get_annotations(cls))
