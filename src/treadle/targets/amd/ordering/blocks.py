"""Puts the instructions of a block in the order that its recipe or its directives ask for, and pins them there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from treadle.abi.options import Options
from treadle.ir import Block, Function, Op, Span, Value
from treadle.targets.amd.codegen.instructions import call
from treadle.targets.amd.ordering.graph import Graph, linearised
from treadle.targets.amd.ordering.groups import DS, MFMA, SALU, TRANS, VALU, covered
from treadle.targets.amd.ordering.node_sets import set_of, without
from treadle.targets.amd.ordering.problems import problem_of
from treadle.targets.amd.ordering.solver import LEFT_OUT, Problem, Solution, solve
from treadle.targets.amd.timing import Timing

_HIDDEN_BY_MFMA = 3  # vector instructions
_RESULT_LAG = 2  # MFMAs, after which one's result can be read without a wait
_UNCOUNTED = VALU | SALU | DS  # an op of these is not always one instruction, so they cannot be read back
_PREDICATED = ("load_global", "store_global", "atomic_global", "store_shared", "add_shared")
_NOTHING_CROSSES = 0  # as the mask of a scheduling barrier


class Request(NamedTuple):
    """What was asked of one block."""

    span: Span | None
    recipe: str
    label: str  # of its loop in the LLVM IR, if it is one
    classes: int  # those that `asked` lists
    asked: list[int]
    solution: Solution


def order_instructions(
    function: Function, is_uniform: Callable[[Value], bool], timing: Timing, options: Options
) -> list[Request]:
    requests: list[Request] = []
    for owner, block in list(_blocks_with_owners(function)):
        recipe, span = _recipe_for(block, owner)
        if recipe == "none":
            continue
        label = ""
        if owner is not None and owner.opcode == "for":
            label = owner.attrs["label"] = f"ordered{len(requests)}"
        graph = Graph(block, is_uniform)
        problem = problem_of(graph, recipe, timing)
        solution = solve(problem, options)
        # Safe because the solver only adds edges, and none that closes a cycle, and `linearised` puts each op after its
        # ancestors whatever the anchors ask (test_any_anchors_give_a_legal_order). LLVM counts the waits afterwards.
        order = linearised(solution.ancestors, _anchors(graph, problem, solution, recipe))
        block.ops = [*_pinned(graph, order, solution), block.ops[-1]]
        classes = _counted_classes(problem)
        wished = [graph.classes[node] for node in _wished_order(order, solution)]
        asked = [kind for kind in wished if kind & classes]
        requests.append(Request(span, recipe, label, classes, asked, solution))
    return requests


def _blocks_with_owners(function: Function) -> Iterator[tuple[Op | None, Block]]:
    yield None, function.body
    for op in function.walk():
        for block in op.blocks:
            yield op, block


def _recipe_for(block: Block, owner: Op | None) -> tuple[str, Span | None]:
    """The recipe, and the place that asks for it. The author's directives win over a loop's own."""
    for op in block.ops:
        if op.opcode == "directive":
            return "directives", op.span
    if owner is None or "recipe" not in owner.attrs or not any("mfma" in op.attrs for op in block.ops):
        return "none", None
    return owner.attrs["recipe"], owner.span


def _anchors(graph: Graph, problem: Problem, solution: Solution, recipe: str) -> list[int]:
    """A recipe has placed all that matters. Around an author's groups, the rest keeps the order of the program.

    What converts the operands of later MFMAs fills the time of earlier ones, and never comes just before its user.
    What scales a product follows it closely, so that the whole product is never in registers.
    """
    if not problem.order:
        return []
    [group_of] = solution.groups
    members = sorted(problem.order, key=group_of.__getitem__)
    mfmas = [node for node in members if graph.classes[node] == MFMA]
    next_mfma = dict(pairwise(mfmas))
    first_users = _conversions(graph, mfmas, set(members))
    consumers = {} if recipe == "attention" else _consumers(graph, mfmas, set(members))
    to_come = set_of(members)
    anchors = []
    for node in members:
        if graph.classes[node] == MFMA:
            ready = [other for other in first_users if not solution.ancestors[other] & to_come]
            due = [other for other in ready if first_users[other] in (node, next_mfma.get(node))]
            for conversion in ready[: max(len(due), _HIDDEN_BY_MFMA)]:
                anchors.append(conversion)
                del first_users[conversion]
        anchors.append(node)
        to_come = without(to_come, node)
        anchors += [other for other in consumers.get(node, ()) if not solution.ancestors[other] & to_come]
    return anchors


def _consumers(graph: Graph, mfmas: list[int], placed: set[int]) -> dict[int, list[int]]:
    """The vector instructions that work on finished products, by the MFMA during which their operands are ready."""
    latest = {node: position for position, node in enumerate(mfmas)}
    after: dict[int, list[int]] = defaultdict(list)
    for node, sources in enumerate(graph.sources):
        positions = [latest[source] for source in sources if source in latest]
        if positions and node not in latest:
            latest[node] = max(positions)
            if node not in placed and graph.classes[node] == VALU and latest[node] + _RESULT_LAG < len(mfmas):
                after[mfmas[latest[node] + _RESULT_LAG]].append(node)
    return after


def _conversions(graph: Graph, mfmas: list[int], placed: set[int]) -> dict[int, int]:
    """The vector instructions, beyond those `placed`, that only feed MFMAs; each with the first that needs it."""
    first_users: dict[int, int] = {}
    waiting: list[int] = []
    candidates = set(graph.of_class(VALU)) - placed
    for node in linearised(graph.ancestors, mfmas):
        if graph.classes[node] == MFMA:
            first_users.update(dict.fromkeys(waiting, node))
            waiting = []
        elif node in candidates and graph.uses(graph.ops[node].results, through=VALU).issubset(mfmas):
            waiting.append(node)
    return first_users


def _pinned(graph: Graph, order: Sequence[int], solution: Solution) -> Iterator[Op]:
    """The ops in `order`, with a scheduling barrier after each member of a group.

    That holds the order exactly, and keeps LLVM from merging neighbouring LDS accesses.
    """
    members: set[int] = set()
    for group_of in solution.groups:
        members.update(node for node, group in enumerate(group_of) if group != LEFT_OUT)
    if not members:
        for node in order:
            yield from _without_directive(graph.ops[node])
        return
    yield pin(graph.ops[0].span)
    exponentials: list[Value] = []  # since the last branch, which LLVM would sink them past
    for node, following in zip(order, [*order[1:], None], strict=True):
        op = graph.ops[node]
        if _branches(op):
            yield Op("native_effect", exponentials, attrs={"hold": True}, span=op.span)
            exponentials = []
        if graph.classes[node] == TRANS:
            exponentials += op.results
        yield from _without_directive(op)
        is_pinned = node in members and not _may_swap(graph, solution, node, following)
        if is_pinned or following is None or op.opcode == "sync":
            yield pin(op.span)


def _may_swap(graph: Graph, solution: Solution, node: int, following: int | None) -> bool:
    """Within a group of vector instructions, LLVM is free."""
    if following is None or graph.classes[node] != VALU:
        return False
    return all(group_of[node] == group_of[following] for group_of in solution.groups)


def _without_directive(op: Op) -> list[Op]:
    """The solver has obeyed the directives. Of those, LLVM needs only the scheduling barriers."""
    if op.opcode != "directive":
        return [op]
    if op.attrs["kind"] == "sched_barrier":
        return [pin(op.span, op.attrs["mask"])]
    return []


def pin(span: Span | None, mask: int = _NOTHING_CROSSES) -> Op:
    """A scheduling barrier, which only the classes of `mask` may cross."""
    return Op("native_effect", attrs={"text": call("void", "amdgcn.sched.barrier", f"i32 {mask}")}, span=span)


def _branches(op: Op) -> bool:
    """Whether `op` ends a basic block of LLVM's."""
    return bool(op.blocks) or (op.opcode in _PREDICATED and not op.operands[0].constant)


def _counted_classes(problem: Problem) -> int:
    """The classes that some group names, and that can be read back."""
    named = 0
    for groups in problem.pipelines:
        for group in groups:
            named |= covered(group.mask)
    return named & ~_UNCOUNTED


def _wished_order(order: Sequence[int], solution: Solution) -> list[int]:
    """`order`, if no dependence had kept a member from its group's place."""
    wished = list(order)
    for group_of in solution.groups:
        places = [place for place, node in enumerate(wished) if group_of[node] != LEFT_OUT]
        by_group = sorted((wished[place] for place in places), key=group_of.__getitem__)
        for place, node in zip(places, by_group, strict=True):
            wished[place] = node
    return wished
