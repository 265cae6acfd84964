"""Functions beyond the portable language."""
