"""The compiler's passes, in order. Each list takes the IR one stretch of the way:

front end -> preparation -> coarsening -> specialisation -> packing -> layouts -> numbering
          -> [the planner chooses a plan] -> restructuring -> pipelining -> memory -> the target's lowering
"""

from __future__ import annotations

from functools import partial

from treadle.abi.options import Options
from treadle.compiler.variants import Widths
from treadle.hardware.machine import Machine
from treadle.layout.conversions import assign_layouts
from treadle.layout.dots import plan_dots
from treadle.layout.mfma import order_k_for_reads, order_n_for_writes
from treadle.layout.movement import plan_conversions
from treadle.layout.tensor_memory import move_to_tensor_memory
from treadle.passes.asynchronous_dots import split_asynchronous_dots
from treadle.passes.atomics import weaken_unused_atomics
from treadle.passes.breaks import remove_breaks
from treadle.passes.coarsening import Coarsening, coarsen
from treadle.passes.comparisons import decide_comparisons, narrow_equalities
from treadle.passes.continues import drop_skipped_trips
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.extents import pad_extents
from treadle.passes.fusion import fuse_fp8_dots, fuse_products, fuse_sums_of_products, keep_sums_wide
from treadle.passes.induction import count_loops
from treadle.passes.manager import Pass
from treadle.passes.naming import name_printing_programs, number_ops
from treadle.passes.packing import drop_lost_realignments, pack_programs
from treadle.passes.padding import skip_padding
from treadle.passes.simplify import simplify
from treadle.passes.slices import lower_slices
from treadle.passes.speculation import speculate_loads
from treadle.passes.whole_masks import skip_whole_masks
from treadle.passes.widths import apply_row_lengths, apply_widths, mark_unsigned_divisions
from treadle.schedule.grid import map_programs_to_blocks
from treadle.schedule.hoisting import hoist_loads
from treadle.schedule.issuing import issue_dots
from treadle.schedule.pipelining import pipeline_loops
from treadle.schedule.rereading import reread_operands
from treadle.schedule.rings import load_through_rings
from treadle.schedule.roles import split_roles
from treadle.schedule.scheduling import Scheduling
from treadle.schedule.staging import stage_operands
from treadle.schedule.tma import store_by_tma


def preparation(options: Options) -> list[Pass]:
    """What holds for every target and every launch."""
    return [
        remove_breaks,
        simplify,
        narrow_equalities,
        count_loops,
        pad_extents,
        lower_slices,  # after `count_loops`, by which advancing pointers are index tiles
        simplify,
        drop_skipped_trips,
        speculate_loads,
        partial(fuse_products, multiplies=options.enable_fp_fusion),
        keep_sums_wide,
        weaken_unused_atomics,
        remove_dead_code,
    ]


def coarsening(chosen: list[Coarsening]) -> list[Pass]:
    """For the launches in which these loops' trips divide."""
    return [partial(coarsen, chosen=chosen), simplify]


def specialisation(widths: Widths, options: Options) -> list[Pass]:
    """What holds for the launches of one variant."""
    return [
        partial(apply_row_lengths, parts=widths.row_parts),
        partial(mark_unsigned_divisions, positions=widths.unsigned),
        partial(apply_widths, accesses=widths.accesses),
        skip_padding,
        partial(fuse_sums_of_products, multiplies=options.enable_fp_fusion),
        name_printing_programs,
    ]


def packing(axis: int, programs: int) -> list[Pass]:
    """For a plan whose blocks run several programs side by side. Each reduction has its `tree` by now."""
    return [partial(pack_programs, axis=axis, count=programs), simplify, drop_lost_realignments]


def layouts(machine: Machine, options: Options, warps: int, programs: int = 1) -> list[Pass]:
    """These settle every bit of the result. Nothing after them changes one."""
    return [
        partial(fuse_fp8_dots, machine=machine),
        partial(plan_dots, machine=machine, warps=warps, max_registers=options.maxnreg),
        partial(order_k_for_reads, machine=machine, kpack=options.kpack),
        partial(order_n_for_writes, machine=machine),
        partial(assign_layouts, machine=machine, warps=warps, programs=programs),
        remove_dead_code,
    ]


def numbering() -> list[Pass]:
    """The ops that a plan speaks of."""
    return [number_ops, move_to_tensor_memory, split_asynchronous_dots]


def restructuring(scheduling: Scheduling) -> list[Pass]:
    """The plan's transfers, grid and roles."""
    return [
        partial(hoist_loads, scheduling=scheduling),
        partial(stage_operands, scheduling=scheduling),
        partial(store_by_tma, scheduling=scheduling),
        partial(load_through_rings, scheduling=scheduling),
        partial(reread_operands, scheduling=scheduling),
        partial(issue_dots, scheduling=scheduling),
        remove_dead_code,
        partial(map_programs_to_blocks, scheduling=scheduling),
        partial(split_roles, scheduling=scheduling),
    ]


def pipelining(scheduling: Scheduling) -> list[Pass]:
    """The plan's loops and scratch. Buffers are then allocated, and barriers follow from those."""
    machine = scheduling.facts.machine
    return [
        partial(pipeline_loops, scheduling=scheduling),
        decide_comparisons,  # no earlier, or selects that a schedule file has rows for would be gone
        partial(skip_whole_masks, machine=machine),
        remove_dead_code,
        partial(plan_conversions, machine=machine, minimal_scratch=scheduling.plan.minimal_scratch),
    ]
