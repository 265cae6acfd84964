"""Which thread holds which element of a tile, and where in shared memory it lies."""
