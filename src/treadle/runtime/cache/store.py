"""The cache on disk: one file of checksummed JSON for each entry.

An entry appears by a rename, so a reader sees all of it or none, and nobody takes a lock. A damaged entry is a
miss, and a disk that cannot be written only costs the time to compile again.

A folder may be shared, so reading an entry runs nothing: it only fills in the type that the reader names.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

from treadle.runtime import knobs

T = TypeVar("T")

FORMAT = 1
_OURS = re.compile(r"[0-9a-f]{64}\.entry(\..*)?")  # the folder is the user's to name, and may hold anything else
_unchecked_bytes: int | None = None  # written since this process last looked at the folder's size, if it has


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


@cache
def source_digest() -> str:
    """Of treadle's source, which has its version, so that it also follows every edit of a checkout."""
    package, hasher = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        hasher.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return hasher.hexdigest()


def read(key: str, kind: type[T]) -> T | None:
    """What was written under `key`, or None if that is not there, or is not a `kind`."""
    path = _path(key)
    try:
        checksum, _, text = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(key, text):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that it is evicted last
    try:
        return msgspec.convert(json.loads(text), kind)
    except (msgspec.ValidationError, ValueError, RecursionError):
        return None


def write(key: str, value: object) -> None:
    """`value` is plain data: numbers, text and bytes, and containers and annotated records of those."""
    # msgspec's own JSON has neither infinity nor the lone surrogates of a path that is no UTF-8.
    text = json.dumps(msgspec.to_builtins(value)).encode()
    with contextlib.suppress(OSError):
        make_folder()
        _replace(_path(key), _checksum(key, text) + b"\n" + text)
        _keep_within_limit(len(text))


def _replace(path: Path, content: bytes) -> None:
    handle, temporary = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
            # The folder decides who may read, so that one user can fill a cache for others.
            other_readers = path.parent.stat().st_mode & 0o044
            os.fchmod(handle, 0o600 | other_readers)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _keep_within_limit(added_bytes: int) -> None:
    """Listing the folder is slow. A process does it at its first write, then after each sixteenth of the limit."""
    global _unchecked_bytes
    limit = knobs.cache.megabytes * 2**20
    if _unchecked_bytes is not None and _unchecked_bytes + added_bytes <= limit / 16:
        _unchecked_bytes += added_bytes
        return
    _unchecked_bytes = 0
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
    """With the temporary files that killed writers left; the least recently used first."""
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
        if limit and excess <= 0:  # with a limit of 0, empty files go too
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size


def _path(key: str) -> Path:
    return Path(knobs.cache.dir, f"{key}.entry")


def _checksum(key: str, text: bytes) -> bytes:
    return f"treadle {FORMAT} {hashlib.sha256(key.encode() + text).hexdigest()}".encode()
