"""The steady loops of the yardstick's dots on Blackwell, beside Triton's: blackwell_loops.py TRITON [TARGET...]

TRITON is a folder that holds Triton 3.9. No GPU is needed. One program of each case is simulated with a short loop and
with a long one, and the difference gives what a trip executes. Each configuration is also assembled at the case's
full size, which needs nvdisasm. The tables go to results/printed/. The exit status is 1 if all of a case's
configurations spill under treadle, or if ptxas drops a role's registers.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

HERE = Path(__file__).parent
TRIPS = 8  # of the short loop; the long one has twice as many
BARRIER = re.compile(r"\b(bar|barrier)\.(cta\.)?sync|mbarrier\.\w+_wait")
TENSOR_CORES = re.compile(r"\b(UTC[A-Z]*MMA|[HQ]MMA|LDTM|UTMALDG|USETMAXREG)\b")


def with_trips(case, trips, config):
    """The sizes of a case, for one whole tile and a loop of so many trips."""
    sizes, function = list(case.args), case.func.__name__
    if function.startswith("attention"):
        step = config["BM" if function == "attention_dkdv" else "BN"]
        sizes[:2] = 1, trips * step
    else:
        sizes[:3] = min(sizes[0], config["BM"]), config["BN"], trips * config["BK"] + sizes[2] % config["BK"]
    return case.func(*sizes, **case.keywords)


@contextmanager
def counting():
    """Yields the counts of the launch inside, of which only the first program runs."""
    from treadle import simulator
    from treadle.simulator.ptx import decode
    from treadle.simulator.queues import Queue

    counts, simulate, launch = (
        dict.fromkeys(("instructions", "barriers", "mma", "flying"), 0),
        simulator.simulate,
        Queue.launch,
    )

    def counted(kind, run, warp, mask):
        counts[kind] += 1
        return run(warp, mask)

    def first_program(binary, grid, *rest):
        kernel = decode(binary.assembly, binary.name)
        for instruction in kernel.instructions:
            if BARRIER.search(instruction.text):
                instruction.run = partial(counted, "barriers", instruction.run)
            elif "tcgen05.mma" in instruction.text:
                instruction.run = partial(counted, "mma", instruction.run)
        # With this seed, an operation stays in flight until something waits for it.
        with mock.patch.object(simulator, "_decode", lambda *_: kernel):
            report = simulate(binary, (1, 1, 1), *rest, checks=False, seed=0)
        counts["instructions"] = report.steps
        return report

    def watched_launch(queue, operation):
        launch(queue, operation)
        if "tcgen05.mma" in queue.agent.name:
            flying = sum(each.effect.__name__ == "land" for each in queue.flying)  # the others are commits
            counts["flying"] = max(counts["flying"], flying)

    with mock.patch.object(simulator, "simulate", first_program), mock.patch.object(Queue, "launch", watched_launch):
        yield counts


def steady_loop(case, config):
    runs = []
    for trips in TRIPS, 2 * TRIPS:
        with counting() as counts:
            with_trips(case, trips, config).launch(**config)
        runs.append(counts)
    short, long = runs
    loop = {kind: (long[kind] - short[kind]) / TRIPS for kind in ("instructions", "barriers", "mma")}
    return loop | {"flying": long["flying"] / loop["mma"] if loop["mma"] else None}


def assembled(case, config):
    """At the case's full size, and by the same ptxas whichever compiler wrote the PTX."""
    from corpus import CudaIs

    from treadle.explain.watching import watching
    from treadle.targets.nvidia import assembler
    from treadle.targets.nvidia.disassembler import disassembled
    from treadle.targets.nvidia.module import ptx_version

    with CudaIs("meta"), watching(), mock.patch("treadle.simulator.simulate"):
        kernel = case().launch(**config)
    ptx = re.sub(r"(?m)^\.version .*", f".version {ptx_version(*assembler.release())}", kernel.asm["ptx"])
    cubin = assembler.assemble_for(ptx, kernel.metadata.target.arch)
    names = sorted(set(TENSOR_CORES.findall(disassembled(cubin.image))))
    return {"spills": cubin.spills, "drops_roles": "C7506" in cubin.log, "sass": names}


