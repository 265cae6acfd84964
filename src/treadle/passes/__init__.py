"""Rewrites and analyses of the tile IR that know no target."""
