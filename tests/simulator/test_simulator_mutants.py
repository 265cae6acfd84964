from itertools import product

import mutants
import pytest


@pytest.mark.parametrize(
    ("kernel", "target"), [*product(mutants.KERNELS, ["sm90", "sm80"]), ("matmul", "sm100"), ("matmul", "sm120")]
)
def test_deleting_a_barrier_wait_or_fence_is_reported(kernel, target):
    verdicts = list(mutants.verdicts(kernel, target))
    assert [(line, text) for line, text, verdict in verdicts if verdict == "SURVIVES"] == []
    assert sum(verdict == "reported" for *_, verdict in verdicts) > len(verdicts) / 2
