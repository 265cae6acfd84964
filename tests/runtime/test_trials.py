"""A tuned launch leaves the program's data as one launch would."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import treadle
import treadle.language as tl
from treadle import Config
from treadle.runtime.tuning import timing, trials
from treadle.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.filterwarnings("error::treadle.runtime.tuning.trials.NotTuned")

CONFIGS = [Config({}, num_warps=warps) for warps in (1, 2)]


def thrice(call, quantiles):
    call(), call(), call()
    return 1.0


def tuned(kernel, do_bench=thrice, **settings):
    return treadle.autotune(CONFIGS, [], do_bench=do_bench, **settings)(kernel)[(1,)]


@treadle.jit
def increment(source, target):
    at = tl.arange(0, 4)
    tl.store(target + at, tl.load(source + at) + 1)


def only_dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__)


KINDS = {
    "numpy": lambda x: x,
    "torch": torch.from_numpy,
    "a parameter": lambda x: torch.nn.Parameter(torch.from_numpy(x)),
    "dlpack": only_dlpack,
    "reinterpreted torch": lambda x: treadle.reinterpret(torch.from_numpy(x).view(torch.int32), tl.float32),
    "reinterpreted numpy": lambda x: treadle.reinterpret(x.view(np.int32), tl.float32),
}


@pytest.mark.parametrize("named", [[], ["target"]], ids=["unasked", "by restore_value"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_array_of_any_kind_is_changed_once(kind, named):
    x = np.zeros(4, np.float32)
    argument = KINDS[kind](x)
    tuned(increment, restore_value=named)(argument, argument)
    assert x.tolist() == [1] * 4 and getattr(argument, "_version", 0) == 0


def test_a_read_only_array_that_is_named_is_not_written_to(tmp_path):
    np.ones(4).tofile(tmp_path / "ones")
    tuned(increment, restore_value=["source"])(np.memmap(tmp_path / "ones", np.float64, "r"), y := np.zeros(4))
    assert y.tolist() == [2] * 4


def test_views_that_share_storage_and_writes_past_a_views_end():
    x = torch.arange(6.0)
    tuned(increment)(x[:1], x[2:3])
    assert x.tolist() == [0, 1, 1, 2, 3, 4]


def test_each_trial_starts_from_the_programs_data():
    @treadle.jit
    def push(count, queue):
        tl.store(queue + tl.atomic_add(count, 1), 7)  # a second push would be out of bounds

    count, queue = np.zeros(1, np.int32), np.zeros(1, np.int32)
    tuned(push)(count, queue)
    assert (count[0], queue[0]) == (1, 7)


@pytest.mark.parametrize("named", [[], ["pair", "tiles"]], ids=["unasked", "by restore_value"])
def test_tuples_descriptors_and_heuristics(named):
    @treadle.heuristics({"STEP": lambda named: 2})
    @treadle.jit
    def both(pair, tiles, STEP: tl.constexpr):
        tl.atomic_add(pair[1], pair[0])
        tiles.store([0], tiles.load([0]) + STEP)

    x, y = torch.zeros(1), torch.zeros(4)
    tuned(both, restore_value=named)((5.0, x), TensorDescriptor(y, [4], [1], [4]))
    assert (x.tolist(), y.tolist()) == ([5], [2] * 4)


@pytest.mark.parametrize("named", [[], ["target"]], ids=["unasked", "by restore_value"])
def test_an_interrupt_leaves_the_data_as_it_was(named, monkeypatch):
    def interrupt(launch):
        raise KeyboardInterrupt

    x = torch.zeros(4)
    monkeypatch.setattr(treadle.knobs.runtime, "launch_exit_hook", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tuned(increment, restore_value=named)(x, x)
    assert not x.any()


def test_only_what_is_both_read_and_written_and_not_named_is_copied(monkeypatch):
    copied, snapshot_of = [], trials.snapshot_of
    monkeypatch.setattr(trials, "snapshot_of", lambda *given: copied.append(given[2]) or snapshot_of(*given))
    x, y = torch.zeros(4), torch.zeros(4)
    tuned(increment)(x, y)
    tuned(increment, restore_value=["target"])(x, x)
    assert not copied
    tuned(increment)(x, x)
    assert copied == ["target"] * len(CONFIGS)


def test_restoring_is_not_timed(monkeypatch):
    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(timing.drivers, "torch_queries", lambda: None)
    assert timing.do_bench(timing.Prepared(lambda: spend(8), lambda: spend(0.25))) == 250


def test_what_cannot_be_put_back_is_not_timed():
    @treadle.jit
    def through(sources, targets):
        source, target = tl.load(sources).to(tl.pointer_type(tl.int32)), tl.load(targets).to(tl.pointer_type(tl.int32))
        tl.store(target, tl.load(source) + 1)

    x, y = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    to_x, to_y = torch.tensor([x.data_ptr()]), torch.tensor([y.data_ptr()])
    with pytest.warns(trials.NotTuned, match="addresses from `targets`"):
        tuned(through)(to_x, to_x)
    tuned(through)(to_x, to_y)
    assert (x.item(), y.item()) == (1, 2)
    tuned(through, pre_hook=lambda named, reset_only=False: x.fill_(5))(to_x, to_x)
    assert x.item() == 6


@pytest.mark.parametrize("kind", ["numpy", "a parameter", "reinterpreted torch", "reinterpreted numpy"])
def test_reset_to_zero_takes_any_kind(kind):
    x = np.full(4, 9, np.float32)
    argument = KINDS[kind](x)
    tuned(increment, reset_to_zero=["target"])(argument, argument)
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize("option", ["restore_value", "reset_to_zero"])
def test_a_name_that_is_no_parameter_is_refused(option):
    with pytest.raises(ValueError, match=f"`{option}` names `traget`"):
        tuned(increment, **{option: ["source", "traget"]})


@pytest.mark.parametrize(
    "pruning",
    [{"early_config_prune": lambda configs, *_, **__: configs[1:]}, {"perf_model": lambda **_: 0, "top_k": 1}],
)
def test_a_lone_configuration_is_neither_timed_nor_reset_for(pruning):
    x = np.full(4, 9.0)
    tuned(increment, lambda *_, **__: pytest.fail("timed"), prune_configs_by=pruning, reset_to_zero=["target"])(x, x)
    assert x.tolist() == [10] * 4
