"""What the compiler knows of each chip: its limits, memories and engines."""
