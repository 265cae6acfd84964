"""What kernels written for AMD's GPUs look for: the device library, and the directives that order instructions."""

from treadle.language.extra.hip import libdevice
from treadle.language.extra.hip.scheduling import iglp_opt, sched_barrier, sched_group_barrier
from treadle.language.extra.hip.utils import memrealtime, num_threads, num_warps

__all__ = ["iglp_opt", "libdevice", "memrealtime", "num_threads", "num_warps", "sched_barrier", "sched_group_barrier"]
