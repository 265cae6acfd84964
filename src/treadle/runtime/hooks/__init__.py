"""Triton's ways for a program to watch compiling, to put it off, and to repeat it in another process."""
