"""Links LLVM's relocatable object into the shared object that HIP loads, so that no ROCm need be installed.

The input is one module, whose references are all relative to the program counter. So linking is: give each section an
address, patch the references, and add the tables through which a loader finds the kernel's descriptor. ROCm's loader
has only ever been given what `ld.lld -shared` makes, so everything goes where that would put it:

    read-only    the headers, .note, .dynsym, .gnu.hash, .hash, .dynstr, .rodata
    executable   .text
    writable     .dynamic, .relro_padding
    not loaded   debug information, .comment, .symtab, .shstrtab, .strtab

The file has no gaps, but each kind of segment starts a page of its own in memory, at the same place within the page.
If .rodata ends at 0x6c0 and .text is aligned to 256, then .text has the offset 0x700 and the address 0x1700. The
kernel's descriptor, at the address 0x680, holds the distance to that code, so its relocation writes 0x1080 there.

Safe because tests/amdsim/test_amd_linker.py holds the result against lld's, byte for byte in what is loaded, and has
AMD's comgr read it. What this linker does not know, it refuses.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from treadle.errors import CompilationError
from treadle.targets.amd.object import elf
from treadle.targets.amd.object.elf import ALLOCATED, EXECUTE, WRITE, Section, Segment, Symbol, aligned

_PT_LOAD, _PT_DYNAMIC, _PT_NOTE, _PT_PHDR, _PT_GNU_STACK, _PT_GNU_RELRO = 1, 2, 4, 6, 0x6474E551, 0x6474E552
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_GNU_HASH = 0, 4, 5, 6, 10, 11, 0x6FFFFEF5
_READABLE, _EXECUTABLE, _WRITABLE = 4, 5, 6  # a segment's permissions
_SEGMENT_COUNT, _PAGE, _HIDDEN, _BLOOM_SHIFT = 8, 0x1000, 2, 26
_LOADED = (b".note", b".rodata", b".text")


class _Patch(NamedTuple):
    relative: bool
    size: int
    shift: int = 0


# By the relocation's number in LLVM's AMDGPU usage guide. Only debug information may use the absolute ones.
_PATCHES = {
    3: _Patch(relative=False, size=8),  # ABS64
    4: _Patch(relative=True, size=4),  # REL32
    5: _Patch(relative=True, size=8),  # REL64
    6: _Patch(relative=False, size=4),  # ABS32
    10: _Patch(relative=True, size=4),  # REL32_LO
    11: _Patch(relative=True, size=4, shift=32),  # REL32_HI
}


def link(relocatable: bytes) -> bytes:
    """The loadable code object. Raises CompilationError if the module refers to something that it does not define."""
    source = elf.read(relocatable)
    note, constants, code = _loaded_sections(source.sections)
    defined = [symbol for symbol in source.symbols if symbol.section and not symbol.stands_for_section]
    exported = [symbol for symbol in defined if not symbol.is_local]

    dynamic_symbols, dynamic_names = _symbol_sections(b".dynsym", b".dynstr", exported, elf.DYNSYM, ALLOCATED)
    gnu_hash = Section(b".gnu.hash", elf.GNU_HASH, ALLOCATED, _gnu_hash_table(exported), 8, link=dynamic_symbols)
    hashes = Section(b".hash", elf.HASH, ALLOCATED, _hash_table(exported), 4, 4, link=dynamic_symbols)
    tables = dynamic_symbols, gnu_hash, hashes, dynamic_names
    dynamic = Section(b".dynamic", elf.DYNAMIC, ALLOCATED | WRITE, _dynamic_table(*tables), 8, 16, link=dynamic_names)
    padding = Section(b".relro_padding", elf.NOBITS, ALLOCATED | WRITE)
    loaded = [note, *tables, constants, code, dynamic, padding]

    # ROCm's loader takes the kernels from this table, and not from the dynamic one. Local symbols come first in it.
    local = [symbol for symbol in defined if symbol.is_local]
    everything = [*local, Symbol(b"_DYNAMIC", 0, _HIDDEN, dynamic, 0, 0), *exported]
    symbols, names = _symbol_sections(b".symtab", b".strtab", everything, elf.SYMTAB)
    titles = Section(b".shstrtab", elf.STRTAB)
    sections = [*loaded, *_unloaded_sections(source.sections), symbols, titles, names]
    titles.data = elf.string_table(section.name for section in sections)

    _place(sections)
    padding.data = bytearray(-padding.address % _PAGE)
    for relocations in source.sections:
        if relocations.kind == elf.RELA:
            _relocate(source.sections[relocations.info], relocations, source.symbols)
    dynamic.data = _dynamic_table(*tables)
    dynamic_symbols.data = elf.symbol_table(exported, dynamic_names, sections)
    symbols.data = elf.symbol_table(everything, names, sections)
    return elf.shared_object(source.header, _segments(loaded, note, dynamic, padding), sections, titles)


def as_linked(assembly: str, relocatable: bytes) -> str:
    """`assembly` without what LLVM only prints: symbols that nothing uses, and a section that holds just comments.

    An assembler and a linker then make the same code object of it.
    """
    defined = {symbol.name.decode() for symbol in elf.read(relocatable).symbols}

    def if_defined(assignment: re.Match[str]) -> str:
        return assignment[0] if assignment[1] in defined else ""

    assembly = re.sub(r'(?m)^\t\.set "?([^",]+)"?,.*\n', if_defined, assembly)
    return re.sub(r"(?m)^\t\.section\t\.AMDGPU\.csdata.*\n", "", assembly)


def _loaded_sections(sections: Sequence[Section]) -> list[Section]:
    by_name = {section.name: section for section in sections if section.flags & ALLOCATED}
    for name in by_name:
        if name not in _LOADED:
            raise CompilationError(f"the kernel needs the section {name.decode()}, which treadle cannot link")
    return [by_name[name] for name in _LOADED]


def _unloaded_sections(sections: Sequence[Section]) -> list[Section]:
    """Debug information; and the comment, in which a linker leaves its name."""
    kept = [section for section in sections if section.kind == elf.PROGBITS and not section.flags & ALLOCATED]
    kept = [section for section in kept if section.name != b".note.GNU-stack"]  # a segment says the same
    comment = next((section for section in kept if section.name == b".comment"), None)
    if comment is None:
        comment = Section(b".comment", elf.PROGBITS, elf.MERGE | elf.STRINGS, entry_size=1)
        kept.append(comment)
    comment.data += b"Linker: treadle\0"
    return kept


def _symbol_sections(
    title: bytes, names_title: bytes, symbols: Sequence[Symbol], kind: int, flags: int = 0
) -> tuple[Section, Section]:
    """A table with room for `symbols`, whose addresses are not yet known; and their names."""
    names = Section(names_title, elf.STRTAB, flags, elf.string_table(symbol.name for symbol in symbols))
    room = bytearray(elf.SYMBOL.size * (1 + len(symbols)))
    first_global = 1 + sum(symbol.is_local for symbol in symbols)
    return Section(title, kind, flags, room, 8, elf.SYMBOL.size, link=names, info=first_global), names


def _hash_table(symbols: Sequence[Symbol]) -> bytearray:
    """System V's: each bucket names its last symbol, and each symbol the one before it in its bucket."""
    count = 1 + len(symbols)
    buckets, chain = [0] * count, [0] * count
    for index, symbol in enumerate(symbols, 1):
        code = 0
        for byte in symbol.name:
            code = (code << 4) + byte
            code = (code ^ (code >> 24 & 0xF0)) & 0x0FFFFFFF
        bucket = code % count
        chain[index] = buckets[bucket]
        buckets[bucket] = index
    return bytearray(struct.pack(f"<{2 + 2 * count}I", count, count, *buckets, *chain))


