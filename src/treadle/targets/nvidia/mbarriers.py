"""The instructions on one mbarrier."""

from __future__ import annotations

from treadle.ir import Value
from treadle.targets.nvidia.context import PtxLowering


def initialise(lowering: PtxLowering, barrier: Value, arrivals: int) -> None:
    lowering.builder.effect(f"mbarrier.init.shared.b64 [$0], {arrivals};", barrier)


def wait(lowering: PtxLowering, barrier: Value, parity: Value) -> None:
    test = "try_wait" if lowering.capability >= 90 else "test_wait"
    lowering.builder.effect(
        f"{{ .reg .pred done;\nWAIT: mbarrier.{test}.parity.shared.b64 done, [$0], $1;\n@!done bra WAIT; }}",
        barrier,
        parity,
    )


def arrive(lowering: PtxLowering, barrier: Value) -> None:
    """Once for the whole warp."""
    lowering.builder.op("warp_sync")
    lowering.builder.effect("mbarrier.arrive.shared.b64 _, [$0];", barrier, when=lowering.leader())


def arrive_after_dots(lowering: PtxLowering, barrier: Value) -> None:
    """Once all the dots in tensor memory that this warp's leader has started are done."""
    text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];"
    lowering.builder.effect(text, barrier, when=lowering.leader())
