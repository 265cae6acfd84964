"""A linked code object is read as a loader would: through its segments and dynamic tables alone."""

import struct

import pytest
from waves import CHIPS, machine, module

from treadle.errors import CompilationError
from treadle.targets.amd.linker import link

TABLE = struct.pack("<4i", 11, 22, 33, 44)
LOOK_UP = """%at = getelementptr i32, ptr addrspace(4) @table, i32 %lane
    %value = load i32, ptr addrspace(4) %at
    store i32 %value, ptr addrspace(1) %out"""


def relocatable(chip, table):
    return machine(chip).emit_object(module("ptr addrspace(1) %out", LOOK_UP, table))


def load(image):
    """The memory image, the permissions of its bytes, and the exported symbols' addresses."""
    kind, start, count = struct.unpack_from("<16xH14xQ16xH", image)
    assert kind == 3
    segments = [struct.unpack_from("<IIQQ8xQQQ", image, start + 56 * at) for at in range(count)]
    memory, permissions = bytearray(1 << 16), bytearray(1 << 16)
    for kind, flags, offset, address, size, _, alignment in segments:
        if kind == 1:
            assert offset % alignment == address % alignment
            memory[address : address + size] = image[offset : offset + size]
            permissions[address : address + size] = bytes([flags]) * size
    spans = {kind: memory[address : address + size] for kind, _, _, address, size, *_ in segments}
    assert b"amdhsa.kernels" in spans[4]
    dynamic, symbols = dict(struct.iter_unpack("<QQ", spans[2])), {}
    buckets, _, index = struct.unpack_from("<3I", memory, dynamic[4])
    while index:
        name, address = struct.unpack_from("<I4xQ", memory, dynamic[6] + 24 * index)
        symbols[memory[dynamic[5] + name :].split(b"\0")[0].decode()] = address
        (index,) = struct.unpack_from("<I", memory, dynamic[4] + 4 * (2 + buckets + index))
    return memory, permissions, symbols


@pytest.mark.parametrize("chip", CHIPS)
def test_the_descriptor_leads_to_the_code_and_the_code_to_its_table(chip):
    source = relocatable(chip, "@table = internal addrspace(4) constant [4 x i32] [i32 11, i32 22, i32 33, i32 44]")
    image = link(source)
    memory, permissions, symbols = load(image)
    entry, descriptor = symbols["probe"], symbols["probe.kd"]
    assert (image[:16], image[48:52]) == (source[:16], source[48:52])  # the ABI's version, and the chip
    assert (entry % 256, descriptor % 64, permissions[entry], permissions[descriptor]) == (0, 0, 5, 4)
    assert descriptor + struct.unpack_from("<q", memory, descriptor + 16)[0] == entry

    # s_getpc_b64 gives the address after itself, and two additions with literals follow.
    after = next(at for at in range(entry + 4, entry + 256, 4) if memory[at - 3] == 0x1C and memory[at - 1] == 0xBE)
    low, high = struct.unpack_from("<4xI4xi", memory, after)
    assert memory[after + (high << 32) + low :].startswith(TABLE)


def test_an_undefined_symbol_is_named():
    with pytest.raises(CompilationError, match="`table`, which nothing defines"):
        link(relocatable("gfx942", "@table = external hidden addrspace(4) constant [4 x i32]"))
