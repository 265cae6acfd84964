"""The options that change results: `extern_libs`, `max_num_imprecise_acc_default` and `enable_fp_fusion`."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from snippets import e4m3, kernel

import treadle.language as tl
from treadle import CompilationError, TreadleError
from treadle.runtime import knobs
from treadle.targets.nvidia import assembler

needs_cuda = pytest.mark.skipif(not assembler.available(), reason="needs the extra `cuda`")
LIBRARY = """
target triple = "nvptx64-nvidia-cuda"

declare float @__nv_cbrtf(float)

define float @scaled_root(float %x, i64 %n) {
  %root = call float @__nv_cbrtf(float %x)
  %factor = sitofp i64 %n to float
  %product = fmul float %root, %factor
  ret float %product
}

define i32 @mark(ptr %p) {
  store float 7.0, ptr %p
  ret i32 0
}
"""
SCALE = "tl.store(p, call('scaled_root', tl.float32, x, tl.full((), 3, tl.int64)))"
ASIN = "tl.store(p, libdevice.asin(x - x))"


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")


@tl.core.extern
def call(symbol, result, *args, is_pure=True):
    table = {tuple(x.dtype for x in args): (symbol.value, result.value)}
    return tl.extern_elementwise("", "", args, table, is_pure)


def run(statement, **options):
    x = np.array([1, 8], "f4")
    kernel(["p"], f"p += tl.arange(0, 2)\nx = tl.load(p)\n{statement}", call=call)[(1,)](x, **options)
    return x.tolist()


@needs_cuda
@pytest.mark.parametrize("form", ["text", "text from Windows", "bitcode"])
def test_a_kernel_calls_a_library_of_its_own(form, tmp_path):
    contents = {
        "text": LIBRARY.encode(),
        "text from Windows": LIBRARY.replace("\n", "\r\n").encode("utf-8-sig"),
        "bitcode": llvm.parse_assembly(LIBRARY).as_bitcode(),
    }
    (path := tmp_path / "mine").write_bytes(contents[form])
    assert run(SCALE, extern_libs={"mine": path}) == pytest.approx([3, 6])


@needs_cuda
def test_an_impure_call_is_kept(tmp_path):
    (path := tmp_path / "mine.ll").write_text(LIBRARY)
    assert run("call('mark', tl.int32, p, is_pure=False)", extern_libs={"mine": path}) == [7, 7]


@needs_cuda
def test_another_libdevice_is_used_and_so_is_its_next_version(tmp_path):
    path = tmp_path / "libdevice.ll"
    for answer in 42.0, 512.0:
        path.write_text(f"define float @__nv_asinf(float %x) {{ ret float {answer} }}")
        assert run(ASIN, extern_libs={"libdevice": str(path)}) == [answer, answer]
    assert run(ASIN, extern_libs={"libdevice": assembler.installed(*assembler.LIBDEVICE)}) == [0, 0]


@needs_cuda
def test_the_knob_names_libdevice_unless_the_launch_does(tmp_path):
    (path := tmp_path / "libdevice.ll").write_text("define float @__nv_asinf(float %x) { ret float 42.0 }")
    with knobs.nvidia.scope():
        knobs.nvidia.libdevice_path = str(path)
        assert run(ASIN) == [42, 42]
        assert run(ASIN, extern_libs={"libdevice": assembler.installed(*assembler.LIBDEVICE)}) == [0, 0]


def test_another_ocml_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    module = llvm.parse_assembly("define linkonce_odr float @__ocml_asin_f32(float %x) { ret float 42.0 }")
    (path := tmp_path / "mine.bc").write_bytes(module.as_bitcode())
    assert run(ASIN, extern_libs={"ocml": path}) == [42, 42]


@needs_cuda
def test_a_missing_libdevice_gives_way_to_the_installed_one(tmp_path):
    with pytest.warns(UserWarning, match="goes without libdevice.*nowhere"):
        assert run(ASIN, extern_libs={"libdevice": tmp_path / "nowhere"}) == [0, 0]


@needs_cuda
@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"BC\xc0\xde and no more", "cannot compile scaled_root with .*mine"), (b"", "no function scaled_root")],
)
def test_a_library_that_does_not_serve_is_an_error_at_the_call(contents, message, tmp_path):
    (path := tmp_path / "mine").write_bytes(contents)
    with pytest.raises(CompilationError, match=message) as raised:
        run(SCALE, extern_libs={"mine": path})
    assert raised.value.span.line == 5


@pytest.mark.parametrize("target", ["cpu", "gfx942"])
def test_other_targets_refuse_the_call(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    (path := tmp_path / "mine.ll").write_text(LIBRARY)
    with pytest.raises(CompilationError, match="needs an NVIDIA target"):
        run(SCALE, extern_libs={"mine": path})


@pytest.mark.parametrize("options", [{"extern_libs": "mine.bc"}, {"max_num_imprecise_acc_default": -1}])
def test_a_bad_value_is_named(options):
    with pytest.raises(TreadleError, match=next(iter(options))):
        run("pass", **options)


@pytest.mark.parametrize("limit", [0, 32, 64])
def test_the_default_limit_of_coarse_sums_is_that_of_dots_that_name_none(limit):
    def instructions(argument, **options):
        body = f"""
            tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
            tl.store(c + tile, tl.dot(tl.load(a + tile), tl.load(a + tile).T, tl.load(c + tile){argument}))
        """
        c = np.ones((64, 64), "f4")
        launched = kernel(["a", "c"], body)[(1,)](np.ones((64, 64), e4m3), c, **options)
        assert (c == 65).all()
        return re.findall(r"^(wgmma\.mma\S+|add\.rn\.f32)", launched.asm["ptx"], re.M)

    coarse, limited = instructions(""), instructions(f", max_num_imprecise_acc={limit}")
    assert instructions("", max_num_imprecise_acc_default=limit) == limited != coarse
    assert instructions("", max_num_imprecise_acc_default=2**30) == coarse
    assert instructions(f", max_num_imprecise_acc={limit}", max_num_imprecise_acc_default=16) == limited


@pytest.mark.parametrize(("forced", "expected"), [("0", 2.0**-24), ("1", 0)])
def test_the_environment_can_forbid_fusion(forced, expected, monkeypatch):
    monkeypatch.setenv("TRITON_FORCE_DISABLE_FP_FUSION", forced)
    assert run("x += 2**-12\ntl.store(p, x * x - (1 + 2**-11))", enable_fp_fusion=True)[0] == expected
