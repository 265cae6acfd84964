"""The place where kernels written for AMD's GPUs look for the device library."""

from treadle.language.extra.hip import libdevice

__all__ = ["libdevice"]
