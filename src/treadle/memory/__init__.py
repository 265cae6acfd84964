"""Memory on the chip: which buffers there are, how long they live, where they lie, and which barriers guard them."""
