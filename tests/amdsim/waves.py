"""Small AMDGCN kernels for tests: written by hand, or compiled by LLVM from a few lines of its IR."""

from functools import cache

import llvmlite.binding as llvm
import numpy as np

from treadle.abi.binary import Binary
from treadle.simulator import simulate
from treadle.support.regions import Region

CHIPS = ("gfx90a", "gfx942", "gfx950")
LANE = np.arange(64)

_FRAME = """\t.amdgcn_target "amdgcn-amd-amdhsa--{chip}"
\t.text
probe:
\ts_load_dwordx4 s[4:7], s[0:1], 0x0
\tv_lshlrev_b32_e32 v1, 2, v0
\ts_waitcnt lgkmcnt(0)
{body}
\ts_endpgm
\t.section .rodata,"a",@progbits
\t.amdhsa_kernel probe
\t\t.amdhsa_user_sgpr_count 2
\t\t.amdhsa_user_sgpr_kernarg_segment_ptr 1
\t\t.amdhsa_system_sgpr_workgroup_id_x 1
\t.end_amdhsa_kernel
\t.amdgpu_metadata
---
amdhsa.kernels:
  - .args:
      - .offset:         0
        .size:           8
        .value_kind:     global_buffer
      - .offset:         8
        .size:           8
        .value_kind:     global_buffer
    .group_segment_fixed_size: 0
    .kernarg_segment_size: 16
    .language_version:
      - 2
      - 0
    .max_flat_workgroup_size: 256
    .private_segment_fixed_size: 0
    .symbol:         probe.kd
...
\t.end_amdgpu_metadata
"""


def launch(assembly, chip, arrays, grid=(1,), threads=64, lds=0, scalars=(), **settings):
    types = ("*i8",) * len(arrays) + ("i64",) * len(scalars)
    regions = [Region(f"array {at}", array.ctypes.data, array.nbytes) for at, array in enumerate(arrays)]
    arguments = [*(region.address for region in regions), *scalars]
    return simulate(Binary("probe", chip, types, assembly, b"", threads, lds), grid, arguments, regions, **settings)


def framed(body, chip="gfx942"):
    """s[4:5] is the input, s[6:7] the output, s2 the block, v0 the thread, and v1 four times that."""
    return _FRAME.format(chip=chip, body=body)


def by_hand(body, source=None, chip="gfx942", threads=64, lds=4096, **keywords):
    """What v2 holds in each thread after `body`. The input is 1000, 1001, ... unless given."""
    source, result = np.arange(1000, 1256, dtype=np.uint32) if source is None else source, np.zeros(threads, np.uint32)
    text = framed(f"{body}\ns_mov_b64 exec, -1\nglobal_store_dword v1, v2, s[6:7]", chip)
    launch(text, chip, [source, result], threads=threads, lds=lds, **keywords)
    return result


@cache
def machine(chip):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple("amdgcn-amd-amdhsa").create_target_machine(cpu=chip, reloc="pic")


def module(parameters, body, before=""):
    """`%lane` and `%block` are defined. LLVM declares the intrinsics that are called."""
    parsed = llvm.parse_assembly(f"""target triple = "amdgcn-amd-amdhsa"
        {before}
        define amdgpu_kernel void @probe({parameters}) {{
            %lane = call i32 @llvm.amdgcn.workitem.id.x()
            %block = call i32 @llvm.amdgcn.workgroup.id.x()
            {body}
            ret void
        }}
        !0 = !{{}}""")
    parsed.verify()
    return parsed


def compiled(chip, parameters, body, before=""):
    return machine(chip).emit_assembly(module(parameters, body, before))


def elementwise(chip, body, inputs, result, uniform=False, before=""):
    """Runs `body`, from %a, %b and %c to %r, on the rows of (type, array) `inputs`, into those of `result`.

    Each row has a lane, or, if `uniform`, a block: LLVM then computes in the scalar ALU.
    """
    names, lines = [*"abc"[: len(inputs)], "r"], ["%first = mul i32 %block, 64", "%thread = add i32 %first, %lane"]
    for name, (type, _) in zip(names, [*inputs, result], strict=True):
        lines.append(
            f"%{name}.at = getelementptr {type}, ptr addrspace(1) %{name}.all, i32 {'%block' if uniform else '%thread'}"
        )
        access = f"{type} %r" if name == "r" else type
        lines += [body, f"store {access}, ptr addrspace(1) %r.at"] if name == "r" else []
        lines += [f"%{name} = load {access}, ptr addrspace(1) %{name}.at"] * (name != "r")
    parameters = ", ".join(f"ptr addrspace(1) noalias %{name}.all" for name in names)
    arrays = [array for _, array in [*inputs, result]]
    grid = (len(result[1]) // (1 if uniform else 64),)
    launch(compiled(chip, parameters, "\n".join(lines), before), chip, arrays, grid)
    return result[1]
