"""`treadle compare`: each kernel of a program under treadle and under an installed Triton, on the same inputs.

In each process of the program, `watching` sees the launches, has `trial` repeat some of them on copies, and writes
`records` as it goes. The command then gathers those into a `report`.
"""
