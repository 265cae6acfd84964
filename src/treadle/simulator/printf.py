"""C's `printf`, for arguments that each decoder fetches in its own way."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

_CONVERSION = re.compile(rb"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z)?([a-zA-Z%])")


def printf(form: bytes, fetch: Callable[[str], Any], string_at: Callable[[int], bytes]) -> None:
    """`fetch` gives the next argument, as the type that its code has in the module `struct`."""

    def convert(match: re.Match[bytes]) -> bytes:
        flags, length, letter = match[1], match[2], match[3]
        if letter == b"%":
            return b"%"
        value = fetch(_struct_code(letter, length))
        if letter in b"aA":
            return str(value.hex()).encode()
        value = string_at(value) if letter == b"s" else value
        return bytes((b"%#" + flags + b"x" if letter == b"p" else b"%" + flags + letter) % value)

    sys.stdout.write(_CONVERSION.sub(convert, form).decode(errors="replace"))


def _struct_code(letter: bytes, length: bytes) -> str:
    """Of the value that a conversion of printf takes."""
    if letter in b"aAeEfFgG":
        return "d"
    is_wide = letter in b"ps" or length in (b"l", b"ll", b"z")
    signed = "q" if is_wide else "i"
    return signed if letter in b"di" else signed.upper()
