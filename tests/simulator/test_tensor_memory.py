"""One small product in tensor memory is right, and each way to spoil it is reported, whatever the seed."""

import numpy as np
import pytest
from probes import Probe, vector

from treadle.simulator import SimulationError

SHAPE = 8 << 24 | 1 << 17 | 1 << 4  # 128 by 8, of f16 into f32
DESCRIPTOR = 1 << 46 | 16 << 32 | 8 << 16
ONES = 0x3C003C00
BEFORE, AFTER = (f"tcgen05.fence::{when}_thread_sync;" for when in ("before", "after"))
MULTIPLY = "@%p0 tcgen05.mma.cta_group::1.kind::f16 [%r1], %rd1, %rd1, %r4, 1;"

# Each thread starts its row's sums at its own number, and the product of ones adds 16.
STEPS = {
    "names": f"setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %w, 0; mad.lo.u32 %r0, %t, 32, %s; mov.b32 %r4, {SHAPE};",
    "descriptor": f"cvt.u64.u32 %rd1, %s; shr.u64 %rd1, %rd1, 4; add.u64 %rd1, %rd1, {DESCRIPTOR};",
    "allocate": "@%p1 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s+4104], 32;",
    "relinquish": "@%p1 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;",
    "init": "@%p0 mbarrier.init.shared.b64 [%s+4096], 1; bar.sync 0;",
    "address": "ld.shared.b32 %r1, [%s+4104]; mad.lo.u32 %r2, %w, 0x200000, %r1; cvt.rn.f32.u32 %r3, %t;",
    "operands": " ".join(f"st.shared.v4.b32 [%r0+{at}], {{{ONES}, {ONES}, {ONES}, {ONES}}};" for at in (0, 16)),
    "proxy fence": "fence.proxy.async.shared::cta;",
    "store": f"tcgen05.st.sync.aligned.32x32b.x8.b32 [%r2], {{{', '.join(['%r3'] * 8)}}};",
    "wait for the store": "tcgen05.wait::st.sync.aligned;",
    "fence after the store": BEFORE,
    "barrier before the product": "bar.sync 0;",
    "fence before the product": AFTER,
    "multiply": MULTIPLY,
    "commit": "@%p0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%s+4096];",
    "wait": "WAIT: mbarrier.try_wait.parity.shared.b64 %p2, [%s+4096], 0; @!%p2 bra WAIT;",
    "fence before the load": AFTER,
    "load": f"tcgen05.ld.sync.aligned.32x32b.x8.b32 {vector(8, 8)}, [%r2];",
    "wait for the load": "tcgen05.wait::ld.sync.aligned;",
    "fence after the load": BEFORE,
    "last barrier": "mad.wide.u32 %rd0, %t, 4, %out; st.global.b32 [%rd0], %r15; bar.sync 0;",
    "last fence": AFTER,
    "free": "@%p1 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32;",
}
FENCES = [name for name, text in STEPS.items() if text in (BEFORE, AFTER)]
WITHOUT = dict.fromkeys(FENCES, "race") | {
    "proxy fence": "proxy fence",
    "store": "uninitialised",
    "wait for the store": "in flight",
    "commit": "deadlock",
    "wait": "in flight or race",
    "wait for the load": "in flight",
    "free": "undefined",
}
CHANGED = {
    "48 columns": ("allocate", "], 32", "], 48", "undefined"),
    "an allocation with no permit": ("init", "bar.sync", f"{STEPS['allocate']} bar.sync", "undefined"),
    "a growing allocation": ("relinquish", "@", f"{STEPS['allocate'].replace('], 32', '], 64')} @", "undefined"),
    "too many columns": ("allocate", "], 32;", f"], 512; {STEPS['allocate']}", "deadlock"),
    "an address taken for granted": ("address", "ld.shared.b32 %r1, [%s+4104]", "mov.b32 %r1, 0", "out of bounds"),
    "another warp's lanes": ("address", "%w, 0x200000", "%w, 0", "out of bounds"),
    "an address for each thread": ("address", "%w, 0x200000", "%t, 1", "not uniform"),
    "columns beyond the allocation": ("load", "[%r2]", "[%r2+28]", "out of bounds"),
    "another thread's commit": ("commit", "@%p0", "setp.eq.u32 %p3, %t, 1; @%p3", "in flight"),
    "two shapes": ("multiply", "1;", f"1; sub.u32 %r4, %r4, {4 << 24}; {MULTIPLY}", "in flight"),
    "an operand overwritten": ("commit", "@%p0", "@%p0 st.shared.b32 [%s], 0; @%p0", "in flight"),
    "wgmma's descriptor": ("descriptor", str(DESCRIPTOR), str(DESCRIPTOR - (1 << 46)), "undefined"),
    **{f"bit {bit}": ("names", str(SHAPE), str(SHAPE ^ 1 << bit), "undefined") for bit in (2, 5, 6, 7, 17, 23, 24, 29)},
}


def sums(changes, target="sm100", **settings):
    probe = Probe("\n".join((STEPS | changes).values()), {"out": np.zeros(128, np.float32)}, 128, 1, 4112, (), target)
    return probe.simulate(**settings)["out"] - np.arange(128)


def assert_reported(changes, kind):
    for seed in range(3):
        with pytest.raises(SimulationError) as raised:
            sums(changes, seed=seed)
        assert raised.value.kind in kind.split(" or "), raised.value


@pytest.mark.parametrize("seed", range(3))
def test_products_of_one_shape_follow_each_other(seed):
    assert set(sums({}, seed=seed)) == {16}
    assert set(sums({"multiply": MULTIPLY * 3}, seed=seed)) == {48}


@pytest.mark.parametrize("step", WITHOUT)
def test_a_missing_step_is_reported(step):
    assert_reported({step: ""}, WITHOUT[step])


@pytest.mark.parametrize("change", CHANGED)
def test_a_wrong_step_is_reported(change):
    step, old, new, kind = CHANGED[change]
    assert_reported({step: STEPS[step].replace(old, new)}, kind)


def test_the_fences_can_be_waived_but_not_the_barriers():
    unfenced = dict.fromkeys(FENCES, "")
    assert set(sums(unfenced, tensor_fences=False)) == {16}
    with pytest.raises(SimulationError):
        sums(unfenced | {"barrier before the product": ""}, tensor_fences=False)


def test_a_product_lands_late():
    assert set(sums({"wait": ""}, checks=False)) == {0}


def test_sm120_has_no_tensor_memory():
    with pytest.raises(SimulationError, match="sm_120 has no tensor memory"):
        sums({}, "sm120")