def record(target):
    """Prints, by case, what each configuration gives with whichever compiler `import triton` finds."""
    sys.path[:0] = [str(HERE / "yardstick"), str(HERE / "replay")]
    import triton
    from cases import CASES
    from corpus import CudaIs

    found = {}
    if not triton.jit.__module__.startswith("treadle"):
        import pretend_driver

        pretend_driver.install(target)
    card = mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(multi_processor_count=132))
    with card, CudaIs("cpu"):
        for name, case in CASES.items():
            if not name.startswith("dot/"):
                continue
            with CudaIs("meta"):
                configs = case().configs
            found[name] = []
            for config in configs:
                try:
                    loop = {} if "causal" in name else steady_loop(case, config)  # their loop is the plain one's
                    found[name].append(loop | assembled(case, config) | {"config": config})
                except triton.OutOfResources:
                    found[name].append(None)
    print(json.dumps(found))


def recorded(target, triton):
    """Under treadle, and under Triton."""
    variables = os.environ | {"TREADLE_UNVERIFIED": "1"}
    command = [__file__, "--record", target]
    ours = [sys.executable, "-m", "treadle", "run", "--target", target, *command]
    theirs, path = [sys.executable, *command], {"PYTHONPATH": triton}
    outputs = subprocess.check_output(ours, env=variables), subprocess.check_output(theirs, env=variables | path)
    return [json.loads(output) for output in outputs]


def tile_of(result):
    config = result["config"]
    return "x".join(str(config[side]) for side in ("BM", "BN", "BK") if side in config)


def loop_row(ours, theirs):
    """For the first configuration that both compilers take."""
    own, other = next(pair for pair in zip(ours, theirs, strict=True) if all(pair))
    counts = [f"{own[kind]:,.0f} / {other[kind]:,.0f}" for kind in ("instructions", "barriers")]
    flying = " / ".join(f"{side['flying']:.2g}" if side["flying"] else "-" for side in (own, other))
    return [tile_of(own), *counts, flying, ", ".join(own["sass"])]


def spill_rows(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        if own and own["spills"]:
            options = own["config"]["num_warps"], own["config"]["num_stages"]
            yield [tile_of(own), *options, own["spills"], other["spills"] if other else "does not fit"]


def is_sound(results):
    fitting = list(filter(None, results))
    return any(not each["spills"] for each in fitting) and not any(each["drops_roles"] for each in fitting)


def main(triton, *targets):
    from figures import RESULTS, table

    loops, spills, unsound = [], [], []
    for target in targets or ("sm100", "sm120"):
        ours, theirs = recorded(target, triton)
        for name in ours:
            loops += [] if "causal" in name else [[target, name, *loop_row(ours[name], theirs[name])]]
            spills += [[target, name, *row] for row in spill_rows(ours[name], theirs[name])]
            unsound += [] if is_sound(ours[name]) else [f"{name} on {target}"]
    counts = "Instructions", "Barriers", "Trips of dots in flight"
    tables = {
        "blackwell-loops": table(["Target", "Case", "Tile", *counts, "treadle's SASS has"], loops),
        "blackwell-spills": table(["Target", "Case", "Tile", "Warps", "Stages", "Bytes spilled", "Triton's"], spills),
    }
    for name, text in tables.items():
        print(text)
        (RESULTS / f"printed/{name}.md").write_text(text)
    return f"spills or dropped roles: {', '.join(unsound)}" if unsound else 0


if __name__ == "__main__":
    sys.exit(record(sys.argv[2]) if sys.argv[1] == "--record" else main(*sys.argv[1:]))
