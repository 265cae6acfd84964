"""Rewrites of the tile IR that know no target."""
