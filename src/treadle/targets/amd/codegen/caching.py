"""What `cache_modifier` and `volatile` ask of a global access, in its buffer form and in its global form.

| Access                      | gfx942 and gfx950: buffer, global | gfx90a  |
| load .cg or .cs; store .cs  | sc0 nt, nt                        | glc slc |
| load .cv or volatile        | sc0 sc1                           | glc     |
| store .wt                   | sc0 sc1                           |         |

These are Triton's bits, but that it leaves them off a volatile buffer load, and off all buffer accesses of gfx90a.
"""

from __future__ import annotations

from treadle.ir import Op

_SC0, _NT, _SC1 = 1, 2, 16  # of a buffer access; on gfx90a the first two are glc and slc, and there is no third


def is_coherent(op: Op) -> bool:
    """Whether the access goes past every cache. To LLVM, that is a volatile one."""
    return bool(op.attrs.get("volatile")) or op.attrs.get("cache") in (".cv", ".wt")


def is_streaming(op: Op) -> bool:
    """Whether its data will not be used again. To LLVM, that is a nontemporal access."""
    modifiers = (".cs",) if op.opcode == "store_global" else (".cg", ".cs")
    return op.attrs.get("cache") in modifiers


def buffer_bits(op: Op, chip: str) -> int:
    if not is_coherent(op):
        return _SC0 | _NT if is_streaming(op) else 0
    if chip != "gfx90a":
        return _SC0 | _SC1
    return _SC0 if op.opcode == "load_global" else 0  # its first cache always writes through
