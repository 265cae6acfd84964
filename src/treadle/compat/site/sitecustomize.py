"""Does the work of `treadle.pth` for a treadle that is only on the path. Then runs the file that this one hides."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

try:
    from treadle.compat.startup import start
except ImportError:  # another Python's; `triton.py` says so, if it comes to that
    pass
else:
    start()

others = [folder for folder in sys.path if not folder.endswith(os.path.join("treadle", "compat", "site"))]
if hidden := PathFinder.find_spec(__name__, others):
    sys.modules[__name__] = module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules[__name__])
