"""HIP's side of its buffered `printf`: it sets a buffer up before a launch, and prints the records in it afterwards."""

from __future__ import annotations

import re
import struct
from typing import Any

import numpy as np

from treadle.simulator.block import Launch
from treadle.simulator.faults import SimulationError
from treadle.simulator.memory import host_buffer
from treadle.simulator.printf import printf

BUFFER_BYTES = 4 << 20
_HEADER = struct.Struct("<II")  # the bytes that are used, and those that may be
_RECORD = struct.Struct("<IQ")  # its size above two flags, and its format's key
_HAS_KEY = 2  # the flags of a record for the standard output, whose format is in the metadata


class PrintBuffer:
    def __init__(self, metadata: str) -> None:
        entries = re.findall(r"(?m)^  - '0:0:([0-9a-f]+),(.*)'$", metadata)
        self.formats = {int(key, 16): form.replace("''", "'").replace(r"\n", "\n").encode() for key, form in entries}
        self.region, self.bytes = host_buffer("the buffer of printf", bytes(BUFFER_BYTES if entries else _HEADER.size))
        self._empty()

    def _empty(self) -> None:
        self.bytes[:] = 0
        self.bytes[: _HEADER.size] = np.frombuffer(_HEADER.pack(0, self.bytes.size - _HEADER.size), np.uint8)

    def print(self, launch: Launch, has_ended: bool) -> None:
        """After a fault, the last records may be unwritten."""
        used, _ = _HEADER.unpack_from(self.bytes.data)
        records, start = self.bytes[_HEADER.size :][:used].tobytes(), 0
        self._empty()
        while start < used:
            control, key = _RECORD.unpack_from(records[start : start + _RECORD.size].ljust(_RECORD.size, b"\0"))
            size, flags = divmod(control, 4)
            if flags != _HAS_KEY or key not in self.formats or size < _RECORD.size or start + size > len(records):
                if has_ended:
                    raise SimulationError("undefined", f"the buffer of printf has no whole record at byte {start}")
                return
            self._print_record(launch, self.formats[key], records[start + _RECORD.size : start + size])
            start += size

    def _print_record(self, launch: Launch, form: bytes, arguments: bytes) -> None:
        offsets = iter(range(0, len(arguments), 8))

        def fetch(code: str) -> Any:
            return struct.unpack_from(code, arguments, next(offsets))[0]

        printf(form, fetch, launch.memory.string)
