"""Puts the instructions of a block in the order that its recipe or its directives ask for, and pins them there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from treadle.ir import Block, Function, Op, Span, Value
from treadle.targets.amd import recipes
from treadle.targets.amd.graph import Graph, linearised
from treadle.targets.amd.groups import DS, DS_READ, DS_WRITE, MFMA, SALU, TRANS, VALU, VMEM_READ, Group, covered, runs
from treadle.targets.amd.instructions import call
from treadle.targets.amd.interleaving import interleaved
from treadle.targets.amd.solver import LEFT_OUT, Problem, Solution, solve
from treadle.targets.amd.timing import Timing

_HIDDEN_BY_MFMA = 3  # vector instructions
_UNCOUNTED = VALU | SALU | DS  # an op of these is not always one instruction, so they cannot be read back


class Request(NamedTuple):
    """What was asked of one block."""

    span: Span | None
    recipe: str
    label: str  # of its loop in the LLVM IR, if it is one
    classes: int  # those that `asked` lists
    asked: list[int]
    cost: int  # the solver's


def order_instructions(function: Function, is_uniform: Callable[[Value], bool], timing: Timing) -> list[Request]:
    requests: list[Request] = []
    for owner, block in [(None, function.body), *((op, block) for op in function.walk() for block in op.blocks)]:
        directives = [op for op in block.ops if op.opcode == "directive"]
        recipe = "directives" if directives else owner.attrs.get("recipe", "none") if owner else "none"
        if recipe == "none" or not (directives or any("mfma" in op.attrs for op in block.ops)):
            continue
        graph, label = Graph(block, is_uniform), ""
        if owner is not None and owner.opcode == "for":
            label = owner.attrs["label"] = f"ordered{len(requests)}"
        problem = _problem(graph, recipe, timing)
        solution = solve(problem)
        order = linearised(solution.ancestors, _anchors(graph, problem, solution))
        _pin(block, graph, order, solution)
        span = directives[0].span if directives else (owner or function).span
        requests.append(Request(span, recipe, label, *_asked(graph, problem, solution, order), solution.cost))
    return requests


def _problem(graph: Graph, recipe: str, timing: Timing) -> Problem:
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
    ahead = [node for node in reads if ops[node].attrs.get("prefetch")]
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
        own = [
            [node for node in nodes if ops[node].attrs["operand"] == number] for nodes in (loads, writes, ahead, late)
        ]
        width = max((4 * len(ops[node].results) for node in own[2] + own[3]), default=0)
        operands.append(
            recipes.Operand(len(own[0]), len(own[1]), len(own[2]), timing.reads_per_mfma(mfma, width), len(own[3]))
        )
    tight = any(ops[node].attrs["prefetch"] == "tight" for node in ahead)
    ready = sum(not graph.ancestors[node] & waits for node in mfmas)
    # Small tiles that pass by the LDS are loaded first, so that waiting for them leaves the large ones in flight.
    direct = [node for node in graph.of_class(VMEM_READ) if node < min(writes + reads, default=0) and node not in loads]
    groups = [Group(VMEM_READ, len(direct)), *recipes.local_prefetch(len(mfmas), operands, ready, tight)]
    return [*direct, *late, *writes, *loads, *ahead, *mfmas], groups


def _anchors(graph: Graph, problem: Problem, solution: Solution) -> list[int]:
    """A recipe has placed all that matters. Around an author's groups, the rest keeps the order of the program.

    What converts the operands of later MFMAs fills the time of earlier ones, and never comes just before its user.
    """
    members = sorted(problem.order, key=solution.groups[0].__getitem__) if problem.order else []
    mfmas, placed = [node for node in members if graph.classes[node] == MFMA], set(members)
    turn: dict[int, int] = {}  # the first MFMA that needs each conversion
    converting: list[int] = []
    for node in linearised(graph.ancestors, mfmas):
        if graph.classes[node] == MFMA:
            turn.update(dict.fromkeys(converting, node))
            converting = []
        elif (
            graph.classes[node] == VALU
            and node not in placed
            and not graph.uses(graph.ops[node].results, VALU) - set(mfmas)
        ):
            converting.append(node)
    following, to_come, anchors = dict(pairwise(mfmas)), sum(1 << node for node in members), []
    for node in members:
        if graph.classes[node] == MFMA:
            ready = [other for other in turn if not solution.ancestors[other] & to_come]
            due = sum(turn[other] in (node, following.get(node)) for other in ready)
            for other in ready[: max(due, _HIDDEN_BY_MFMA)]:
                anchors.append(other)
                del turn[other]
        anchors.append(node)
        to_come ^= 1 << node
    return anchors


def _fence(mask: int, span: Span | None) -> Op:
    return Op("native_effect", attrs={"text": call("void", "amdgcn.sched.barrier", f"i32 {mask}")}, span=span)


def _branches(op: Op) -> bool:
    predicated = op.opcode in ("load_global", "store_global", "atomic_global", "store_shared", "add_shared")
    return bool(op.blocks) or (predicated and not op.operands[0].constant)


def _pin(block: Block, graph: Graph, order: Sequence[int], solution: Solution) -> None:
    """A fence after each member holds the order exactly, and keeps LLVM from merging neighbouring LDS accesses."""
    members = {node for groups in solution.groups for node, group in enumerate(groups) if group != LEFT_OUT}
    ops = [_fence(0, block.ops[0].span)] * bool(members)
    exponentials: list[Value] = []  # since the last branch
    for node, following in zip(order, [*order[1:], None], strict=True):
        op = graph.ops[node]
        if members and _branches(op):
            ops.append(Op("native_effect", exponentials, attrs={"hold": True}, span=op.span))
            exponentials = []
        exponentials += op.results * (graph.classes[node] == TRANS)
        if op.opcode != "directive":
            ops.append(op)
        elif op.attrs["kind"] == "sched_barrier":
            ops.append(_fence(op.attrs["mask"], op.span))
        same_group = following is not None and all(groups[node] == groups[following] for groups in solution.groups)
        if members and (
            following is None
            or op.opcode == "sync"
            or (node in members and not (same_group and graph.classes[node] == VALU))
        ):
            ops.append(_fence(0, op.span))
    block.ops = [*ops, block.ops[-1]]


def _asked(graph: Graph, problem: Problem, solution: Solution, order: Sequence[int]) -> tuple[int, list[int]]:
    """The classes that can be read back, and their order if every member had come in its group's turn."""
    named = 0
    wished = list(order)
    for groups, member in zip(problem.pipelines, solution.groups, strict=True):
        for group in groups:
            named |= covered(group.mask)
        places = [place for place, node in enumerate(wished) if member[node] != LEFT_OUT]
        for place, node in zip(
            places, sorted((wished[place] for place in places), key=member.__getitem__), strict=True
        ):
            wished[place] = node
    classes = named & ~_UNCOUNTED
    return classes, [graph.classes[node] for node in wished if graph.classes[node] & classes]
