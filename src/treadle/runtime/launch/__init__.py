"""From a call's arguments, grid and options to a launch."""
