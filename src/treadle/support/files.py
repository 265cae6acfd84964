"""Writes the files that users name, so that no mistake in a command and no failure costs them what they had."""

from __future__ import annotations

import fcntl
import os
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.errors import TreadleError

Edit = Callable[[bytes], bytes]
"""Gives a file's new content from its old, which is empty for a new file. It raises if the old is not to be lost."""


class CannotWrite(TreadleError):
    """A file is as it was, because writing it failed or would have destroyed something."""


def is_same(first: str | Path, second: str | Path) -> bool:
    """Whether two paths name one file, which need not exist yet."""
    try:
        return os.path.samefile(first, second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def check(path: Path, edit: Edit) -> None:
    """Raise whatever can be foreseen of `update`, and write nothing."""
    with _explained(path):
        if not _is_stream(path):
            edit(_content(path))


def update(path: Path, edit: Edit) -> None:
    """Replace a file in one step. A symbolic link stays one, and the file keeps its owner and its permissions."""
    with _explained(path):
        if _is_stream(path):
            path.write_bytes(edit(b""))
            return
        real = Path(os.path.realpath(path))
        with _locked(real.parent):
            old = _content(path)
            new = edit(old)
            if new != old:
                _replace(real, new)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotWrite(f"cannot write {path}: {error.strerror}") from None
    except TreadleError as error:
        raise CannotWrite(f"cannot write {path}: {error}") from None


def _is_stream(path: Path) -> bool:
    """A pipe or a device has no content to keep, and must not be replaced by a file."""
    return path.is_fifo() or path.is_char_device()


def _content(path: Path) -> bytes:
    """Of a file that may be replaced."""
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise CannotWrite(f"there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise CannotWrite(f"the folder {folder} is read-only")
    try:
        status = path.stat()
    except FileNotFoundError:
        return b""
    if not os.access(path, os.W_OK):
        raise CannotWrite("it is read-only")
    for what, other in _files_in_use():
        with suppress(OSError):
            if os.path.samestat(status, os.stat(other)):
                raise CannotWrite(f"it is {what}")
    return path.read_bytes()


def _files_in_use() -> Iterator[tuple[str, str | int]]:
    yield "where standard output goes", 1
    yield "where standard error goes", 2
    for name, module in sys.modules.copy().items():
        with suppress(AttributeError, KeyError):
            file = object.__getattribute__(module, "__dict__")["__file__"]  # `getattr` would load a lazy module
            if isinstance(file, str):
                yield f"the source of the module {name}", file


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Processes that edit one file take turns. The lock is the folder's, since the file is about to be another."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".treadle-{secrets.token_hex(8)}")
    try:
        with open(temporary, "xb") as file:
            if path.exists():
                _copy_permissions(path.stat(), file.fileno())
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(status: os.stat_result, descriptor: int) -> None:
    with suppress(OSError):  # a member of the group may set that, and only root may set the owner
        os.fchown(descriptor, -1, status.st_gid)
        os.fchown(descriptor, status.st_uid, -1)
    with suppress(OSError):  # some file systems have no permissions
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