def _gnu_hash_table(symbols: Sequence[Symbol]) -> bytearray:
    """With one bucket, and one word of Bloom filter: only a kernel and its descriptor are exported."""
    bloom, chain = 0, []
    for symbol in symbols:
        code = 5381
        for byte in symbol.name:
            code = (code * 33 + byte) % 2**32
        bloom |= 1 << (code % 64)
        bloom |= 1 << ((code >> _BLOOM_SHIFT) % 64)
        chain.append(code & ~1)
    chain[-1] |= 1  # the bucket ends here
    buckets = first_symbol = bloom_words = 1
    fields = buckets, first_symbol, bloom_words, _BLOOM_SHIFT, bloom, first_symbol, *chain
    return bytearray(struct.pack(f"<4IQ{1 + len(chain)}I", *fields))


def _dynamic_table(symbols: Section, gnu_hash: Section, hashes: Section, names: Section) -> bytearray:
    entries = {
        _DT_SYMTAB: symbols.address,
        _DT_SYMENT: elf.SYMBOL.size,
        _DT_STRTAB: names.address,
        _DT_STRSZ: len(names.data),
        _DT_GNU_HASH: gnu_hash.address,
        _DT_HASH: hashes.address,
        _DT_NULL: 0,
    }
    return bytearray(b"".join(struct.pack("<QQ", *entry) for entry in entries.items()))


