"""How a variant gets compiled once: the store on disk, the workers, and Triton's hooks into that."""
