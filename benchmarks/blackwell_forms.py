"""Checks that treadle's code for Blackwell has only the forms and the descriptors that Triton's has too.

Needs Triton 3.9, and no GPU: `python benchmarks/blackwell_forms.py [TARGET...]`. Both compilers build dots of each
type, size and order, and the simulator says what each instruction's descriptors held. Triton's code has run on real
chips, so a form that it shares does not rest on our reading of the manual alone.
"""

import os
import re
import sys
from contextlib import contextmanager
from functools import partial
from itertools import product
from unittest import mock

import simulator_on_triton as on_triton

from treadle import simulator
from treadle.selftest import cases, kernels
from treadle.simulator.ptx import tcgen05_mma

# The manual asks for these, and Triton leaves them out. They take no operands.
ONLY_IN_THE_MANUAL = {"tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync"}
INSTRUCTION = re.compile(r"\b(tcgen05\.\S+|mma\.sync\S+block_scale\S+|cp\.async\.bulk\.tensor\S+)(?: ([^;]*))?;")


def all_cases(target):
    """The self-test's, and then all else that a descriptor can say."""
    yield from cases.CASES.values()
    for formats in "e5m2", "e4m3 e5m2":
        yield partial(cases.scaled_product, formats, (128, 128))
    if target >= "sm120":
        return
    small = partial(cases.product, trips=2)
    for tile in product((64, 128), (16, 32, 64, 128, 256)):
        yield partial(small, "f16", tile)
    for types, across, tile in product(("f16", "bf16"), (1, 2, 3), ((128, 16), (64, 32), (64, 64), (128, 256))):
        yield partial(small, types, tile, across=across)
    for types, rows, computed in product(("f16", "tf32", "e5m2 e4m3", "int8"), (64, 128), (0, 1)):
        yield partial(small, types, (rows, 32), computed=computed)
    for formats, group, tile in product(("e4m3", "e2m1"), (16, 32), ((128, 256), (256, 128))):
        if group == 32 or formats == "e2m1":
            yield partial(cases.scaled_product, formats, tile, 256, group, warps=8)


def forms_in(assembly):
    for name, operands in INSTRUCTION.findall(assembly):
        if move := re.fullmatch(r"(tcgen05\.(?:ld|st)\S+)(\.x\d+)(\S+)", name):  # a shape's repeats only add columns
            yield from (move[1] + move[3], f"tcgen05 moves {move[2]}")
        elif name.startswith("tcgen05.mma"):
            yield f"{name} with a in {'tensor' if operands.split(',')[1].strip()[0] == '[' else 'shared'} memory"
        elif name.startswith("mma"):
            yield name + " with the selectors " + str(re.findall(r"{ ?(\d+), (\d+) ?}", operands))
        else:
            yield re.sub(r"\.\dd\b", "", name)


@contextmanager
def recording(forms):
    """Yields what runs a launch."""
    decode, read, simulate = tcgen05_mma.product_of, tcgen05_mma._chunks, simulator.simulate

    def product_of(kind, scale_count, descriptor):
        sizes = descriptor & 0x1F7E_0000  # M and N
        forms.update((f"sizes {sizes:#010x}", f"kind::{kind} with {scale_count} scales: {descriptor - sizes:#010x}"))
        return decode(kind, scale_count, descriptor)

    def chunks(descriptor, shape, operand):
        leading, order = descriptor >> 16 & 0x3FFF, "transposed" if shape.transposed[operand] else "along k"
        forms.add(f"{'ab'[operand]} {order}: {descriptor >> 32:#010x}, with {'a' if leading else 'no'} leading offset")
        return read(descriptor, shape, operand)

    def run(binary, *launch):
        forms.update(forms_in(binary.assembly))
        return simulate(binary, *launch, checks=False)

    with mock.patch.multiple(tcgen05_mma, product_of=product_of, _chunks=chunks):
        yield run


def tritons_forms(target):
    import triton_only

    forms = set()
    with recording(forms) as run:
        for make in all_cases(target):
            on_triton.check_selftest(make, target, run)
        for check in triton_only.checks_for(target).values():
            check(on_triton.simulated(triton_only, target, run))
    return forms


def our_forms(target):
    forms = set()
    os.environ["TREADLE_TARGET"] = target
    with recording(forms) as run, mock.patch.object(simulator, "simulate", run):
        for case in (make() for make in all_cases(target)):
            out = case.blank()
            getattr(kernels, case.kernel)[case.grid](**case.inputs, out=out, **case.keywords, unverified=True)
            assert not (fault := case.fault(out)), fault
    return forms


def main(targets):
    status = 0
    for target in targets:
        ours = our_forms(target) - ONLY_IN_THE_MANUAL
        alone = ours - tritons_forms(target)
        print(
            f"{target}: {len(ours)} forms, of which Triton lacks {len(alone)}", *sorted(alone), sep="\n  ", flush=True
        )
        status |= bool(alone) or not ours
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ("sm100", "sm120")))
