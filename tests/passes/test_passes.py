"""Each pass alone. A file in `cases` has a small function before the pass, a line of dashes, and the function after.

Its name starts with the pass's. Its first line may give the pass's arguments, as `# warps=1`.
"""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from treadle.abi import plan
from treadle.abi.options import Options
from treadle.compiler import Widths, pipeline
from treadle.ir import Space, format_function, records, verify
from treadle.ir.parser import parse_function
from treadle.memory.barriers import insert_barriers
from treadle.memory.buffers import Buffers
from treadle.passes.coarsening import coarsenings
from treadle.passes.manager import name_of
from treadle.schedule.facts import KernelFacts
from treadle.schedule.scheduling import Scheduling
from treadle.targets import target_named

CASES = sorted(Path(__file__).with_name("cases").glob("*.ir"))
ONE_WARP = (records.Role("compute", 0, 1, 1),)
NAMES = {**vars(plan), **vars(records), "ONE_WARP": ONE_WARP}
NAMES |= {name: target_named(name).machine for name in ("sm90", "gfx942")}
NAMES["sm100"] = target_named("sm100").configured(Options(unverified=True)).machine


def barriers(function):
    buffers = Buffers(function, ONE_WARP)
    buffers.pack(Space.SHARED)
    insert_barriers(function, buffers, set(), frozenset())


def all_passes():
    machine = NAMES["sm90"]
    scheduling = SimpleNamespace(facts=SimpleNamespace(machine=machine), plan=plan.Plan(ONE_WARP))
    steps = [*pipeline.preparation(Options()), *pipeline.specialisation(Widths((), ()), Options())]
    steps += [*pipeline.coarsening([]), *pipeline.packing(0, 2)]
    steps += [*pipeline.layouts(machine, Options(), 1), *pipeline.numbering()]
    steps += [*pipeline.restructuring(scheduling), *pipeline.pipelining(scheduling)]
    return {name_of(step): step.func if isinstance(step, partial) else step for step in steps} | {"barriers": barriers}


def after_the_pass(name, before):
    header, _, rest = before.partition("\n") if before.startswith("#") else ("#", "", before)
    function, arguments = parse_function(rest), eval(f"dict({header[1:]})", NAMES)
    verify(function)
    if name == "coarsen":
        arguments = {"chosen": coarsenings(function, Options(**arguments))}
    if "plan" in arguments:
        facts = KernelFacts(function, arguments["machine"], arguments["plan"].roles[0].warps)
        arguments = {"scheduling": Scheduling(facts, arguments["plan"])}
        function = arguments["scheduling"].function
    all_passes()[name](function, **arguments)
    verify(function)
    return format_function(function)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_pass_makes_this_of_that(path):
    before, after = path.read_text().split("-----\n")
    assert after_the_pass(path.name.split(".")[0], before) == after


def test_every_pass_has_a_case():
    assert {path.name.split(".")[0] for path in CASES} == set(all_passes())
