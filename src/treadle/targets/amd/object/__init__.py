"""Code objects that ROCm loads."""
