"""Turns a block's recipe, or its directives, into groups for the solver."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from treadle.targets.amd.ordering import recipes
from treadle.targets.amd.ordering.graph import Graph
from treadle.targets.amd.ordering.groups import DS_READ, DS_WRITE, MFMA, VALU, VMEM_READ, Group, runs
from treadle.targets.amd.ordering.interleaving import interleaved
from treadle.targets.amd.ordering.node_sets import set_of
from treadle.targets.amd.ordering.solver import Problem
from treadle.targets.amd.timing import Timing


def problem_of(graph: Graph, recipe: str, timing: Timing) -> Problem:
    if recipe in ("directives", "small-gemm"):
        return Problem(graph.predecessors, graph.classes, _pipelines(graph, recipe))
    first_mfma = graph.ops[graph.of_class(MFMA)[0]]
    mfma = first_mfma.attrs["mfma"]
    if recipe == "attention":
        order = interleaved(graph, timing.mfma_cycles(mfma))
        groups = runs(graph.classes[node] for node in order)
    else:
        order, groups = _by_counts(graph, recipe, mfma, timing)
    return Problem(graph.predecessors, graph.classes, [groups], order)


def _pipelines(graph: Graph, recipe: str) -> list[list[Group]]:
    """One for each `sync_id` of the author's groups, and one for the small-GEMM strategy."""
    by_sync_id: dict[int, list[Group]] = defaultdict(list)
    for node, op in enumerate(graph.ops):
        if op.opcode == "directive" and op.attrs["kind"] == "sched_group_barrier":
            by_sync_id[op.attrs["pipeline"]].append(Group(op.attrs["mask"], op.attrs["size"], above=node))
    pipelines = list(by_sync_id.values())
    if recipe == "small-gemm" or any(op.attrs.get("kind") == "iglp_opt" for op in graph.ops):
        pipelines.append(recipes.small_gemm(len(graph.of_class(MFMA))))
    return pipelines


class _Accesses(NamedTuple):
    """The instructions that move the dots' operands."""

    loads: list[int]
    writes: list[int]
    ahead: list[int]  # reads for the next trip
    late: list[int]  # reads for this trip


def _by_counts(graph: Graph, recipe: str, mfma: str, timing: Timing) -> tuple[list[int], list[Group]]:
    """Counts what lowering emitted. Gives those instructions, each class in the order to fill its groups; and those."""
    accesses = _operand_accesses(graph)
    late_reads = set_of(accesses.late)
    ready = [node for node in graph.of_class(MFMA) if not graph.ancestors[node] & late_reads]
    waiting = [node for node in graph.of_class(MFMA) if graph.ancestors[node] & late_reads]
    mfmas = ready + waiting
    _sort_reads(graph, accesses, mfmas)
    tight = any(graph.ops[node].attrs["read_ahead"] == "tight" for node in accesses.ahead)
    operands = _operands(graph, accesses, mfma, timing)
    # Small tiles that pass by the LDS are loaded first, so that waiting for them leaves the large ones in flight.
    first_in_lds = min([*accesses.writes, *accesses.ahead, *accesses.late], default=0)
    plain = [node for node in graph.of_class(VMEM_READ) if node not in accesses.loads]
    at_the_top = [node for node in plain if node < first_in_lds]
    in_refill = [node for node in plain if first_in_lds <= node < min(accesses.loads, default=0)]
    if in_refill:
        operands.insert(0, recipes.Operand(len(in_refill), writes=0, reads=0, rate=1))
    if recipe == "ping-pong":
        groups = recipes.ping_pong(len(mfmas), operands, len(ready))
    else:
        groups = recipes.local_prefetch(len(mfmas), operands, len(ready), tight)
    order = [*at_the_top, *accesses.late, *accesses.writes, *in_refill, *accesses.loads, *accesses.ahead, *mfmas]
    return order, [Group(VMEM_READ, len(at_the_top)), *groups]


def _operand_accesses(graph: Graph) -> _Accesses:
    def of_operands(kind: int) -> list[int]:
        return [node for node in graph.of_class(kind) if "operand" in graph.ops[node].attrs]

    reads = of_operands(DS_READ)
    ahead = [node for node in reads if graph.ops[node].attrs.get("read_ahead")]
    late = [node for node in reads if not graph.ops[node].attrs.get("read_ahead")]
    return _Accesses(of_operands(VMEM_READ), of_operands(DS_WRITE), ahead, late)


def _sort_reads(graph: Graph, accesses: _Accesses, mfmas: list[int]) -> None:
    """Put the reads in the order of the MFMAs that take them."""
    position_of = {node: position for position, node in enumerate(mfmas)}

    def positions(users: set[int]) -> list[int]:
        return [position_of[user] for user in users if user in position_of]

    def when_needed(read: int) -> int:
        return min(positions(graph.uses(graph.ops[read].results, through=VALU)), default=0)

    def when_needed_in_next_trip(read: int) -> int:
        uses = positions(graph.uses_in_next_trip(read, through=VALU))
        if accesses.late:
            return min(uses, default=0)
        # With all of K in registers, a read must wait for the last use of the fragment that it replaces.
        return max(uses, default=0)

    accesses.late.sort(key=when_needed)
    accesses.ahead.sort(key=when_needed_in_next_trip)


def _operands(graph: Graph, accesses: _Accesses, mfma: str, timing: Timing) -> list[recipes.Operand]:
    """The counts for each operand of the dots."""

    def operand_of(node: int) -> int:
        return graph.ops[node].attrs["operand"]

    def own(nodes: list[int], number: int) -> list[int]:
        return [node for node in nodes if operand_of(node) == number]

    reads = sorted(accesses.ahead + accesses.late)
    operands = []
    for number in dict.fromkeys(map(operand_of, [*accesses.writes, *accesses.loads, *reads])):
        loads, writes, ahead, late = (len(own(nodes, number)) for nodes in accesses)
        max_words = max((len(graph.ops[node].results) for node in own(reads, number)), default=0)
        rate = timing.reads_per_mfma(mfma, 4 * max_words)
        operands.append(recipes.Operand(loads, writes, ahead, rate, late))
    return operands
