"""Puts the instructions of a block in the order that its recipe or its directives ask for, and pins them there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from treadle.ir import Block, Function, Op, Span, Value
from treadle.targets.amd.codegen.instructions import call
from treadle.targets.amd.ordering.graph import Graph, linearised
from treadle.targets.amd.ordering.groups import DS, MFMA, SALU, TRANS, VALU, covered
from treadle.targets.amd.ordering.problems import problem_of
from treadle.targets.amd.ordering.solver import LEFT_OUT, Problem, Solution, solve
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
        recipe = owner.attrs.get("recipe", "none") if owner else "none"
        if directives:
            recipe = "directives"
        elif recipe == "none" or not any("mfma" in op.attrs for op in block.ops):
            continue
        graph, label = Graph(block, is_uniform), ""
        if owner is not None and owner.opcode == "for":
            label = owner.attrs["label"] = f"ordered{len(requests)}"
        problem = problem_of(graph, recipe, timing)
        solution = solve(problem)
        # Safe because the solver only adds edges, and none that closes a cycle, and `linearised` puts each op after its
        # ancestors whatever the anchors ask (test_any_anchors_give_a_legal_order). LLVM counts the waits afterwards.
        order = linearised(solution.ancestors, _anchors(graph, problem, solution))
        _pin(block, graph, order, solution)
        span = directives[0].span if directives else (owner or function).span
        requests.append(Request(span, recipe, label, *_asked(graph, problem, solution, order), solution.cost))
    return requests


def _conversions(graph: Graph, mfmas: list[int], placed: set[int]) -> dict[int, int]:
    """The vector instructions, beyond those `placed`, that only feed MFMAs; each with the first that needs it."""
    first_user: dict[int, int] = {}
    waiting: list[int] = []
    candidates = set(graph.of_class(VALU)) - placed
    for node in linearised(graph.ancestors, mfmas):
        if graph.classes[node] == MFMA:
            first_user.update(dict.fromkeys(waiting, node))
            waiting = []
        elif node in candidates and graph.uses(graph.ops[node].results, VALU).issubset(mfmas):
            waiting.append(node)
    return first_user


def _anchors(graph: Graph, problem: Problem, solution: Solution) -> list[int]:
    """A recipe has placed all that matters. Around an author's groups, the rest keeps the order of the program.

    What converts the operands of later MFMAs fills the time of earlier ones, and never comes just before its user.
    """
    members = sorted(problem.order, key=solution.groups[0].__getitem__) if problem.order else []
    mfmas = [node for node in members if graph.classes[node] == MFMA]
    conversions, following = _conversions(graph, mfmas, set(members)), dict(pairwise(mfmas))
    to_come, anchors = sum(1 << node for node in members), []
    for node in members:
        if graph.classes[node] == MFMA:
            ready = [other for other in conversions if not solution.ancestors[other] & to_come]
            due = sum(conversions[other] in (node, following.get(node)) for other in ready)
            for other in ready[: max(due, _HIDDEN_BY_MFMA)]:
                anchors.append(other)
                del conversions[other]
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
        # Within a group of vector instructions, LLVM is free.
        ends_run = node in members and not (same_group and graph.classes[node] == VALU)
        if members and (following is None or op.opcode == "sync" or ends_run):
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
        in_turn = sorted((wished[place] for place in places), key=member.__getitem__)
        for place, node in zip(places, in_turn, strict=True):
            wished[place] = node
    classes = named & ~_UNCOUNTED
    return classes, [graph.classes[node] for node in wished if graph.classes[node] & classes]
