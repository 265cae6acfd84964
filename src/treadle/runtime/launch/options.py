"""A launch's keywords, checked and turned into the compiler's Options."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

from treadle.abi.options import MECHANISMS, Options
from treadle.runtime import knobs
from treadle.runtime.errors import ArgumentError, BrokenRule, UnknownKeyword
from treadle.runtime.launch.extern_libs import libraries_named

OURS = tuple(field.name for field in dataclasses.fields(Options))

# A constexpr with the name of one of Triton's options is that option too.
_ONLY_OURS = (
    "without", "schedule", "unverified", "programs_per_block", "expected_programs", "solver_cutoff",
    "solver_max_branches", "solver_cheapest_first",
)  # fmt: skip
ALSO_AS_CONSTEXPR = frozenset(OURS).difference(_ONLY_OURS)

# Triton's options that ask for nothing which a result depends on. Clusters (`num_ctas`) only split a program's work.
IGNORED = (
    "num_ctas", "allow_flush_denorm", "ptx_version", "ptx_options", "instrumentation_mode", "arch", "warp_size",
    "backend_name", "clc", "sched4reg", "min_shared_mem", "wgp_cu_mode", "supported_fp8_dtypes",
    "deprecated_fp8_dot_operand_dtypes", "fpsan_homomorphic_casts",
)  # fmt: skip

KNOWN = (*OURS, *IGNORED, "ir_override", "allowed_dot_input_precisions", "llvm_fn_attrs")

_DOT_PRECISIONS = ("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6")
_ATTRIBUTES_FOR_SPEED = ("amdgpu-sched-strategy", "amdgpu-agpr-alloc", "amdgpu-waves-per-eu", "noinline")


def parse_options(keywords: Mapping[str, Any], parameters: tuple[str, ...] = ()) -> Options:
    """`parameters` are the kernel's, of which a misspelt keyword may have been meant to name one."""
    given = {name: value for name, value in keywords.items() if value is not None}
    for name in keywords:
        if name not in KNOWN:
            similar = difflib.get_close_matches(name, parameters + OURS, 1)
            hint = f"; did you mean `{similar[0]}`?" if similar else ""
            raise UnknownKeyword(f"the keyword `{name}` is unrecognised: it is no parameter and no option{hint}")
    _refuse_other_results(given)
    chosen = {name: _as_python(given[name]) for name in OURS if name in given}
    chosen.setdefault("enable_fp_fusion", knobs.language.default_fp_fusion)
    if knobs.language.force_disable_fp_fusion:
        chosen["enable_fp_fusion"] = False
    chosen["unverified"] = bool(chosen.get("unverified", knobs.runtime.unverified))
    chosen["debug"] = bool(chosen.get("debug")) or knobs.runtime.debug
    if not chosen["debug"]:  # it then has no effect, and must not tell specialisations apart
        chosen.pop("sanitize_overflow", None)
    chosen["extern_libs"] = libraries_named(chosen.get("extern_libs", ()), knobs.nvidia.libdevice_path)
    chosen["without"] = _mechanisms(chosen.get("without", ()), knobs.runtime.without)
    if (path := chosen.pop("schedule", knobs.runtime.schedule)) != "":
        from treadle import schedule_file

        chosen["schedule"] = schedule_file.read(path)
    return _checked(Options(**chosen))


def _as_python(value: Any) -> Any:
    """A NumPy or torch scalar as Python's own."""
    return value.item() if hasattr(value, "item") else value


def _checked(options: Options) -> Options:
    if not isinstance(options.num_warps, int) or options.num_warps < 1 or options.num_warps.bit_count() != 1:
        raise BrokenRule(f"num_warps must be a power of 2, not {options.num_warps!r}")
    for name in "num_stages", "programs_per_block", "expected_programs":
        if not isinstance(count := getattr(options, name), int) or count < 0:
            raise BrokenRule(f"{name} must be an integer from 0 up, not {count!r}")
    imprecise = options.max_num_imprecise_acc_default
    if imprecise is not None and (not isinstance(imprecise, int) or imprecise < 0):
        raise BrokenRule(f"max_num_imprecise_acc_default must be an integer from 0 up, not {imprecise!r}")
    if (precision := options.default_dot_input_precision) not in ("", *_DOT_PRECISIONS):
        raise BrokenRule(f"default_dot_input_precision is one of {', '.join(_DOT_PRECISIONS)}, not {precision!r}")
    return options


def _refuse_other_results(given: Mapping[str, Any]) -> None:
    """Triton's options that would make a kernel compute something else, which treadle cannot."""
    if "ir_override" in given:
        raise ArgumentError("`ir_override` names Triton's IR, which treadle does not read")
    if "fpsan" in str(given.get("instrumentation_mode")):
        raise ArgumentError("`instrumentation_mode` asks for fpsan's arithmetic, which treadle does not have")
    if "tf32" not in given.get("allowed_dot_input_precisions", ("tf32",)):
        advice = 'pass default_dot_input_precision="ieee"'
        raise ArgumentError(f"`allowed_dot_input_precisions` cannot take tf32 away: {advice}")
    attributes = given.get("llvm_fn_attrs", ())
    if isinstance(attributes, str):
        attributes = [text.split("=") for text in attributes.split(",") if text.strip()]
    for name, *_ in attributes:
        if name.strip() not in _ATTRIBUTES_FOR_SPEED:
            raise ArgumentError(f"`llvm_fn_attrs` has `{name}`, which treadle does not pass to LLVM")


def _mechanisms(*lists: Any) -> tuple[str, ...]:
    """Each list is a sequence of names, or a text with commas."""
    names: set[str] = set()
    for given in lists:
        items = given.split(",") if isinstance(given, str) else given
        names.update(str(item).strip() for item in items)
    if unknown := names - {"", *MECHANISMS}:
        raise ArgumentError(f"cannot go without {min(unknown)!r}: the mechanisms are {', '.join(MECHANISMS)}")
    return tuple(name for name in MECHANISMS if name in names)
