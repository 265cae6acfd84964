"""The recipes that follow from counts, and the solver that fills their groups."""

import itertools
import random

import pytest

from treadle.abi.options import Options
from treadle.targets.amd.ordering import groups
from treadle.targets.amd.ordering.graph import linearised
from treadle.targets.amd.ordering.groups import ALU, DS, DS_READ, DS_WRITE, MFMA, TRANS, VALU, VMEM_READ, Group, covered
from treadle.targets.amd.ordering.recipes import Operand, local_prefetch, small_gemm
from treadle.targets.amd.ordering.solver import LEFT_OUT, Problem, solve
from treadle.targets.amd.timing import TIMINGS

GREEDY = Options(solver_cutoff=0)


def spelt(pipeline):
    return groups.describe(group.mask for group in pipeline for _ in range(group.size))


def test_the_worked_example():
    rate = TIMINGS["gfx942"].reads_per_mfma("mfma.f32.16x16x16f16", 16)
    pipeline = local_prefetch(128, [Operand(4, 4, 16, rate), Operand(4, 4, 8, rate)])
    refill = [Group(DS_WRITE, 1), Group(MFMA, 1), Group(VMEM_READ, 1), Group(MFMA, 12)]
    assert pipeline == 8 * refill + 24 * [Group(DS_READ, 1), Group(MFMA, 1)]
    assert spelt(pipeline) == "8 x [write 1, MFMA 1, load 1, MFMA 12], 24 x [read 1, MFMA 1]"


def test_remainders_go_first_and_the_short_cluster_last():
    assert spelt(local_prefetch(10, [Operand(2, 3, 5, 2)])) == (
        "2 x [write 1, MFMA 1], load 1, MFMA 2, write 1, MFMA 1, load 1, MFMA 2, 2 x [read 2, MFMA 1], read 1, MFMA 1"
    )


def test_with_too_few_mfmas_the_last_groups_get_none():
    assert spelt(local_prefetch(2, [Operand(1, 1, 4, 1)])) == "write 1, load 1, 2 x [read 1, MFMA 1], read 2"


def test_every_instruction_is_in_exactly_one_group():
    generator = random.Random(0)
    for _ in range(3000):
        mfmas, partly = generator.choice([0, 1, 3, generator.randrange(200)]), generator.randrange(2)
        operands = [
            Operand(*generator.choices(range(12), k=3), generator.randint(1, 4), partly * generator.randrange(9))
            for _ in range(generator.randrange(4))
        ]
        pipeline = local_prefetch(mfmas, operands, generator.randint(0, mfmas), generator.random() < 0.5)
        loads, writes, reads, _, late = map(sum, zip(*operands, (0,) * 5, strict=True))
        totals = [
            sum(size for mask, size, _ in pipeline if mask == kind) for kind in (MFMA, VMEM_READ, DS_WRITE, DS_READ)
        ]
        assert totals == [mfmas, loads, writes, reads + late]
        assert all(group.size > 0 for group in pipeline)


def test_masks_and_the_small_gemm_strategy():
    assert covered(ALU) == 0x40F and covered(VALU) == VALU and covered(0x90) == 0x3F0
    assert small_gemm(2) == [Group(DS, 2), Group(MFMA, 1)] * 6


def test_the_solvers_worked_example():
    classes, pipeline = [DS_READ, DS_READ, MFMA, MFMA], [Group(DS_READ, 1), Group(MFMA, 1)] * 2
    apart = solve(Problem([[], [], [0], [1]], classes, [pipeline]), Options())
    assert (apart.cost, linearised(apart.ancestors, [])) == (0, [0, 2, 1, 3])
    shared = solve(Problem([[], [], [0, 1], [1]], classes, [pipeline]), GREEDY)
    assert (shared.cost, shared.groups) == (1, [[0, 2, 3, 1]])


def random_problem(generator, most):
    count, kinds = generator.randint(2, most), (MFMA, DS_READ, VALU, TRANS)
    predecessors = [[other for other in range(node) if generator.random() < 0.4] for node in range(count)]
    pipelines = [
        [
            Group(
                generator.choice((*kinds, ALU, DS)), generator.randint(1, 2), generator.choice([None, None, count - 1])
            )
            for _ in range(generator.randint(1, 4))
        ]
        for _ in range(generator.choice([1, 1, 2]) if count < 5 else 1)
    ]
    return Problem(predecessors, generator.choices(kinds, k=count), pipelines)


