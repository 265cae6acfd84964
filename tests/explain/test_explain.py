import html.parser
import json
import re
import runpy
import shutil
import subprocess

import numpy as np
import pytest
from explained import ATTENTION, ROOT, attend, edited, module_of, treadle_command

import treadle
from treadle.explain import Report, explain
from treadle.explain.timeline import timeline
from treadle.explain.watching import watching
from treadle.targets.nvidia import assembler

pytestmark = pytest.mark.usefixtures("hopper")

# By example: the finding's topic, the start of its line, a word of its advice, and the edits that follow that advice.
SLOW = {
    "uncoalesced": ("width", "values = tl.load", "stride of 1", {"x = np.asfortranarray(x)\n": ""}),
    "unaligned": (
        "width", "tl.store", "tl.multiple_of",
        {"tl.load(starts + page)": "tl.multiple_of(tl.load(starts + page), 16)"},
    ),
    "pinned_load": (
        "prefetch", "total += tl.load", "different arguments",
        {"(x, steps": "(x, out, steps", "store(x": "store(out", "out = x\n": "out = x * 0\n", "(x, 64": "(x, out, 64"},
    ),
    "scalar_dot": ("dot", "z = tl.dot", "tf32x3", {'"ieee"': '"tf32x3"'}),
    "spills": ("spills", "rows = tl.load", "smaller tiles", {"ROWS = 32": "ROWS = 4"}),
}  # fmt: skip

HOSTILE = '''
import treadle, treadle.language as tl

@treadle.jit
def größe(x, TAG: tl.constexpr):
    """</script><script>document.title = "run"</script>"""
    at = tl.arange(0, 128) * len("<img src=x onerror=alert(1)>[/bold]{{ 1 }}")
    tl.store(x + at, len("</script><b id=injected>"))  # </style> \x1b[31m [red]
'''


def report_on(path):
    with watching() as launched:
        runpy.run_path(str(path))
    return Report(launched)


def notes_at(kernel, statement):
    return {note.topic: note for note in kernel.notes if kernel.source_line(note.at).startswith(statement)}


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "examples/slow").glob("*.py")))
def test_a_slow_kernel_has_one_finding_which_its_advice_removes(name, tmp_path):
    topic, statement, advice, edits = SLOW[name]
    if topic == "spills" and not assembler.available():
        pytest.skip("only ptxas knows of spills")
    path = ROOT / f"examples/slow/{name}.py"
    (finding,) = report_on(path).findings
    source = path.read_text()
    assert source.split("\n")[finding.at.line - 1].strip().startswith(statement)
    assert finding.topic == topic and advice in finding.advice
    for old, new in edits.items():
        source = edited(source, old, new)
    (tmp_path / "mended.py").write_text(source)
    assert report_on(tmp_path / "mended.py").findings == []


@pytest.mark.parametrize(
    ("target", "way", "copy", "dot"),
    [("sm90", "TMA", "cp.async.bulk", "wgmma"), ("sm80", "cp.async", "cp.async.c", "mma"),
     ("gfx942", "plain", "buffer_load", "v_mfma")],
)  # fmt: skip
def test_the_notes_agree_with_the_assembly(target, way, copy, dot, module, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    compiled, _ = attend(module)
    (kernel,) = explain(compiled).kernels
    load, product = notes_at(kernel, "ks =")["way"], notes_at(kernel, "scores =")["dot"]
    assert load.choice == way
    assert any(line.mnemonic.startswith(copy) for line in kernel.assembly if line.at == load.at)
    assert any(line.mnemonic.startswith(dot) for line in kernel.assembly if line.at == product.at)
    written = re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|v_mfma)", compiled.binary.assembly)
    assert sum(line.kind == "matrix" for line in kernel.assembly) == len(written)
    assert "shuffle steps" in notes_at(kernel, "new_peak =")["reduction"].choice
    assert max(buffer.offset + buffer.bytes for buffer in kernel.buffers) == compiled.metadata.shared
    assert kernel.source_line(kernel.strips[0].at).startswith("for n0") and kernel.strips[0].counts["matrix"]


