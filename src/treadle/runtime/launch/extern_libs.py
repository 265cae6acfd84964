"""The option `extern_libs`: files of LLVM IR, by name."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from treadle.abi.options import ExternLibrary
from treadle.runtime.errors import ArgumentError


def libraries_named(given: Any, libdevice: str | None = None) -> tuple[ExternLibrary, ...]:
    """`given` is a dict of paths, or rows that start with a name and a path, as in options that were parsed before.
    `libdevice` is the path of that library, unless `given` has one.

    Programs name libdevice by a path inside Triton's own tree, which is seldom there. So a missing file is left out.
    """
    try:
        rows = given.items() if isinstance(given, Mapping) else given
        paths = {name: Path(path).absolute() for name, path, *_ in rows if path}
    except (TypeError, ValueError):
        raise ArgumentError(f"`extern_libs` must be a dict of paths, not {given!r}") from None
    if libdevice:
        paths.setdefault("libdevice", Path(libdevice).absolute())
    libraries = []
    for name, path in paths.items():
        try:
            status = os.stat(path)
            libraries.append(ExternLibrary(name, str(path), _digest(path, status.st_mtime_ns, status.st_size)))
        except OSError as error:
            warnings.warn(f"`extern_libs` goes without {name}: {error}", stacklevel=1)
    return tuple(libraries)


@lru_cache(maxsize=32)
def _digest(path: Path, changed: int, size: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
