"""What a worker process does with LLVM. Only there is llvmlite loaded."""

from __future__ import annotations

import signal
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError

_TRIPLE = "amdgcn-amd-amdhsa"
_OLDEST_LLVM = 22  # earlier ones spell a buffer's descriptor differently
_UPGRADE = "pip install --upgrade 'treadle[amd]'"


def assembly_of(text: str, chip: str, library: str, allocator: str) -> str:
    machine, module = _prepared(text, chip, library, allocator)
    return str(machine.emit_assembly(module))


def object_of(text: str, chip: str, library: str, allocator: str) -> bytes:
    machine, module = _prepared(text, chip, library, allocator)
    return bytes(machine.emit_object(module))


@cache
def _llvm() -> Any:
    """llvmlite's binding, set up for AMD's GPUs."""
    # Python's handler would wait for LLVM, which may go on for minutes, and there is nothing here to clean up.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        name = f"llvmlite {import_module('llvmlite').__version__}"
    except ModuleNotFoundError:
        raise TreadleError("compiling for AMD's GPUs needs llvmlite: pip install 'treadle[amd]'") from None
    try:
        llvm = import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        raise TreadleError(f"{name} cannot be loaded ({error}): {_UPGRADE}") from None
    if (version := llvm.llvm_version_info[0]) < _OLDEST_LLVM:
        raise TreadleError(f"{name} has LLVM {version}, and AMD's GPUs need {_OLDEST_LLVM} or newer: {_UPGRADE}")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        llvm.Target.from_triple(_TRIPLE)
    except RuntimeError:
        raise TreadleError(f"this build of {name} lacks LLVM's back end for AMD's GPUs: {_UPGRADE}") from None
    # Else an instruction that has lost its place in the source gets the last one's, with its marks for the simulator.
    llvm.set_option("llvm", "--use-unknown-locations=Enable")
    # Strength reduction would give each row of a tile a counter in a vector register, where one scalar serves all.
    llvm.set_option("llvm", "--disable-lsr")
    # Where one bit is tested both ways, LLVM 22's peephole pass gives both tests the outcome of one.
    llvm.set_option("llvm", "--disable-peephole")
    return llvm


def _prepared(text: str, chip: str, library: str, allocator: str) -> tuple[Any, Any]:
    """The chip's code generator, and the module that it is to be given."""
    llvm = _llvm()
    if allocator != "greedy":
        llvm.set_option("llvm", f"--vgpr-regalloc={allocator}")
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(cpu=chip, opt=3, reloc="pic", codemodel="small")
    machine.set_asm_verbosity(True)
    module = llvm.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    module.verify()
    if library:
        _link(module, library, machine)
    return machine, module


def _link(module: Any, library: str, machine: Any) -> None:
    """Take what the module calls from a library of bitcode, and inline it."""
    llvm = _llvm()
    own = {function.name for function in module.functions if not function.is_declaration}
    module.link_in(llvm.parse_bitcode(Path(library).read_bytes()))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in own:
            value.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
