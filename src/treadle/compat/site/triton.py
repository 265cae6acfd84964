"""Under `treadle run` or `treadle enable`, this folder leads the path, so `import triton` comes here."""

import sys
from importlib.util import find_spec

if find_spec("treadle") is None:
    raise RuntimeError(  # an ImportError would be taken to mean that there is no Triton, and go unseen
        f"`import triton` is to give treadle, which {sys.executable} does not have: install it there, "
        "or start this process without treadle's folder on PYTHONPATH"
    )

from treadle.compat.alias import install

del sys.modules[__name__]
install()
