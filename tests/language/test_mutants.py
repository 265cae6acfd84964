from collections import Counter

from mutation import try_mutant


def test_a_mutated_kernel_gives_a_result_or_an_error_at_its_own_line():
    outcomes = Counter(map(try_mutant, range(400)))
    assert outcomes["ran"] > 40 and outcomes["refused"] > 100
