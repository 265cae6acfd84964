"""Turns a block's recipe, or its directives, into groups for the solver."""

from __future__ import annotations

from collections import defaultdict

from treadle.targets.amd.ordering import recipes
from treadle.targets.amd.ordering.graph import Graph
from treadle.targets.amd.ordering.groups import DS_READ, DS_WRITE, MFMA, VALU, VMEM_READ, Group, runs
from treadle.targets.amd.ordering.interleaving import interleaved
from treadle.targets.amd.ordering.solver import Problem
from treadle.targets.amd.timing import Timing


def problem_of(graph: Graph, recipe: str, timing: Timing) -> Problem:
    if recipe in ("directives", "small-gemm"):
        return Problem(graph.predecessors, graph.classes, _pipelines(graph, recipe == "small-gemm"))
    mfma = graph.ops[graph.of_class(MFMA)[0]].attrs["mfma"]
    if recipe == "attention":
        order = interleaved(graph, timing.mfma_cycles(mfma))
        groups = runs(graph.classes[node] for node in order)
    else:
        order, groups = _local_prefetch(graph, mfma, timing)
    return Problem(graph.predecessors, graph.classes, [groups], order)


def _pipelines(graph: Graph, small_gemm: bool) -> list[list[Group]]:
    by_number: dict[int | None, list[Group]] = defaultdict(list)
    for node, op in enumerate(graph.ops):
        if op.opcode == "directive" and op.attrs["kind"] == "sched_group_barrier":
            by_number[op.attrs["pipeline"]].append(Group(op.attrs["mask"], op.attrs["size"], node))
        small_gemm |= op.attrs.get("kind") == "iglp_opt"
    if small_gemm:
        by_number[None] = recipes.small_gemm(len(graph.of_class(MFMA)))
    return list(by_number.values())


def _local_prefetch(graph: Graph, mfma: str, timing: Timing) -> tuple[list[int], list[Group]]:
    """Counts what lowering emitted. Gives those instructions, each class in the order to fill its groups; and those."""
    ops = graph.ops
    loads, writes, reads = (
        [node for node in graph.of_class(kind) if "operand" in ops[node].attrs]
        for kind in (VMEM_READ, DS_WRITE, DS_READ)
    )
    ahead = [node for node in reads if ops[node].attrs.get("read_ahead")]
    late = [node for node in reads if node not in ahead]
    waits = sum(1 << node for node in late)
    mfmas = sorted(graph.of_class(MFMA), key=lambda node: bool(graph.ancestors[node] & waits))
    turn = {node: position for position, node in enumerate(mfmas)}

    def turns(users: set[int]) -> list[int]:
        return [turn[user] for user in users if user in turn] or [0]

    late.sort(key=lambda node: min(turns(graph.uses(ops[node].results, VALU))))
    # With all of K in registers, a read must wait for the last use of the fragment that it replaces.
    ahead.sort(key=lambda node: (min if late else max)(turns(graph.uses_in_next_trip(node, VALU))))
    operands = []
    for number in dict.fromkeys(ops[node].attrs["operand"] for node in (*writes, *loads, *reads)):
        own_loads, own_writes, own_ahead, own_late = (
            [node for node in nodes if ops[node].attrs["operand"] == number] for nodes in (loads, writes, ahead, late)
        )
        rate = timing.reads_per_mfma(mfma, max((4 * len(ops[n].results) for n in own_ahead + own_late), default=0))
        operands.append(recipes.Operand(len(own_loads), len(own_writes), len(own_ahead), rate, len(own_late)))
    tight = any(ops[node].attrs["read_ahead"] == "tight" for node in ahead)
    ready = sum(not graph.ancestors[node] & waits for node in mfmas)
    # Small tiles that pass by the LDS are loaded first, so that waiting for them leaves the large ones in flight.
    direct = [node for node in graph.of_class(VMEM_READ) if node < min(writes + reads, default=0) and node not in loads]
    groups = [Group(VMEM_READ, len(direct)), *recipes.local_prefetch(len(mfmas), operands, ready, tight)]
    return [*direct, *late, *writes, *loads, *ahead, *mfmas], groups
