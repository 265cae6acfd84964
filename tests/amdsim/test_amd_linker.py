"""Code objects, against lld's for the same assembly. pyelftools and AMD's comgr read them, and nothing of ours does.

Debian has the tools as llvm-22, lld-22, libamd-comgr2 and rocm-device-libs. `benchmarks/amd.py objects` runs these
checks on the whole yardstick.
"""

import io
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import comgr
import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from waves import CHIPS, machine, module
from yardstick_cases import CASES

import treadle
import treadle.language as tl
from treadle.errors import CompilationError
from treadle.targets.amd.codegen import library
from treadle.targets.amd.object.linker import as_linked, link

ASSEMBLER, LLD = shutil.which("llvm-mc-22"), shutil.which("ld.lld-22")
needs_lld = pytest.mark.skipif(not (ASSEMBLER and LLD), reason="needs llvm-mc-22 and ld.lld-22")
needs_comgr = pytest.mark.skipif(not comgr.LIBRARY, reason="needs libamd_comgr")
needs_ocml = pytest.mark.skipif(not library.ocml_path().is_file(), reason="needs ROCm's ocml.bc")

TABLE = "@table = internal addrspace(4) constant [4 x i32] [i32 11, i32 22, i32 33, i32 44]"
LOOK_UP = """%at = getelementptr i32, ptr addrspace(4) @table, i32 %lane
    %value = load i32, ptr addrspace(4) %at
    store i32 %value, ptr addrspace(1) %out"""


@treadle.jit
def bessel(numbers):
    at = numbers + tl.arange(0, 64)
    tl.store(at, tl.extra.libdevice.j0(tl.load(at)) + tl.num_programs(0))


def with_table(chip, table=TABLE):
    """The assembly and the relocatable object. Generating code changes a module, so each has its own."""
    return [
        emit(module("ptr addrspace(1) %out", LOOK_UP, table))
        for emit in (machine(chip).emit_assembly, machine(chip).emit_object)
    ]


@cache
def binary_of(name, chip):
    with mock.patch.dict("os.environ", TREADLE_TARGET=chip), mock.patch("treadle.simulator.simulate"):
        if name == "bessel":
            return bessel[(1,)](np.zeros(64)).binary
        case = CASES[name]("cpu")
        return case.launch(**case.config).binary


def linked_by_lld(assembly, chip):
    with tempfile.TemporaryDirectory() as folder:
        command = [ASSEMBLER, "-triple=amdgcn-amd-amdhsa", f"-mcpu={chip}", "-filetype=obj", "-o", "kernel.o"]
        subprocess.run(command, input=assembly.encode(), cwd=folder, check=True)
        subprocess.run([LLD, "-shared", "kernel.o", "-o", "kernel.hsaco"], cwd=folder, check=True)
        return Path(folder, "kernel.hsaco").read_bytes()


def contents(image):
    """All but the order and the bytes of the sections that are not loaded."""
    file = ELFFile(io.BytesIO(image))
    titles = dict(enumerate(section.name for section in file.iter_sections()))
    found = {
        "header": {key: value for key, value in file.header.items() if key != "e_shoff"},
        "segments": [dict(segment.header) for segment in file.iter_segments()],
        "loaded": [(s.name, s["sh_addr"], s["sh_offset"], s.data()) for s in file.iter_sections() if s["sh_addr"]],
        "notes": [dict(note) for note in file.get_section_by_name(".note").iter_notes()],
    }
    for section in file.iter_sections():
        fields = "sh_type", "sh_flags", "sh_info", "sh_addralign", "sh_entsize"
        found[f"section {section.name}"] = [*(section[field] for field in fields), titles[section["sh_link"]]]
    for table in ".dynsym", ".symtab":
        found[table] = {
            s.name: (s["st_value"], s["st_size"], s["st_info"], s["st_other"], titles.get(s["st_shndx"], s["st_shndx"]))
            for s in file.get_section_by_name(table).iter_symbols()
        }
    return found


def assert_like_llds(image, assembly, chip):
    ours, theirs = contents(image), contents(linked_by_lld(assembly, chip))
    assert ours.keys() == theirs.keys()
    for part in theirs:
        assert ours[part] == theirs[part], part


def assert_comgr_reads(binary):
    ((name, kernel),) = comgr.kernels_in(binary.image).items()
    assert (name, kernel["descriptor"], kernel["size"]) == (binary.name, f"{binary.name}.kd", 64)
    assert kernel["address"] == contents(binary.image)[".symtab"][kernel["descriptor"]][0]
    assert kernel["arguments"] >= len(binary.parameters) and kernel["threads"] == binary.threads


KERNELS = [
    ("add", "gfx90a"),
    ("softmax", "gfx942"),
    ("matmul-decode", "gfx950"),
    *(pytest.param("bessel", chip, marks=needs_ocml) for chip in CHIPS),
]


@needs_lld
@pytest.mark.parametrize(("name", "chip"), KERNELS)
def test_lld_makes_the_same_of_the_assembly(name, chip):
    binary = binary_of(name, chip)
    assert_like_llds(binary.image, binary.assembly, chip)


@needs_lld
@pytest.mark.parametrize("chip", CHIPS)
def test_lld_makes_the_same_of_constant_data(chip):
    assembly, relocatable = with_table(chip)
    assert_like_llds(link(relocatable), as_linked(assembly, relocatable), chip)


@needs_comgr
@pytest.mark.parametrize(("name", "chip"), KERNELS)
def test_comgr_finds_the_kernel_and_its_metadata(name, chip):
    assert_comgr_reads(binary_of(name, chip))


@pytest.mark.parametrize("chip", CHIPS)
def test_every_table_names_the_descriptor_which_leads_to_the_code(chip):
    file = ELFFile(io.BytesIO(link(with_table(chip)[1])))
    symbols = file.get_section_by_name(".symtab")  # the one that ROCm's loader reads
    (code,), (descriptor,) = symbols.get_symbol_by_name("probe"), symbols.get_symbol_by_name("probe.kd")
    for table in ".hash", ".gnu.hash":
        assert file.get_section_by_name(table).get_symbol("probe.kd")["st_value"] == descriptor["st_value"]
    constants = file.get_section_by_name(".rodata")
    (to_code,) = struct.unpack_from("<q", constants.data(), descriptor["st_value"] - constants["sh_addr"] + 16)
    assert descriptor["st_value"] + to_code == code["st_value"]
    assert (code["st_value"] % 256, descriptor["st_value"] % 64) == (0, 0)


def test_an_undefined_symbol_is_named():
    with pytest.raises(CompilationError, match="`table`, which nothing defines"):
        link(with_table("gfx942", "@table = external hidden addrspace(4) constant [4 x i32]")[1])


def test_an_unknown_section_is_named():
    with pytest.raises(CompilationError, match=r"section \.tables"):
        link(with_table("gfx942", f'{TABLE}, section ".tables"')[1])
