"""Classes of Triton's internals that libraries name, with as much behaviour as they rely on."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.runtime import knobs
from treadle.runtime.cache import store
from treadle.runtime.tuning import timing


def summarize_statistics(times: list[float], quantiles: Sequence[float] | None, return_mode: str) -> Any:
    return timing.summary_for(quantiles, return_mode)(times)


def triton_key() -> str:
    """Inductor keys its caches by this, so it never takes Triton's kernels for treadle's, or the reverse."""
    return f"treadle-{store.source_digest()}"


class InterpretedFunction:
    """Nothing is an instance of this: `jit` gives one kind of kernel, wherever it is to run."""


class FileCacheManager:
    """A folder of files for one key. Liger derives from it; treadle's own cache does not use it."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key, self.cache_dir = key, os.path.join(knobs.cache.dir, key)

    def _make_path(self, filename: str) -> str:
        return os.path.join(self.cache_dir, filename)

    def has_file(self, filename: str) -> bool:
        return os.path.exists(self._make_path(filename))

    def get_file(self, filename: str) -> str | None:
        return self._make_path(filename) if self.has_file(filename) else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        store.make_folder()
        Path(self.cache_dir).mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.cache_dir, delete=False) as temporary:
            temporary.write(data if isinstance(data, bytes) else str(data).encode())
        os.replace(temporary.name, self._make_path(filename))
        return self._make_path(filename)
