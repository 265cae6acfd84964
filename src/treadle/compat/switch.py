"""`treadle enable` and `treadle disable`: one file of treadle's own in site-packages. Triton is not touched."""

from __future__ import annotations

import site
import sysconfig
from pathlib import Path

from treadle.errors import TreadleError
from treadle.support import files

# Python runs such files in the order of their names, so this comes after those that put editable installs on the path.
NAME = "zz-treadle-enabled.pth"

# It outlives an upgrade of treadle, and so must do nothing once treadle is gone.
_TEXT = r"""# `import triton` gives treadle. To undo that, run `treadle disable`, or delete this file.
import sys; exec("try: from treadle.compat.startup import start\nexcept ImportError: pass\nelse: start(enabled=True)")
"""


def file() -> Path:
    """In this environment's site-packages; or in the user's own, if treadle is installed there."""
    users = Path(site.getusersitepackages())
    if site.ENABLE_USER_SITE and Path(__file__).is_relative_to(users):
        return users / NAME
    return Path(sysconfig.get_path("purelib"), NAME)


def enable() -> None:
    files.update(file(), lambda old: _TEXT.encode())


def disable() -> None:
    try:
        file().unlink(missing_ok=True)
    except OSError as error:
        raise TreadleError(f"cannot delete {file()}: {error.strerror}") from None
