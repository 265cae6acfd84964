"""The simulator agrees with the GPU, instruction family by instruction family.

With a GPU the two are compared directly. Without one, the simulator is held against the checksums in `hopper.json`,
which running this file on a Hopper GPU records (these are an H200's). They never come from the simulator.
"""

import json
import zlib
from pathlib import Path

import lane_families
import memory_families
import numpy as np
import pytest
from probes import Probe

RECORDED = Path(__file__).with_name("hopper.json")
FAMILIES = [*lane_families.EXACT, *memory_families.FAMILIES]


def results(family, run):
    """For each form or probe of a family, all the bytes that it gives."""
    found = {}
    if family in lane_families.EXACT:
        forms = lane_families.EXACT[family]
        for form, _, bits in lane_families.results(forms, run(lane_families.probe(forms))["out"]):
            found[form] = found.get(form, b"") + bits.tobytes()
    else:
        for name, probe in memory_families.FAMILIES[family]():
            found[name] = b"".join(array.tobytes() for array in run(probe).values())
    return found


def checksums(family, run):
    return {name: zlib.crc32(data) for name, data in results(family, run).items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_bits_are_those_recorded_on_hopper(family):
    assert checksums(family, Probe.simulate) == json.loads(RECORDED.read_text())[family]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bits_are_those_of_the_gpu(family):
    theirs = results(family, Probe.on_gpu)
    assert [name for name, ours in results(family, Probe.simulate).items() if ours != theirs[name]] == []


@pytest.mark.gpu
def test_approximations_are_within_the_manuals_bounds_of_the_gpus():
    check_approximations(Probe.on_gpu)


def check_approximations(run):
    forms = list(lane_families.APPROXIMATE)
    probe = lane_families.probe(forms)
    for form, ours, theirs in zip(forms, probe.simulate()["out"], run(probe)["out"], strict=True):
        (relative, absolute, largest), (type,) = lane_families.APPROXIMATE[form], lane_families.results_of(form)
        sizes = [np.abs(lane_families.values_of(bits, type)) for _, bits in lane_families.operands_of(form)]
        covered = np.all([size <= largest for size in sizes], axis=0)
        ours, theirs = (lane_families.values_of(bits, type)[covered] for bits in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, relative, absolute, err_msg=form)


if __name__ == "__main__":
    RECORDED.write_text(json.dumps({family: checksums(family, Probe.on_gpu) for family in FAMILIES}, indent=1) + "\n")
