"""The two things that carry the choice of compiler into a new interpreter."""

import os

SITE = os.path.join(os.path.dirname(__file__), "site")  # where this folder leads the path, `triton` is treadle
VARIABLE = "TREADLE_AS_TRITON"  # 1 or 0; where it is not set, `treadle enable` decides
