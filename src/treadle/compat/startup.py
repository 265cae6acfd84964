"""Decides, as an interpreter starts, whether `import triton` is to give treadle. It imports no more of treadle.

If so, the folder SITE leads the path, and nothing else happens until the program imports `triton` from there.
Three files call this module: the wheel's `treadle.pth`, SITE's `sitecustomize`, and the file of `treadle enable`.
"""

import os
import sys

from treadle.compat.choice import SITE, VARIABLE


def start(enabled: bool = False) -> None:
    choice = os.environ.get(VARIABLE, "")
    if choice not in ("0", "1") and not enabled:
        return
    sys.path[:] = [folder for folder in sys.path if folder != SITE]
    if choice != "0":
        sys.path.insert(0, SITE)
    if choice == "1":
        from treadle.compat import children

        children.inherit()
