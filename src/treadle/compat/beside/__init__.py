"""An installed Triton, at work in the process in which `import triton` gives treadle.

`loading` keeps Triton's modules apart from the alias's, `twins` gives a kernel of treadle's to Triton, and `launching`
launches it there. `way_out` does so for the kernels that the user names; `treadle compare` for all.
"""
