"""Instruction groups, the recipes that fill them, and their solver."""