def _permissions(section: Section) -> int:
    if section.flags & EXECUTE:
        return _EXECUTABLE
    return _WRITABLE if section.flags & WRITE else _READABLE


def _place(sections: Sequence[Section]) -> None:
    """The file has no gaps. Where the permissions change, the addresses move on to a page of their own."""
    offset = address = elf.HEADER.size + elf.SEGMENT.size * _SEGMENT_COUNT
    permissions = _READABLE
    for section in sections:
        section.offset = aligned(offset, section.alignment)
        offset = section.offset + section.file_size
        if not section.flags & ALLOCATED:
            continue
        if _permissions(section) != permissions:
            permissions = _permissions(section)
            address = aligned(address, _PAGE) + address % _PAGE
        section.address = aligned(address, section.alignment)
        address = section.address + len(section.data)


def _segment(kind: int, permissions: int, first: Section, last: Section, alignment: int) -> Segment:
    file_size = last.offset + last.file_size - first.offset
    memory_size = last.address + len(last.data) - first.address
    return Segment(kind, permissions, first.offset, first.address, file_size, memory_size, alignment)


def _segments(loaded: Sequence[Section], note: Section, dynamic: Section, padding: Section) -> list[Segment]:
    start, size = elf.HEADER.size, elf.SEGMENT.size * _SEGMENT_COUNT
    segments = [Segment(_PT_PHDR, _READABLE, start, start, size, size, 8)]
    headers = Section(b"", elf.PROGBITS, ALLOCATED)  # they are loaded too, from the start of the file
    for permissions, group in groupby([headers, *loaded], _permissions):
        members = list(group)
        segments.append(_segment(_PT_LOAD, permissions, members[0], members[-1], _PAGE))
    return [
        *segments,
        _segment(_PT_DYNAMIC, _WRITABLE, dynamic, dynamic, dynamic.alignment),
        _segment(_PT_GNU_RELRO, _READABLE, dynamic, padding, 1),
        Segment(_PT_GNU_STACK, _WRITABLE),
        _segment(_PT_NOTE, _READABLE, note, note, note.alignment),
    ]


def _relocate(section: Section, relocations: Section, symbols: Sequence[Symbol]) -> None:
    for offset, kind, index, addend in elf.RELOCATION.iter_unpack(relocations.data):
        symbol, patch = symbols[index], _PATCHES.get(kind)
        name = symbol.name.decode(errors="replace")
        if symbol.section is None:
            raise CompilationError(f"the kernel refers to `{name}`, which nothing defines")
        if patch is None or (section.flags & ALLOCATED and not patch.relative):
            raise CompilationError(f"the kernel needs the loader to supply the address of `{name}` (relocation {kind})")
        value = symbol.address + addend
        if patch.relative:
            value -= section.address + offset
        field = (value >> patch.shift) % 256**patch.size
        section.data[offset : offset + patch.size] = field.to_bytes(patch.size, "little")
