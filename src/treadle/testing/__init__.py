"""`triton.testing`: timing, tables and plots of benchmarks, and comparing results."""

from treadle.runtime.tuning.timing import do_bench, do_bench_cudagraph
from treadle.testing.limits import get_dram_gbps, get_max_simd_tflops, get_max_tensorcore_tflops, nvsmi
from treadle.testing.report import Benchmark, Mark, perf_report
from treadle.testing.tolerance import assert_close

__all__ = [
    "Benchmark",
    "Mark",
    "assert_close",
    "do_bench",
    "do_bench_cudagraph",
    "get_dram_gbps",
    "get_max_simd_tflops",
    "get_max_tensorcore_tflops",
    "nvsmi",
    "perf_report",
]
