"""`treadle selftest`: checks the compiler's instructions and a set of kernels on the GPU at hand."""
