"""Reads and writes the records of a 64-bit, little-endian ELF file, as the System V ABI lays them out."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

HEADER, SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
SECTION, SYMBOL, RELOCATION = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")

# The kinds of section, and their flags.
PROGBITS, SYMTAB, STRTAB, RELA, HASH, DYNAMIC, NOTE, NOBITS, DYNSYM, GNU_HASH = 1, 2, 3, 4, 5, 6, 7, 8, 11, 0x6FFFFFF6
WRITE, ALLOCATED, EXECUTE, MERGE, STRINGS = 1, 2, 4, 0x10, 0x20

_SHARED_OBJECT, _ABSOLUTE_INDEX, _SECTION_SYMBOL = 3, 0xFFF1, 3


class Header(NamedTuple):
    identity: bytes  # with the version of AMD's ABI
    kind: int
    machine: int
    version: int
    entry: int
    segments_offset: int
    sections_offset: int
    flags: int  # the chip
    header_size: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    titles_index: int


@dataclass(eq=False)
class Section:
    name: bytes
    kind: int
    flags: int = 0
    data: bytearray = field(default_factory=bytearray)  # of a NOBITS section: zeros, which the file leaves out
    alignment: int = 1
    entry_size: int = 0
    link: Section | None = None
    info: int = 0
    offset: int = 0
    address: int = 0

    @property
    def file_size(self) -> int:
        return 0 if self.kind == NOBITS else len(self.data)


ABSOLUTE = Section(b"", 0)  # where a symbol that is a plain number lies


class Symbol(NamedTuple):
    name: bytes
    info: int  # the binding in the high four bits, and the kind in the low four
    visibility: int
    section: Section | None  # None if it is undefined
    value: int  # counted from the start of its section
    size: int

    @property
    def is_local(self) -> bool:
        return self.info >> 4 == 0

    @property
    def stands_for_section(self) -> bool:
        return self.info & 0xF == _SECTION_SYMBOL

    @property
    def address(self) -> int:
        assert self.section is not None
        return self.section.address + self.value


class Segment(NamedTuple):
    kind: int
    permissions: int
    offset: int = 0
    address: int = 0
    file_size: int = 0
    memory_size: int = 0
    alignment: int = 0


class Relocatable(NamedTuple):
    header: Header
    sections: list[Section]  # by index, so the first is the null section
    symbols: list[Symbol]  # likewise


def read(image: bytes) -> Relocatable:
    header = Header(*HEADER.unpack_from(image))
    sections = _read_sections(image, header)
    table = next(section for section in sections if section.kind == SYMTAB)
    assert table.link is not None
    homes = dict(enumerate(sections[1:], 1)) | {_ABSOLUTE_INDEX: ABSOLUTE}
    symbols = [
        Symbol(_string_at(table.link.data, name), info, visibility, homes.get(home), value, size)
        for name, info, visibility, home, value, size in SYMBOL.iter_unpack(table.data)
    ]
    return Relocatable(header, sections, symbols)


def _read_sections(image: bytes, header: Header) -> list[Section]:
    start = header.sections_offset
    sections, names, links = [], [], []
    for row in SECTION.iter_unpack(image[start : start + header.section_count * SECTION.size]):
        name, kind, flags, _, offset, size, link, info, alignment, entry_size = row
        data = bytearray(size) if kind == NOBITS else bytearray(image[offset : offset + size])
        sections.append(Section(b"", kind, flags, data, max(alignment, 1), entry_size, info=info))
        names.append(name)
        links.append(link)
    for section, name, link in zip(sections, names, links, strict=True):
        section.name = _string_at(sections[header.titles_index].data, name)
        section.link = sections[link] if link else None
    return sections


def _string_at(table: bytearray, offset: int) -> bytes:
    return bytes(table[offset : table.index(0, offset)])


def string_table(names: Iterable[bytes]) -> bytearray:
    return bytearray(b"\0" + b"".join(name + b"\0" for name in names))


def _offset_in(table: Section, name: bytes) -> int:
    return table.data.index(b"\0" + name + b"\0") + 1


def symbol_table(symbols: Sequence[Symbol], names: Section, sections: Sequence[Section]) -> bytearray:
    """The null symbol, and then `symbols`. `sections` are the file's, without the null section."""
    table = bytearray(SYMBOL.size)
    for symbol in symbols:
        home = _ABSOLUTE_INDEX if symbol.section is ABSOLUTE else sections.index(symbol.section) + 1
        name = _offset_in(names, symbol.name)
        table += SYMBOL.pack(name, symbol.info, symbol.visibility, home, symbol.address, symbol.size)
    return table


def aligned(number: int, alignment: int) -> int:
    return number + -number % alignment


def shared_object(like: Header, segments: Sequence[Segment], sections: Sequence[Section], titles: Section) -> bytes:
    """The file, for sections that have their offsets. `titles` is the one that holds their names."""
    image = bytearray(aligned(sections[-1].offset + sections[-1].file_size, 8))
    header = like._replace(
        kind=_SHARED_OBJECT,
        segments_offset=HEADER.size,
        segment_size=SEGMENT.size,
        segment_count=len(segments),
        sections_offset=len(image),
        section_count=len(sections) + 1,
        titles_index=sections.index(titles) + 1,
    )
    HEADER.pack_into(image, 0, *header)
    for position, (kind, permissions, offset, address, *sizes) in enumerate(segments):
        at = HEADER.size + position * SEGMENT.size
        SEGMENT.pack_into(image, at, kind, permissions, offset, address, address, *sizes)
    image += bytes(SECTION.size)
    for section in sections:
        image[section.offset : section.offset + section.file_size] = section.data[: section.file_size]
        place = section.address, section.offset, len(section.data)
        link = sections.index(section.link) + 1 if section.link else 0
        identity = _offset_in(titles, section.name), section.kind, section.flags
        image += SECTION.pack(*identity, *place, link, section.info, section.alignment, section.entry_size)
    return bytes(image)
