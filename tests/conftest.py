"""Every test sees treadle as `triton`, and a cache of the session's own. Those marked `gpu` skip without one."""

import os
import sys
from pathlib import Path

import pytest

import treadle
from treadle.runtime import drivers

sys.path.insert(0, str(Path(__file__).parent))  # for the modules that several folders of tests share
treadle.install()
os.environ.setdefault("TREADLE_VERIFY", "1")  # the IR is checked after every pass


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    for variable in "TREADLE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR":
        os.environ[variable] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (drivers.has_gpu() and pytest.importorskip("torch").cuda.is_available()):
        pytest.skip("needs a GPU")


@pytest.fixture
def only_strategies(monkeypatch):
    """Call it with fields of a `Strategy`. The cost model then has only those contenders, wherever there are any."""
    from treadle.planner import contenders

    def restrict(**fields):
        def strategies(*given, original=contenders.strategies):
            found = original(*given)
            return [each for each in found if fields.items() <= vars(each).items()] or found

        monkeypatch.setattr(contenders, "strategies", strategies)
        monkeypatch.setattr("treadle.runtime.cache.store.read", lambda *_: None)
        monkeypatch.setattr("treadle.runtime.cache.store.write", lambda *_: None)

    return restrict
