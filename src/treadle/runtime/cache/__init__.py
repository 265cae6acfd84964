"""How a variant gets compiled once: the store on disk, and the workers that fill it."""
