"""What kernels written for NVIDIA's GPUs look for, in the modules where Triton has it."""

from treadle.language.extra.cuda import libdevice
from treadle.language.extra.cuda.gdc import gdc_launch_dependents, gdc_wait
from treadle.language.extra.cuda.utils import globaltimer, num_threads, num_warps, smid

__all__ = ["gdc_launch_dependents", "gdc_wait", "globaltimer", "libdevice", "num_threads", "num_warps", "smid"]
