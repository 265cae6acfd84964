"""Under `treadle run`, this folder leads the path, so `import triton` comes here, in child processes too."""

import sys

from treadle.compat.alias import install

del sys.modules[__name__]
install()
