"""The cache on disk: one file of checksummed JSON for each entry.

An entry appears by a rename, so a reader sees all of it or none, and nobody takes a lock. A damaged entry is a
miss, and a disk that cannot be written only costs the time to compile again.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import hashlib
import json
import os
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from treadle import ir
from treadle.abi import binary, contract, plan, summary
from treadle.ir import records
from treadle.runtime import knobs

FORMAT = 1
_OURS = re.compile(r"[0-9a-f]{64}\.entry(\..*)?")  # the folder is the user's to name, and may hold anything else
_RECORDS = {
    name: kind
    for module in (binary, contract, plan, ir, records, summary)
    for name, kind in vars(module).items()
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
}
_written = 0  # bytes since this process last looked at the folder's size


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


@cache
def source_digest() -> str:
    """Of treadle's source, which has its version, so that it also follows every edit of a checkout."""
    package, hasher = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        hasher.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return hasher.hexdigest()


def read(key: str) -> Any:
    """What was written under `key`, or None."""
    path = _path(key)
    try:
        checksum, _, text = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(key, text):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that it is evicted last
    return _decoded(json.loads(text))


def write(key: str, value: object) -> None:
    """`value` is made of numbers, text, bytes, tuples, lists, dicts by name, and the records of a Binary."""
    global _written
    path, text = _path(key), json.dumps(_encoded(value)).encode()
    with contextlib.suppress(OSError):
        make_folder()
        handle, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, text) + b"\n" + text)
                # The folder decides who may read, so that one user can fill a cache for others.
                os.fchmod(handle, 0o600 | path.parent.stat().st_mode & 0o044)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        limit = knobs.cache.megabytes * 2**20
        first, _written = not _written, _written + len(text)
        if first or _written > limit / 16:
            _written = 1
            shrink(limit)


def make_folder() -> None:
    """Entries disclose kernels, so the default folder is its owner's alone. One that is named stays as it is."""
    folder = Path(knobs.cache.dir)
    if knobs.cache.is_named:
        folder.mkdir(parents=True, exist_ok=True)
        return
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)


def entries() -> list[tuple[Path, os.stat_result]]:
    """With the drafts that killed writers left; the least recently used first."""
    found = []
    for path in Path(knobs.cache.dir).glob("*.entry*"):
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(OSError):  # another process has just evicted it
                found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime_ns)


def shrink(limit: float) -> None:
    """Evict entries until at most `limit` bytes are left."""
    found = entries()
    excess = sum(status.st_size for _, status in found) - limit
    for path, status in found:
        if excess <= 0 < limit:
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size


def _path(key: str) -> Path:
    return Path(knobs.cache.dir, f"{key}.entry")


def _checksum(key: str, text: bytes) -> bytes:
    return f"treadle {FORMAT} {hashlib.sha256(key.encode() + text).hexdigest()}".encode()


def _encoded(value: Any) -> Any:
    """In JSON, a list is a tuple, and an object's only key names the type of whatever else it stands for."""
    name = type(value).__name__
    if name in _RECORDS:
        fields = value if isinstance(value, tuple) else [getattr(value, f.name) for f in dataclasses.fields(value)]
        return {name: [_encoded(field) for field in fields]}
    match value:
        case tuple():
            return [_encoded(item) for item in value]
        case list():
            return {"list": [_encoded(item) for item in value]}
        case dict():
            return {"dict": _encoded(tuple(value.items()))}
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
    return value


def _decoded(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_decoded, data))
    if not isinstance(data, dict):
        return data
    ((name, content),) = data.items()
    plain: dict[str, Any] = {"list": list, "dict": dict, "bytes": base64.b64decode}
    record: Any = _RECORDS.get(name)
    return record(*_decoded(content)) if record else plain[name](_decoded(content))
