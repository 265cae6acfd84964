"""The way from tile IR to a binary."""

from treadle.compiler.program import Program

__all__ = ["Program"]
