"""The yardstick on CDNA: right in the simulator, and in the asked order. `benchmarks/amd.py check` runs it all."""

import re
from unittest import mock

import pytest
import torch
from yardstick_cases import CASES, attention, kernels, matmul, tiles

import treadle
from treadle.targets.amd.listing.loops import innermost_loops

CHIPS = ("gfx90a", "gfx942", "gfx950")
HINTS = ("none", "local-prefetch", "small-gemm")


def compiled(case, chip, monkeypatch, **options):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    with mock.patch("treadle.simulator.simulate"):
        return case.launch(**case.config | options).binary


def choices(binary, topic):
    return [decision for decision in binary.decisions if decision.topic == topic]


@pytest.mark.parametrize(("number", "name"), list(enumerate(CASES)))
def test_each_case_is_right(number, name, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", CHIPS[number % 3])
    assert CASES[name]("cpu").check().asm["hsaco"].startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["matmul-ragged", "attention"])
def test_no_hint_changes_a_bit(name, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    case, results = attention(1, 192, 32, False, "cpu") if name == "attention" else CASES[name]("cpu"), []
    for hint in "auto", *HINTS:
        case.check(schedule_hint=hint, BM=64, BN=32, num_warps=2)
        results.append(case.outputs[0].clone())
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("k", [0, 32, 64, 96, 160])
@pytest.mark.parametrize("hint", ["auto", "local-prefetch"])
def test_fewer_trips_than_stages(k, hint, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    a, b, c = torch.ones(32, 160).half(), torch.arange(160).half().expand(32, 160).contiguous().T, torch.empty(32, 32)
    kernels.matmul[(1,)](
        a, b, c, 32, 32, k, *a.stride(), *b.stride(), *c.stride(), **tiles(32, 32, 64, 2), schedule_hint=hint
    )
    assert c.eq(sum(range(k))).all()


@pytest.mark.parametrize("chip", CHIPS[:2])
@pytest.mark.parametrize(
    ("tile", "prefetched"),
    [((256, 128, 64, 8), "all"), ((128, 128, 64, 4), "all"), ((256, 256, 64, 8), "the first half")],
)
def test_local_prefetch_takes_effect(tile, prefetched, chip, monkeypatch):
    case = matmul(256, 256, 320, tiles(*tile), "cpu", torch.float16)
    binary = compiled(case, chip, monkeypatch, schedule_hint="Local_Prefetch")
    (loop,), (order,), (recipe,) = innermost_loops(binary.assembly), choices(binary, "order"), choices(binary, "recipe")
    assert order.choice.endswith("(100%)") and recipe.reason.endswith(f"{prefetched} of the fragments is prefetched")
    assert not binary.spills and not any(text.startswith("v_accvgpr") for text in loop.instructions)
    assert prefetched != "all" or not any(text.startswith("s_nop") for text in loop.instructions)

    def registers(opcodes):
        found = (re.match(rf"(?:{opcodes})\S* v\[?(\d+):?(\d*)", text) for text in loop.instructions)
        return {at for m in found if m for at in range(int(m[1]), int(m[2] or m[1]) + 1)}

    assert not registers("v_mov|v_pk_mov") & registers("v_mfma"), "an accumulator is moved"
    if (tile, chip) == ((128, 128, 64, 4), "gfx942"):  # not through the compiler's own reading
        letters = {"v_mfma": "M", "ds_write": "w", "ds_read": "r", "buffer_load": "L", "s_barrier": "|"}
        found = "".join(
            letter for text in loop.instructions for name, letter in letters.items() if text.startswith(name)
        )
        assert found == "|" + "wMLMMMMM" * 8 + "|" + "rM" * 16


@pytest.mark.parametrize("chip", CHIPS)
def test_attention_spreads_its_exponentials_over_a_dot(chip, monkeypatch):
    binary = compiled(CASES["attention-d128"]("cpu"), chip, monkeypatch, schedule_hint="attention")
    (loop,), (order,) = innermost_loops(binary.assembly), choices(binary, "order")
    found = "".join(
        "M" if "mfma" in text else "e" for text in loop.instructions if text.startswith(("v_mfma", "v_exp"))
    )
    assert order.choice.endswith("(100%)") and found.count("e") == 17 and "eee" not in found
    assert "MMM" not in found.rstrip("M") and len(found.rstrip("M")) >= len(found) // 2


@pytest.mark.parametrize("chip", CHIPS[1:])
@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize("by_row", [True, False])
def test_staged_operands_have_no_bank_conflicts(by_row, side, chip, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    launches = []
    treadle.knobs.runtime.launch_exit_hook.add(launches.append)
    try:
        conflicts = []
        for k in 64, 192:  # the epilogue's conversion is the same in both
            matmul(64, 64, k, tiles(64, 64, 64), "cpu", weights_by_row=by_row).check(matrix_instr_nonkdim=side)
            conflicts.append(launches[-1].report.bank_conflicts)
    finally:
        treadle.knobs.runtime.launch_exit_hook.remove(launches.append)
    assert conflicts[0] == conflicts[1]
