"""Comparisons that are decided or narrowed keep their outcomes."""

import pytest
import torch

import treadle
import treadle.language as tl


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")


@treadle.jit
def count(out, LENGTH: tl.constexpr):
    total = tl.zeros((128,), tl.int32)
    for start in range(0, LENGTH, 128):
        total += start + tl.arange(0, 128) < LENGTH
    tl.store(out + tl.arange(0, 128), total)


@pytest.mark.parametrize(("length", "is_decided"), [(512, True), (511, False), (385, False)])
def test_a_mask_goes_only_if_the_loop_proves_it(length, is_decided):
    out = torch.zeros(128, dtype=torch.int32)
    scheduled = count[(1,)](out, length).asm["scheduled"]
    assert ("i1[128] = lt" not in scheduled) == is_decided
    assert torch.equal(out, (torch.arange(512) < length).view(4, 128).sum(0, dtype=torch.int32))


@treadle.jit
def is_aligned(data, out, offset):
    words = (data + offset).to(tl.pointer_type(tl.int32))
    tl.store(out, words.to(tl.int64) & 3 == 0)


@pytest.mark.parametrize("offset", [2, 3, 4])
def test_a_kernel_can_test_the_alignment_of_a_pointer(offset):
    out = torch.full((1,), 7, dtype=torch.int32)
    is_aligned[(1,)](torch.zeros(64, dtype=torch.int8), out, offset)
    assert out.item() == (offset == 4)


@treadle.jit
def one_hot(labels, same, different, TYPE: tl.constexpr):
    columns = (tl.arange(0, 64) - 2).to(TYPE)[None, :]
    label, at = tl.load(labels + tl.arange(0, 8))[:, None], tl.arange(0, 512).reshape(8, 64)
    tl.store(same + at, columns == label)
    tl.store(different + at, label != columns)


@pytest.mark.parametrize("narrow", [tl.int32, tl.uint32])
def test_wide_labels_equal_narrow_columns_only_in_all_their_bits(narrow):
    labels = torch.tensor([5, -1, -100, 2**32 + 5, 2**32 - 1, -(2**32), 2**63 - 1, 0])
    same, different = torch.zeros(2, 8, 64, dtype=torch.bool)
    assert "i64[8, 64] = broadcast" not in one_hot[(1,)](labels, same, different, narrow).asm["scheduled"]
    columns = torch.arange(-2, 62) if narrow is tl.int32 else torch.arange(-2, 62) % 2**32
    assert torch.equal(same, columns == labels[:, None]) and torch.equal(different, ~same)
