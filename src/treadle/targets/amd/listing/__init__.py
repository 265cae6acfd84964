"""Reads finished AMDGCN: its blocks, its loops and the barriers before them."""
