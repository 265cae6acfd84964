"""Shared memory: which buffers there are, how long they live, where they lie, and which barriers guard them."""
