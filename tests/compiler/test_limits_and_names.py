import runpy

import numpy as np
import pytest
from building import Built, normal

import treadle
import treadle.language as tl
from treadle.lower import builder
from treadle.simulator import SimulationError


@treadle.jit
def long_row(x, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, tl.exp(tl.load(x + at)) * 3 + 1)


def test_too_much_code_is_refused_at_a_source_line(monkeypatch):
    monkeypatch.setattr(builder, "MAX_VALUES", 5000)
    with pytest.raises(treadle.CompilationError, match=r"(?s)over 5,000 values.*test_limits_and_names.py:\d+"):
        Built(long_row, normal(8, dtype=np.float32), BLOCK=2**18).binary()


SOURCE = """\
import treadle
import treadle.language as tl


@treadle.jit
def {name}(größe, n):
    tl.device_print("$0 {{%s}} \\"é", n)
    tl.store(größe + tl.arange(0, 8) + n, tl.sum(tl.load(größe + tl.arange(0, 8))))
"""


@pytest.mark.parametrize("name", ["größe", "_", "shared_memory", "param_0", "text_0", "vprintf", "WARP_SZ"])
def test_any_name_and_path_reach_the_assembly_as_text(name, tmp_path, capfd):
    path = tmp_path / "a \"b\" 'c' é\\.py"
    path.write_text(SOURCE.format(name=name).replace("\n", "\r\n").replace("    ", "\t"), encoding="utf-8-sig")
    built = Built(runpy.run_path(str(path))[name], np.arange(8, dtype=np.int32), 0)
    binary = built.binary()
    assert built.run(binary) == [np.full(8, 28, np.int32).tobytes()]
    assert '$0 {%s} "é' in capfd.readouterr().out
    with pytest.raises(SimulationError) as caught:
        built.run(binary, arguments=(built.arguments[0], 99))
    assert f"{path}:8" in str(caught.value)
