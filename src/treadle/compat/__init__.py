"""The `triton` alias, and the private corners of Triton that libraries touch."""
