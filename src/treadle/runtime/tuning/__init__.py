"""What `autotune` is made of."""
