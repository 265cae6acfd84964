"""Links LLVM's relocatable object into the shared object that HIP loads, so that no ROCm need be installed.

The input is one module, whose references are all relative to the program counter. So linking is: give each section an
address, patch the references, and add the dynamic tables through which the loader finds the kernel's descriptor.
An address is also the offset in the file.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from treadle.errors import CompilationError

# Numbers and layouts from the System V ABI and from LLVM's AMDGPU usage guide.
_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SECTION, _SYMBOL, _RELOCATION = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
_PROGBITS, _SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _NOTE, _NOBITS, _DYNSYM = 1, 2, 3, 4, 5, 6, 7, 8, 11
_WRITE, _ALLOCATED, _EXECUTE = 1, 2, 4
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE, _PT_PHDR = 1, 2, 4, 6
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
_PERMISSIONS = {0: 4, _EXECUTE: 5, _WRITE: 6}  # of a segment, by its sections' flags; also the order in the file
_SHARED_OBJECT, _ABSOLUTE, _PAGE = 3, 0xFFF1, 0x1000


class _Patch(NamedTuple):
    relative: bool
    size: int
    shift: int = 0


# ABS64, REL32, REL64, ABS32, REL32_LO and REL32_HI. Only debug information may use the absolute ones.
_PATCHES = {
    3: _Patch(False, 8), 4: _Patch(True, 4), 5: _Patch(True, 8), 6: _Patch(False, 4),
    10: _Patch(True, 4), 11: _Patch(True, 4, 32),
}  # fmt: skip


@dataclass(eq=False)
class _Section:
    name: bytes
    kind: int
    flags: int
    data: bytearray
    alignment: int = 1
    entry_size: int = 0
    link: _Section | None = None
    info: int = 0
    offset: int = 0

    @property
    def address(self) -> int:
        return self.offset if self.flags & _ALLOCATED else 0

    @property
    def permissions(self) -> int:
        """Those of its segment. What is not loaded sorts last."""
        return _PERMISSIONS[self.flags & (_WRITE | _EXECUTE)] if self.flags & _ALLOCATED else 8


class _Symbol(NamedTuple):
    name: bytes
    info: int
    visibility: int
    section: _Section | None  # None if it is undefined
    value: int
    size: int


def link(relocatable: bytes) -> bytes:
    """The loadable code object. Raises CompilationError if the module refers to something that it does not define."""
    header = _HEADER.unpack_from(relocatable)
    inputs = _read_sections(relocatable, header[6], header[12], header[13])
    symbols = _read_symbols(inputs)
    kept = [s for s in inputs if s.kind in (_PROGBITS, _NOTE) and (s.data or s.flags & _ALLOCATED)]
    exported = [symbol for symbol in symbols if symbol.info >> 4 and symbol.section in kept]

    names, name_offsets = _string_table([symbol.name for symbol in exported])
    strings = _Section(b".dynstr", _STRTAB, _ALLOCATED, names)
    table = _Section(b".dynsym", _DYNSYM, _ALLOCATED, bytearray(_SYMBOL.size * (len(exported) + 1)), 8, 24, strings, 1)
    # One bucket, chained from the last symbol to the first: there are only two or three.
    chain = struct.pack(f"<{len(exported) + 4}I", 1, len(exported) + 1, len(exported), 0, *range(len(exported)))
    hashes = _Section(b".hash", _HASH, _ALLOCATED, bytearray(chain), 4, 4, table)
    dynamic = _Section(b".dynamic", _DYNAMIC, _ALLOCATED | _WRITE, bytearray(16 * 6), 8, 16, strings)
    titles = _Section(b".shstrtab", _STRTAB, 0, bytearray())
    outputs = sorted([table, hashes, strings, *kept, dynamic, titles], key=lambda section: section.permissions)
    titles.data, title_offsets = _string_table([section.name for section in outputs])
    index = {section: position for position, section in enumerate(outputs, 1)}

    segment_count = len(_segments(outputs))
    end = _place(outputs, _HEADER.size + _SEGMENT.size * segment_count)
    for section in inputs:
        if section.kind == _RELA and inputs[section.info] in kept:
            _relocate(inputs[section.info], section, symbols)
    for position, (symbol, name) in enumerate(zip(exported, name_offsets, strict=True), 1):
        assert symbol.section is not None
        place = index[symbol.section], symbol.section.address + symbol.value
        _SYMBOL.pack_into(table.data, _SYMBOL.size * position, name, *symbol[1:3], *place, symbol.size)
    struct.pack_into(
        "<10Q", dynamic.data, 0, _DT_SYMTAB, table.address, _DT_SYMENT, _SYMBOL.size,
        _DT_STRTAB, strings.address, _DT_STRSZ, len(strings.data), _DT_HASH, hashes.address,
    )  # fmt: skip

    image = bytearray(end + _SECTION.size)
    _HEADER.pack_into(
        image, 0, header[0], _SHARED_OBJECT, *header[2:4], 0, _HEADER.size, end, header[7],
        _HEADER.size, _SEGMENT.size, segment_count, _SECTION.size, len(outputs) + 1, index[titles],
    )  # fmt: skip
    image[_HEADER.size : _HEADER.size + _SEGMENT.size * segment_count] = b"".join(_segments(outputs))
    for section, title in zip(outputs, title_offsets, strict=True):
        image[section.offset : section.offset + len(section.data)] = section.data
        image += _SECTION.pack(
            title, section.kind, section.flags, section.address, section.offset, len(section.data),
            index[section.link] if section.link else 0, section.info, section.alignment, section.entry_size,
        )  # fmt: skip
    return bytes(image)


def _string_at(table: bytes | bytearray, offset: int) -> bytes:
    return bytes(table[offset : table.index(0, offset)])


def _string_table(names: list[bytes]) -> tuple[bytearray, list[int]]:
    table, offsets = bytearray(1), []
    for name in names:
        offsets.append(len(table))
        table += name + b"\0"
    return table, offsets


def _read_sections(elf: bytes, start: int, count: int, titles: int) -> list[_Section]:
    rows = list(_SECTION.iter_unpack(elf[start : start + count * _SECTION.size]))
    sections = []
    for name, kind, flags, _, offset, size, _, info, alignment, entry_size in rows:
        title = _string_at(elf, rows[titles][4] + name)
        kind, data = (_PROGBITS, bytes(size)) if kind == _NOBITS else (kind, elf[offset : offset + size])
        sections.append(_Section(title, kind, flags, bytearray(data), max(alignment, 1), entry_size, info=info))
    for section, row in zip(sections, rows, strict=True):
        section.link = sections[row[6]] if row[6] else None
    return sections


def _read_symbols(sections: list[_Section]) -> list[_Symbol]:
    table = next(section for section in sections if section.kind == _SYMTAB)
    assert table.link is not None
    homes = dict(enumerate(sections[1:], 1)) | {_ABSOLUTE: _Section(b"", 0, 0, bytearray())}
    return [
        _Symbol(_string_at(table.link.data, name), info, visibility, homes.get(home), value, size)
        for name, info, visibility, home, value, size in _SYMBOL.iter_unpack(table.data)
    ]


def _place(sections: list[_Section], offset: int) -> int:
    """Give each section its offset, on a new page wherever the permissions change. Gives the end."""
    permissions = sections[0].permissions
    for section in sections:
        new_page = section.flags & _ALLOCATED and section.permissions != permissions
        section.offset = offset + -offset % (_PAGE if new_page else section.alignment)
        offset, permissions = section.offset + len(section.data), section.permissions
    return offset + -offset % 8


def _segments(sections: list[_Section]) -> list[bytes]:
    spans = []
    loaded = [section for section in sections if section.flags & _ALLOCATED]
    for permissions, group in groupby(loaded, key=lambda section: section.permissions):
        members = list(group)
        start = 0 if members[0] is loaded[0] else members[0].offset  # the first holds the headers too
        spans.append((_PT_LOAD, permissions, start, members[-1].offset + len(members[-1].data) - start, _PAGE))
    for section in loaded:
        if kind := {_DYNAMIC: _PT_DYNAMIC, _NOTE: _PT_NOTE}.get(section.kind):
            spans.append((kind, section.permissions, section.offset, len(section.data), section.alignment))
    spans.insert(0, (_PT_PHDR, _PERMISSIONS[0], _HEADER.size, _SEGMENT.size * (len(spans) + 1), 8))
    return [_SEGMENT.pack(kind, flags, at, at, at, size, size, align) for kind, flags, at, size, align in spans]


def _relocate(section: _Section, relocations: _Section, symbols: list[_Symbol]) -> None:
    for offset, kind, index, addend in _RELOCATION.iter_unpack(relocations.data):
        symbol, patch = symbols[index], _PATCHES.get(kind)
        name = symbol.name.decode(errors="replace")
        if symbol.section is None:
            raise CompilationError(f"the kernel refers to `{name}`, which nothing defines")
        if patch is None or (section.flags & _ALLOCATED and not patch.relative):
            raise CompilationError(f"the kernel needs the loader to supply the address of `{name}` (relocation {kind})")
        value = symbol.section.address + symbol.value + addend - (section.address + offset if patch.relative else 0)
        field = (value >> patch.shift) % 256**patch.size
        section.data[offset : offset + patch.size] = field.to_bytes(patch.size, "little")
