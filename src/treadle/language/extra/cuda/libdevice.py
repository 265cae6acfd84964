"""The device library is the same on every target."""

from treadle.language.extra.libdevice import *  # noqa: F403