def test_on_amd_a_loop_has_both_orders_and_modelled_cycles(module, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    report = explain(attend(module)[0])
    (strip,) = report.kernels[0].strips
    assert strip.asked.count("matrix") == strip.achieved.count("matrix") == strip.counts["matrix"]
    assert 0 < strip.matrix_cycles < strip.cycles
    assert f"modelled: {strip.cycles} cycles" in str(report) and "achieved" in report.html()


def test_the_timeline_shows_a_dot_in_flight_during_the_next_softmax(module):
    loop = explain(attend(module)[0]).kernels[0].loops[0]
    lanes = timeline(loop).lanes
    dot = lanes[max(name for name in lanes if name.startswith("dot"))][0][0]
    hidden = [bar for bar in lanes["warps"][0] if dot.start <= bar.start and bar.end <= dot.end]
    assert "exp2" in {bar.label for bar in hidden}
    assert {bar.iteration for bar in hidden} == {dot.iteration + 1}


def test_a_depth_or_an_instruction_that_was_not_given_says_why(module, only_strategies):
    only_strategies(depth=12)
    (deep,) = explain(attend(module, width=256, num_stages=12, without="roles,overlap", num_warps=8)[0]).kernels
    assert any("bytes of shared memory" in note.reason for note in deep.notes if note.topic == "plan")
    dot = notes_at(explain(attend(module, num_warps=2)[0]).kernels[0], "scores =")["dot"]
    assert dot.choice.startswith("mma") and dot.reason.startswith("wgmma takes 4 warps")


def test_a_kernel_from_the_disk_cache_has_the_same_report(tmp_path):
    first, second = (explain(attend(module_of(tmp_path, ATTENTION))[0]) for _ in range(2))
    assert first.json() == second.json()


STRIDED = """
import treadle, treadle.language as tl

@treadle.jit
def twice(x):
    return x * 2

@treadle.jit
def strided(x, out, MODE: tl.constexpr):
    at = tl.arange(0, 512) * 2
    values = tl.load(x + at)
    tl.store(out + at, twice(values))
"""


def test_a_cause_is_said_once_and_namesakes_are_told_apart(tmp_path):
    kernel, (x, out) = module_of(tmp_path, STRIDED).strided, np.zeros((2, 1024), np.float32)
    plain, fancy = (kernel.warmup(x, out, mode, grid=(1,)) for mode in ("plain", "fancy"))
    above, findings, below = re.split("2 findings|Cost by line", str(explain(plain, plain)))
    assert findings.count("kernels.py:") == 2 and findings.count("try:") == 1
    assert "MODE=plain num_warps=4" in above and "launched 2 times" in below and "twice, kernels.py" not in below
    assert "strided MODE=fancy 2" in Parsed(explain(plain, fancy).html()).text


def test_what_has_no_schedule_is_refused(module, monkeypatch):
    with pytest.raises(treadle.TreadleError, match="takes what a launch returns"):
        explain(module.attention)
    monkeypatch.setenv("TREADLE_TARGET", "cpu")
    with pytest.raises(treadle.TreadleError, match="only interpreted"):
        explain(attend(module)[0])


class Parsed(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = [], {}, ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def hostile(tmp_path):
    kernel = module_of(tmp_path, HOSTILE, 'a "<i>" ü.py').größe
    return explain(kernel.warmup(np.zeros(8192, np.int32), "</title><script>", grid=(1,)))


def test_source_stays_text_in_the_page_the_notebook_and_the_terminal(hostile):
    page = Parsed(hostile.html())
    assert page.tags.count("script") == 1 and "img" not in page.tags
    assert not {"id", "src", "href", "onerror"} & set(page.attributes)
    assert '</script><script>document.title = "run"</script>' in page.text
    frame = Parsed(hostile._repr_html_())
    assert frame.tags == ["iframe"] and frame.attributes["srcdoc"] == hostile.html()
    assert "# </style> ?[31m [red]" in str(hostile)
    assert any(line.at == hostile.findings[0].at for line in hostile.kernels[0].assembly)


def test_a_schedule_file_keeps_such_source_too(hostile, tmp_path):
    (tmp_path / "s.toml").write_text(hostile.schedule(), "utf-8")
    kernel = module_of(tmp_path, HOSTILE).größe
    again = kernel.warmup(np.zeros(8192, np.int32), "</title><script>", grid=(1,), schedule=tmp_path / "s.toml")
    assert "schedule" in {decision.topic for decision in again.binary.decisions}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_source_and_assembly_light_up_together(module, tmp_path):
    probe = """<script>
    const row = all(".row").find((row) => row.textContent.includes("weights = tl.exp2"));
    row.dispatchEvent(new MouseEvent("mouseover", {bubbles: true}));
    const lit = all(".assembly .lit").map((line) => line.textContent);
    document.title = JSON.stringify({lit, chips: all(".chip.lit").length});
    </script>"""
    (tmp_path / "page.html").write_text(explain(attend(module)[0]).html() + probe, "utf-8")
    command = ["chromium", "--headless", "--no-sandbox", "--dump-dom", f"--user-data-dir={tmp_path}", "page.html"]
    dom = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*)</title>", dom)[1]))
    assert any(line.startswith("ex2") for line in seen["lit"]) and not any("wgmma" in line for line in seen["lit"])
    assert seen["chips"] == 1


def test_the_command_keeps_its_json_apart_and_passes_on_the_programs_status(tmp_path):
    program = tmp_path / "program.py"
    program.write_text((ROOT / "examples/slow/uncoalesced.py").read_text() + "print('noise')\nraise SystemExit(7)\n")
    result = treadle_command("explain", "--json", "--target", "sm80", program)
    assert (result.returncode, result.stderr) == (7, "noise\n")
    (kernel,) = json.loads(result.stdout)["kernels"]
    assert (kernel["name"], kernel["target"], kernel["launches"]) == ("row_sums", "sm80", 1)
    assert [note["at"] for note in kernel["notes"] if note["advice"]] == [{"file": str(program), "line": 14}]


def test_the_command_says_when_nothing_was_launched(tmp_path):
    (tmp_path / "idle.py").write_text("")
    result = treadle_command("explain", tmp_path / "idle.py")
    assert result.returncode == 1 and "No kernel" in result.stderr