def candidates(problem):
    found = []
    for number, pipeline in enumerate(problem.pipelines):
        for node, kind in enumerate(problem.classes):
            fits = [
                at for at, g in enumerate(pipeline) if covered(g.mask) & kind and (g.above is None or node < g.above)
            ]
            found += [(number, node, fits)] * bool(fits)
    return found


def cost_of(problem, choices):
    """Of the first candidates' choices, by the definition: edge by edge. None if a group overflows."""
    edges = {(source, node) for node, sources in enumerate(problem.predecessors) for source in sources}
    everyone, members, cost = candidates(problem), [], 0

    def reaches(start, goal):
        return start == goal or any(reaches(target, goal) for source, target in edges if source == start)

    for (number, node, _), group in zip(everyone, choices, strict=False):
        if group == LEFT_OUT:
            cost += len(everyone) // 2 + 1
            continue
        others = [(other, place) for pipeline, other, place in members if pipeline == number]
        if sum(place == group for _, place in others) == problem.pipelines[number][group].size:
            return None
        for source, target in [(o, node) for o, at in others if at < group] + [
            (node, o) for o, at in others if at > group
        ]:
            if reaches(target, source):
                cost += 1
            else:
                edges.add((source, target))
        members.append((number, node, group))
    return cost


def choices_of(problem, solution):
    return [solution.groups[number][node] for number, node, _ in candidates(problem)]


def test_greedy_takes_the_cheapest_group_and_the_earliest_of_equals():
    generator = random.Random(1)
    for _ in range(400):
        problem, expected = random_problem(generator, 9), []
        for _, _, fits in candidates(problem):
            costs = [(cost, group) for group in fits if (cost := cost_of(problem, [*expected, group])) is not None]
            expected.append(min(costs)[1] if costs else LEFT_OUT)
        greedy = solve(problem, GREEDY)
        assert (choices_of(problem, greedy), greedy.cost) == (expected, cost_of(problem, expected))


def test_exact_equals_brute_force_and_is_never_worse_than_greedy():
    generator, gains = random.Random(2), 0
    for trial in range(300):
        problem = random_problem(generator, 6)
        every = itertools.product(*([*fits, LEFT_OUT] for _, _, fits in candidates(problem)))
        least = min(cost for choices in every if (cost := cost_of(problem, choices)) is not None)
        unlimited = Options(solver_max_branches=0, solver_cheapest_first=bool(trial % 2))
        greedy, exact = solve(problem, GREEDY), solve(problem, unlimited)
        assert exact.proven and exact.cost == least == cost_of(problem, choices_of(problem, exact)) <= greedy.cost
        gains += exact.cost < greedy.cost
        order = linearised(exact.ancestors, [])
        assert all(order.index(s) < order.index(n) for n, sources in enumerate(problem.predecessors) for s in sources)
    assert gains >= 10


def test_any_anchors_give_a_legal_order():
    generator = random.Random(3)
    for _ in range(200):
        problem = random_problem(generator, 9)
        nodes = list(range(len(problem.classes)))
        order = linearised(solve(problem, GREEDY).ancestors, generator.sample(nodes, len(nodes)))
        assert sorted(order) == nodes
        assert all(order.index(s) < order.index(n) for n, sources in enumerate(problem.predecessors) for s in sources)


@pytest.mark.parametrize("cheapest_first", [False, True])
def test_leaving_an_instruction_out_can_be_cheapest(cheapest_first):
    """Five reads depend on the MFMA that is asked to follow them."""
    problem = Problem([[], *[[0]] * 5], [MFMA, *[DS_READ] * 5], [[Group(DS_READ, 5), Group(MFMA, 1)]])
    exact = solve(problem, Options(solver_cheapest_first=cheapest_first))
    assert (solve(problem, GREEDY).cost, exact.cost, exact.groups[0][0]) == (5, 4, LEFT_OUT)
    for limit in {"solver_max_branches": 2}, {"solver_cutoff": 5}:
        stopped = solve(problem, Options(solver_cheapest_first=cheapest_first, **limit))
        assert (stopped.cost, stopped.proven) == (5, False)
