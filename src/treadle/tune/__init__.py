"""Searches a kernel's legal schedules for the fastest, on the arguments of a real launch."""
