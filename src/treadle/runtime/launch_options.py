"""A launch's keywords, checked and turned into the compiler's Options."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

from treadle.options import MECHANISMS, Options
from treadle.runtime import knobs
from treadle.runtime.errors import ArgumentError, BrokenRule, UnknownKeyword
from treadle.runtime.extern_libs import libraries_named

OURS = tuple(field.name for field in dataclasses.fields(Options))

# Triton's options that ask for nothing which a result depends on. Clusters (`num_ctas`) only split a program's work.
IGNORED = (
    "num_ctas", "allow_flush_denorm", "ptx_version", "ptx_options", "instrumentation_mode", "arch", "warp_size",
    "backend_name",
)  # fmt: skip


def parse_options(keywords: Mapping[str, Any], parameters: tuple[str, ...] = ()) -> Options:
    """`parameters` are the kernel's, of which a misspelt keyword may have been meant to name one."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if "ir_override" in given:
        raise ArgumentError("`ir_override` names Triton's IR, which treadle does not read")
    for name in keywords:
        if name not in OURS and name not in IGNORED and name != "ir_override":
            hints = "".join(f"; did you mean `{n}`?" for n in difflib.get_close_matches(name, parameters + OURS, 1))
            raise UnknownKeyword(f"the keyword `{name}` is unrecognised: it is no parameter and no option{hints}")
    chosen = {
        name: given[name].item() if hasattr(given[name], "item") else given[name] for name in OURS if name in given
    }
    chosen.setdefault("enable_fp_fusion", knobs.language.default_fp_fusion)
    chosen["debug"] = bool(chosen.get("debug")) or knobs.runtime.debug
    if not chosen["debug"]:  # it then has no effect, and must not tell specialisations apart
        chosen.pop("sanitize_overflow", None)
    chosen["extern_libs"] = libraries_named(chosen.get("extern_libs", ()))
    chosen["without"] = _mechanisms(chosen.get("without", ()), knobs.runtime.without)
    if (path := chosen.pop("schedule", knobs.runtime.schedule)) != "":
        from treadle import schedule_file

        chosen["schedule"] = schedule_file.read(path)
    return _checked(Options(**chosen))


def _checked(options: Options) -> Options:
    if not isinstance(options.num_warps, int) or options.num_warps < 1 or options.num_warps.bit_count() != 1:
        raise BrokenRule(f"num_warps must be a power of 2, not {options.num_warps!r}")
    if not isinstance(options.num_stages, int) or options.num_stages < 0:
        raise BrokenRule(f"num_stages must be an integer from 0 up, not {options.num_stages!r}")
    imprecise = options.max_num_imprecise_acc_default
    if imprecise is not None and (not isinstance(imprecise, int) or imprecise < 0):
        raise BrokenRule(f"max_num_imprecise_acc_default must be an integer from 0 up, not {imprecise!r}")
    return options


def _mechanisms(*lists: Any) -> tuple[str, ...]:
    names = {str(name).strip() for names in lists for name in (names.split(",") if isinstance(names, str) else names)}
    if unknown := names - {"", *MECHANISMS}:
        raise ArgumentError(f"cannot go without {min(unknown)!r}: the mechanisms are {', '.join(MECHANISMS)}")
    return tuple(name for name in MECHANISMS if name in names)
