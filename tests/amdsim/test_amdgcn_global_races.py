"""Races on global memory, in what LLVM makes of each ordering and scope on each chip."""

import re

import numpy as np
import pytest
from waves import CHIPS, compiled, launch

from treadle.simulator import SimulationError

WORKGROUP, AGENT = 'syncscope("workgroup")', 'syncscope("agent")'
START = """%own = getelementptr i32, ptr addrspace(1) %x, i32 %lane
    %partner = xor i32 %lane, {partner}
    %other = getelementptr i32, ptr addrspace(1) %x, i32 %partner
    %place = add i32 %lane, 128
    %result = getelementptr i32, ptr addrspace(1) %x, i32 %place
    %first = icmp eq i32 %lane, 0
"""
BARRIER = f"fence {WORKGROUP} release\ncall void @llvm.amdgcn.s.barrier()\nfence {WORKGROUP} acquire\n"
STORE = "store i32 %lane, ptr addrspace(1) %own\n"
LOAD = "%value = load i32, ptr addrspace(1) %other\n"
KEEP = "store i32 %value, ptr addrspace(1) %result\n"


def assembly(chip, body, partner=64):
    return compiled(chip, "ptr addrspace(1) %x, ptr addrspace(1) %flag", START.format(partner=partner) + body)


def run(text, chip, blocks=1, seed=0):
    x = np.full(256, -1, np.int32)
    launch(text, chip, [x, np.zeros(1, np.int32)], grid=(blocks,), threads=128, seed=seed)
    return x


def require_race(text, chip, blocks=1):
    for seed in range(3):
        with pytest.raises(SimulationError, match=r"^race: element \d+ of `array 0` is \w+ by thread"):
            run(text, chip, blocks, seed)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("first", "second", "found"), [(STORE, LOAD, np.arange(128) ^ 64), (LOAD, STORE, -1)])
def test_waves_need_a_barrier(chip, first, second, found):
    require_race(assembly(chip, first + second + KEEP), chip)
    assert (run(assembly(chip, first + BARRIER + second + KEEP), chip)[128:] == found).all()


def test_the_lanes_of_a_wave_need_none():
    text = assembly("gfx942", f'{STORE} fence syncscope("wavefront") acq_rel\n{LOAD} {KEEP}', partner=1)
    assert (run(text, "gfx942")[128:] == np.arange(128) ^ 1).all()


def hand_over(release=f"{AGENT} release", acquire=f"{AGENT} acquire", before=BARRIER, after=BARRIER):
    """Block 1 stores and raises the flag. Block 0 waits for that, and loads."""
    return f"""%sends = icmp eq i32 %block, 1
        br i1 %sends, label %send, label %receive
        send: {STORE} {before} br i1 %first, label %raise, label %end
        raise: atomicrmw xchg ptr addrspace(1) %flag, i32 1 {release}
        br label %end
        receive: br i1 %first, label %spin, label %read
        spin: %seen = load atomic i32, ptr addrspace(1) %flag {acquire}, align 4
        %raised = icmp eq i32 %seen, 1
        br i1 %raised, label %read, label %spin
        read: {after} {LOAD} {KEEP} br label %end
        end:"""


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"release": "seq_cst", "acquire": "seq_cst"},
        {"release": f"{AGENT} monotonic", "before": f"{BARRIER} fence {AGENT} release\n"},
        {"acquire": f"{AGENT} monotonic", "after": f"fence {AGENT} acquire\n{BARRIER}"},
    ],
)
def test_data_are_handed_over_by_a_release_and_an_acquire(chip, how):
    text = assembly(chip, hand_over(**how))
    for seed in range(3):
        assert (run(text, chip, 2, seed)[128:] == np.arange(128) ^ 64).all()


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "how",
    [
        {"before": ""},
        {"after": ""},
        {"release": f"{AGENT} monotonic"},
        {"release": f"{WORKGROUP} release"},
        {"acquire": f"{AGENT} monotonic"},
    ],
)
def test_a_weaker_hand_over_is_a_race(chip, how):
    require_race(assembly(chip, hand_over(**how)), chip, 2)


@pytest.mark.parametrize("wait", [r"(?<=buffer_wbl2 sc1\n)\ts_waitcnt.*", r"s_waitcnt vmcnt.*(?=\n\tbuffer_inv)"])
def test_a_cache_control_needs_its_wait(wait):
    text, count = re.subn(wait, "s_nop 0", assembly("gfx942", hand_over()))
    assert count == 1
    with pytest.raises(SimulationError):
        run(text, "gfx942", 2)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_load_that_starts_a_loop_of_compare_and_swap_is_no_race(chip):
    text = assembly(chip, f"atomicrmw nand ptr addrspace(1) %own, i32 -1 {AGENT} monotonic")
    assert "cmpswap" in text
    assert not run(text, chip, 3)[:128].any()
