"""Random, well-typed kernels, each compiled and compared with the tile interpreter: `python -m treadle.fuzz`."""
