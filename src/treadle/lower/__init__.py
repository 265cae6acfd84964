"""From tiles to threads: each tile op becomes the scalar ops that one thread runs."""
