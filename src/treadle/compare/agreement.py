"""Whether two compilers' outputs agree.

Two right kernels differ by rounding, and the error of a sum goes with its terms, not with its result. So a float is
close if it is within the tolerance of its own size plus the size of its neighbours:

    |ours - theirs| <= tolerance * (|theirs| + scale)

`scale` is the root mean square of the 256 elements around it, or the median size of all, whichever is larger. Only
elements that a compiler has changed count, since the rest may never have been initialised. Rounding seldom
reaches the tolerance, so the mean error must also be within a quarter of it: that finds a small but steady bias.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import treadle.language as tl
from treadle.analysis.tolerance import Leeway, tolerance_of
from treadle.compare.copies import Copies, Copy
from treadle.compare.records import Verdict
from treadle.compat.beside import tensors

_MEAN_SHARE, _MIN_FOR_MEAN = 0.25, 64  # of the tolerance; and the elements that a mean needs
_RUN = 256
_CHUNK = 1 << 22  # elements that are judged at once
_SENTINEL = 1e18  # a larger number marks a masked place, and says nothing of its neighbours' size
_FLUSHED = 1e-33  # against this size, flushing a subnormal f32 to zero is within the tolerance
_ROUNDED_SHARE = 0.01  # of the integers that are made from floats, so many may fall on the other side


@dataclass
class Agreement:
    verdict: Verdict
    error: float = 0.0
    detail: str = ""


def agreement(copies: Copies, names: Sequence[str], leeway: Leeway, tolerance: float | None) -> Agreement:
    """Between the program's own memory and the spare copies. `tolerance` is the user's, if there is one."""
    result = Agreement("identical")
    for copy in copies.all:
        for at, dtype, start, end in _outputs(copy, copies.written):
            allowed = max(leeway.tolerance, tolerance_of(dtype.ir)) if tolerance is None else tolerance
            parts = [tensors.typed(memory[start:end], dtype) for memory in (copy.own, copy.spare, copy.before)]
            first = (start + copy.storage.start - copy.storage.arrays[at].address) // dtype.ir.bytes
            found = _judge(parts, first, Leeway(allowed, leeway.quantises))
            if found.verdict == "differs":
                return Agreement("differs", found.error, f"`{names[at]}`: {found.detail}")
            if found.verdict == "close":
                result = Agreement("close", max(result.error, found.error))
    return result


def _outputs(copy: Copy, written: set[int]) -> Iterator[tuple[int, tl.dtype, int, int]]:
    """Each byte goes with the last written argument that starts before it, and has that one's type."""
    storage = copy.storage
    by_offset = {array.address - storage.start: at for at, array in storage.arrays.items() if at in written}
    offsets = sorted(by_offset)
    for offset, end in zip(offsets, [*offsets[1:], storage.end - storage.start], strict=True):
        dtype = storage.arrays[by_offset[offset]].dtype
        start = offset % dtype.ir.bytes if offset == offsets[0] else offset
        yield by_offset[offset], dtype, start, end


def _bits(values: Any) -> Any:
    torch = tensors.torch()
    return values.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()])


def _judge(parts: Sequence[Any], first: int, leeway: Leeway) -> Agreement:
    """`parts` are treadle's values, Triton's, and those before the launch. They start at the element `first`."""
    if tensors.torch().equal(_bits(parts[0]), _bits(parts[1])):
        return Agreement("identical")
    is_float = parts[0].is_floating_point()
    changed_count = wrong_count = 0
    total, worst, example = 0.0, 0.0, ""
    for start in range(0, len(parts[0]), _CHUNK):
        ours, theirs, before = (part[start : start + _CHUNK] for part in parts)
        changed = (_bits(ours) != _bits(before)) | (_bits(theirs) != _bits(before))
        errors = _float_errors(ours, theirs, changed) if is_float else _integer_errors(ours, theirs)
        changed_count += int(changed.sum())
        wrong_count += int((errors > (leeway.tolerance if is_float else 0)).sum())
        total += float(errors.sum())
        at = int(errors.argmax())
        if float(errors[at]) > worst:
            worst = float(errors[at])
            example = f"element {first + start + at} is {_shown(ours, at)}, and {_shown(theirs, at)} under Triton"
    mean = total / changed_count if changed_count >= _MIN_FOR_MEAN else 0.0
    if not wrong_count and mean > _MEAN_SHARE * leeway.tolerance:
        return Agreement("differs", worst, f"the mean error is {mean:.1e}; {example}")
    if not wrong_count:
        return Agreement("close", worst)
    if not is_float and leeway.quantises and worst == 1 and wrong_count <= max(_ROUNDED_SHARE * changed_count, 1):
        return Agreement("close")
    detail = f"{wrong_count:,} of {changed_count:,} written elements differ; {example}"
    return Agreement("differs", min(worst, 1e30) if is_float else 0.0, detail)


def _shown(values: Any, at: int) -> str:
    value = values[at : at + 1].cpu()
    return f"{value.double().item():.7g}" if values.is_floating_point() else str(value.item())


def _integer_errors(ours: Any, theirs: Any) -> Any:
    """0, 1, or 2 for anything more."""
    distance = _bits(ours) - _bits(theirs)
    return (distance != 0).float() + ((distance > 1) | (distance < -1)).float()


def _float_errors(ours: Any, theirs: Any, changed: Any) -> Any:
    """Each difference as a share of the size that it is held against. A NaN equals any NaN, and nothing else."""
    torch = tensors.torch()
    least = max(torch.finfo(ours.dtype).tiny, _FLUSHED)
    ours, theirs = ours.double(), theirs.double()
    size = theirs.abs()
    counts = changed & (size < _SENTINEL) & (size > 0)
    errors = (ours - theirs).abs() / (size + _scales(torch.where(counts, size, 0.0), counts).clamp(min=least))
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    return torch.where(is_same, 0.0, errors.nan_to_num(nan=torch.inf, posinf=torch.inf))


def _scales(sizes: Any, counts: Any) -> Any:
    torch = tensors.torch()
    padding = (0, -len(sizes) % _RUN)
    runs, counted = (torch.nn.functional.pad(values, padding).view(-1, _RUN) for values in (sizes, counts.double()))
    local = (runs.square().sum(1) / counted.sum(1).clamp(min=1)).sqrt()
    typical = float(sizes[counts].median()) if counts.any() else 0.0
    return local.clamp(min=typical)[:, None].expand(-1, _RUN).reshape(-1)[: len(sizes)]
