"""LLVM IR to PTX, through NVIDIA's libnvvm.

libnvvm ends the process over bitcode that it cannot read, so users' files go to `compile_apart`. That runs this file
as a script, which therefore imports nothing of treadle.
"""

from __future__ import annotations

import ctypes
import pickle
import subprocess
import sys
from collections.abc import Sequence

Outcome = tuple[bool, str]  # whether it compiled, and the PTX or else the log

_BITCODE = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")  # how a file starts, bare or wrapped


def is_bitcode(module: bytes) -> bool:
    return module.startswith(_BITCODE)


def compile_here(libnvvm: str, modules: Sequence[bytes], architecture: str) -> Outcome:
    """Links all of each text, and from bitcode only what is used. Of two definitions there, the first counts."""
    nvvm, program, size = ctypes.CDLL(libnvvm), ctypes.c_void_p(), ctypes.c_size_t()
    nvvm.nvvmCreateProgram(ctypes.byref(program))
    try:
        for module in modules:
            add = nvvm.nvvmLazyAddModuleToProgram if is_bitcode(module) else nvvm.nvvmAddModuleToProgram
            add(program, module, ctypes.c_size_t(len(module)), b"library")
        failed = nvvm.nvvmCompileProgram(program, 1, (ctypes.c_char_p * 1)(f"-arch={architecture}".encode()))
        getter = "nvvmGetProgramLog" if failed else "nvvmGetCompiledResult"
        nvvm[f"{getter}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        nvvm[getter](program, text)
    finally:
        nvvm.nvvmDestroyProgram(ctypes.byref(program))
    return not failed, text.value.decode(errors="replace")


def compile_apart(libnvvm: str, modules: Sequence[bytes], architecture: str) -> Outcome:
    request = pickle.dumps((libnvvm, modules, architecture))
    done = subprocess.run([sys.executable, "-I", __file__], input=request, capture_output=True, check=False)
    if done.returncode:
        return False, done.stderr.decode(errors="replace")
    outcome: Outcome = pickle.loads(done.stdout)
    return outcome


if __name__ == "__main__":
    pickle.dump(compile_here(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
