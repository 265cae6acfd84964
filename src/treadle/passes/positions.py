"""Where blocks and programs are not one to one, the kernel must be told the grid, and is changed to suit."""

from __future__ import annotations

from treadle.analysis.threads import only_orders_launches
from treadle.ir import Function, Value
from treadle.ir.types import i32

GRID_PARAMETERS = 3


def add_grid_parameters(function: Function) -> list[Value]:
    """The grid's extents, which become the last parameters."""
    extents = [Value(i32.scalar, name=f"grid_{axis}") for axis in "xyz"]
    function.body.args += extents
    return extents


def drop_early_releases(function: Function) -> None:
    """One program's `gdc_launch_dependents` would count for its whole block, whose end says the same in time."""
    for op in function.walk():
        if only_orders_launches(op) and "launch_dependents" in op.attrs["text"]:
            op.opcode, op.attrs = "const", {"value": 0}
