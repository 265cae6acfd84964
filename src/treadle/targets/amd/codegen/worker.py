"""The child process in which LLVM runs, since LLVM ends the process at some errors. It imports nothing of treadle."""

from __future__ import annotations

import os
import pickle
import signal
import threading
import time
from pathlib import Path
from typing import Any

import llvmlite  # type: ignore[import-untyped]
import llvmlite.binding as llvm  # type: ignore[import-untyped]

_TRIPLE = "amdgcn-amd-amdhsa"
_OLDEST_LLVM = 22  # earlier ones spell a buffer's descriptor differently


def _unfitness() -> str:
    """Why this llvmlite can compile no kernel at all, or nothing."""
    if (version := llvm.llvm_version_info[0]) < _OLDEST_LLVM:
        return f"llvmlite {llvmlite.__version__} has LLVM {version}, and AMD's GPUs need {_OLDEST_LLVM} or newer"
    try:
        llvm.Target.from_triple(_TRIPLE)
    except RuntimeError:
        return f"this build of llvmlite {llvmlite.__version__} lacks LLVM's back end for AMD's GPUs"
    return ""


def _link(module: Any, library: str, machine: Any) -> None:
    """Take what the module calls from a library of bitcode, and inline it."""
    own = {function.name for function in module.functions if not function.is_declaration}
    module.link_in(llvm.parse_bitcode(Path(library).read_bytes()))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in own:
            value.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)


def generate(text: str, chip: str, library: str, as_text: bool) -> Any:
    """The assembly, or else the relocatable object."""
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(cpu=chip, opt=3, reloc="pic", codemodel="small")
    machine.set_asm_verbosity(True)
    module = llvm.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    module.verify()
    if library:
        _link(module, library, machine)
    return machine.emit_assembly(module) if as_text else machine.emit_object(module)


def _end_with(parent: int) -> None:
    """A parent that is killed cannot end this process, and LLVM may go on for minutes."""
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    pickle.dump(_unfitness(), replies)
    replies.flush()
    # Else an instruction that has lost its place in the source gets the last one's, with its marks for the simulator.
    llvm.set_option("llvm", "--use-unknown-locations=Enable")
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        request = pickle.load(requests)
        try:
            reply = True, generate(*request)
        except RuntimeError as error:
            reply = False, str(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
