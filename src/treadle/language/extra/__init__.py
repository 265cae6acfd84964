"""Functions beyond the portable language."""

from treadle.language.extra import cuda, hip, libdevice

__all__ = ["cuda", "hip", "libdevice"]
