"""Deletes each barrier, wait and fence of the pipelined matmul and attention in turn, and expects a report.

A mutant may survive only if a rule of the manual makes its instruction needless wherever it runs. The rules look at
the order of each warp's instructions, and ask nothing of the race checker; for tensor memory, `tensor_order.py` stands
in for them. `python tests/simulator/mutants.py [KERNEL...] [TARGET...]` lists the survivors.
"""

import ctypes
import os
import re
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import dropwhile, takewhile
from pathlib import Path
from unittest import mock

import tensor_order

from treadle import simulator
from treadle.simulator.barriers import PhaseBarrier
from treadle.simulator.ptx import decode
from treadle.simulator.ptx.tensor_memory import TensorMemory

sys.path.insert(0, str(Path(__file__).parents[1]))
import yardstick_cases as cases

MUTABLE = re.compile(r"\b(bar\.|fence|mbarrier\.(?!init)|wait_group|wait_all|commit_group|tcgen05\.(commit|wait))")
BY_LANES = re.compile(r"\b(ld|st|atom|red)\.shared|cp\.async\.(mbarrier|wait|bulk\.wait)")
SHARED = re.compile(r"\.shared|(wgmma|tcgen05)\.mma")

TARGETS = ("sm90", "sm80", "sm100", "sm120")
# Whole tiles with several programs to a block, ragged ones, and loops shorter than the pipeline.
KERNELS = {
    "matmul": [
        (partial(cases.matmul, *sizes, cases.tiles(128, 64, 32, 8), "cpu"), {})
        for sizes in ((384, 64, 160), (144, 80, 144), (384, 64, 32))
    ],
    "attention": [
        (partial(cases.attention, heads, s, 32, True, "cpu"), {"BN": 32}) for heads, s in ((1, 384), (3, 128))
    ],
}


def attention_in_place():
    """Each warp's results replace the next warp's queries, which takes a fence and a barrier before the store."""
    usual, (q, k, v) = cases.attention(1, 128, 32, True, "cpu"), cases.normal(*[(1, 128, 32)] * 3)
    rows, lse = cases.blank("cpu", 1, 144, 32), usual.outputs[1]

    def launch(**config):
        arguments = rows[:, :128].copy_(q), k, v, rows[:, 16:], lse, 128, cases.LOG2E / 32**0.5, 32, True
        return cases.kernels.attention[(1, 1)](*arguments, **config)

    return cases.Case(launch, usual.config, [rows[:, 16:], lse], usual.expected)


# Its rings are deeper and two of its blocks share an SM, so it takes more trips and tiles to use a slot again.
ON_BLACKWELL = {
    "matmul": [(partial(cases.matmul, 896, 64, 32, cases.tiles(128, 64, 32, 8), "cpu"), {})],
    "attention": [(partial(cases.attention, 1, 512, 32, True, "cpu"), {"BN": 32}), (attention_in_place, {"BN": 32})],
}


def slow_paths(binary):
    """Where the copy engine cannot move a tile, threads do. That is right for any tile, so it can be forced.

    Gives the lines of each such path, and the binary that always takes it.
    """
    text = binary.assembly
    for branch in re.finditer(r"@\S+ bra (\S+);", text):
        fast, label, rest = text[branch.end() :].partition(f"\n{branch[1]}:")
        join = re.search(r"\bbra (\S+);$", fast)
        slow = rest.partition(f"\n{join[1]}:")[0] if join else ""
        if ".tensor" in fast and "wait." not in fast and re.search(r"cp\.async\.c[ag]|st\.global", slow):
            first = (text[: branch.end()] + fast + label).count("\n") + 1
            forced = f"{text[: branch.start()]}bra {branch[1]};{text[branch.end() :]}"
            yield range(first, first + slow.count("\n") + 1), replace(binary, assembly=forced)


@dataclass
class Step:
    line: int
    text: str
    warp: object
    block: object
    phase: tuple | None = None  # that it arrives in, or waits for
    cells: list = field(default_factory=list)  # of tensor memory, each with whether it is written


def traces(binary, launch):
    """The instructions that synchronise, or touch memory on the chip or the registers of a `wgmma`, as they ran."""
    kernel, steps = decode(binary.assembly, binary.name), []

    def logged(instruction, run, warp, mask):
        steps.append(Step(instruction.assembly_line, instruction.text, warp, warp.block))
        return run(warp, mask)

    def follow(barrier, warp, *rest, original=PhaseBarrier.follow):
        steps[-1].phase = barrier, barrier.phase
        original(barrier, warp, *rest)

    def test(barrier, warp, parity, *rest, original=PhaseBarrier.test):
        steps[-1].phase = barrier, barrier.phase - (barrier.phase % 2 != parity)
        return original(barrier, warp, parity, *rest)

    def touch(memory, port, access, area, *rest, original=TensorMemory.touch):
        steps[-1].cells += [(cell, access == "written") for cell in area.cells.tolist()]
        original(memory, port, access, area, *rest)

    products = set().union(*(_registers(i.text) for i in kernel.instructions if "wgmma.mma" in i.text))
    for instruction in kernel.instructions:
        text = instruction.text
        if MUTABLE.search(text) or SHARED.search(text) or ".sync" in text or products & _registers(text):
            instruction.run = partial(logged, instruction, instruction.run)
    with (
        mock.patch.object(simulator, "_decode", lambda *_: kernel),
        mock.patch.multiple(PhaseBarrier, follow=follow, test=test),
        mock.patch.object(TensorMemory, "touch", touch),
    ):
        simulator.simulate(binary, *launch, multiprocessors=1)
    return steps


def _until(pattern, steps):
    """The texts of `steps`, up to the first that matches."""
    return "\n".join(takewhile(lambda text: not re.search(pattern, text), (step.text for step in steps)))


def _registers(text):
    return set(re.findall(r"%\w+", " ".join(re.findall(r"{.*?}", text) if "wgmma" in text else [text])))


def _later_wait_will_do(before, after):
    """Whether a wait for all products comes before anything that needs those in flight to be complete."""
    drained = r"wgmma\.wait_group\S* 0"
    flying = [text for text in _until(drained, before).split("\n") if "wgmma.mma" in text]
    between = [text for text in _until(drained, after).split("\n") if "wgmma" not in text]
    if any(re.search(r"mbarrier\.arrive|st\.shared|stmatrix", text) for text in between):
        return False
    untouched = set().union(*map(_registers, flying)).isdisjoint(_registers(" ".join(between)))
    return untouched and any(re.search(drained, step.text) for step in after)


def _later_fence_will_do(after):
    return "bulk.tensor" not in _until(r"fence\.proxy", after)


def _follows_a_fence(before):
    """Whether the warp has run a proxy fence since it last learnt anything, or touched shared memory itself."""
    return "fence.proxy" in _until(r"_wait\.|bar\.sync|(ld|st)(\.shared|matrix)|cp\.async\.c[ag]", before)


def _keeps_back_a_commit(before, after, committed):
    """A barrier also keeps the next commit from an mbarrier for which some warp has yet to wait."""
    since = takewhile(lambda step: "bar.sync" not in step.text, before)
    return any(step.phase and step.phase in committed for step in since) and "tcgen05.commit" in _until(
        r"bar\.sync", after
    )


def excuse(step, before, after, awaited, committed):
    """Why this execution is needless, or None. `before` runs backwards.

    `awaited` holds the phases that are waited for, and `committed` those of the asynchronous dots' commits.
    """
    after = [later for later in after if "mbarrier.arrive" not in later.text or later.phase in awaited]
    past, future = _until("$^", before), _until("$^", after)
    only_set_up = not SHARED.search(re.sub(r".*(mbarrier\.init|tcgen05\.alloc).*", "", past))
    rules = {
        "bar.warp.sync": lambda: (
            not (BY_LANES.search(_until(r"\.sync", before)) and SHARED.search(_until(r"\.sync", after))),
            "the warp converges anyway, between its lanes' accesses and the next",
        ),
        "bar.warp.sync|bulk.wait": lambda: (
            "bulk.tensor" not in past and "bulk.wait" in step.text + before[0].text,
            "no bulk store has been issued",
        ),
        r"bar\.sync|async\.wait_all": lambda: (not SHARED.search(future), "the warp exits next"),
        r"bar\.sync 0": lambda: (
            only_set_up and "bar.sync" in future and "mbarrier" not in _until(r"bar\.sync", after),
            "another barrier comes before the first use of an mbarrier",
        ),
        r"bar\.sync \d": lambda: (
            step.text in past
            and not re.search(r"(ld|st)(\.shared|matrix)|wgmma", _until(step.text, before))
            and not _keeps_back_a_commit(before, after, committed),
            "since the same barrier, the warp has only filled slots that mbarriers guard",
        ),
        r"bar\.sync [1-9]": lambda: (
            not re.search(r"st\.shared|(ld|st)matrix|wgmma", past)
            and past.count("ld.shared") == 1
            and not _keeps_back_a_commit(before, after, committed),
            "of shared memory, the warp has read only the address of tensor memory",
        ),
        "thread_sync|wait::": lambda: (True, "other instructions order the same accesses of tensor memory"),
        r"mbarrier\.\w+_wait": lambda: (step.phase[1] < 0, "a new mbarrier's previous phase counts as complete"),
        r"mbarrier\.arrive": lambda: (step.phase not in awaited, "nothing waits for a slot's last release"),
        r"fence\.proxy": lambda: (only_set_up, "bulk copies reach mbarriers through the generic proxy"),
        r"fence\.proxy\.async\.shared": lambda: (
            not committed
            and not re.search(r"st(\.shared|matrix)", past)
            and (_later_fence_will_do(after) or _follows_a_fence(before)),
            "only threads read the slots, and the warp's next bulk copy has another fence",
        ),
        r"wgmma\.wait": lambda: (
            "wgmma.mma" not in _until(r"wgmma\.wait_group\S* 0", before) or _later_wait_will_do(before, after),
            "another wait covers these products",
        ),
        r"wgmma\.commit": lambda: (
            _later_wait_will_do(before, list(dropwhile(lambda later: "wgmma.wait" in later.text, after))),
            "a later group takes in these products",
        ),
    }
    applied = (rule() for pattern, rule in rules.items() if re.search(pattern, step.text))
    return next((reason for holds, reason in applied if holds), None)


def excuses(variants):
    """For each line that ran: the reasons why its executions are needless, with None for any that is needed."""
    found = defaultdict(set)
    for binary, launch in variants:
        ran, warps = traces(binary, launch), defaultdict(list)
        for step in ran:
            warps[step.warp].append(step)
        awaited = {step.phase for step in ran if "_wait." in step.text}
        committed = {step.phase for step in ran if re.search(r"(wgmma|tcgen05)\.commit", step.text)}
        for steps in warps.values():
            for at, step in enumerate(steps):
                if MUTABLE.search(step.text) and None not in found[step.line]:
                    found[step.line].add(excuse(step, steps[:at][::-1], steps[at + 1 :], awaited, committed))
        if any(step.cells for step in ran):
            assert tensor_order.is_in_order(ran)
            for line in [line for line in {step.line for step in ran} & found.keys() if None not in found[line]]:
                if not tensor_order.is_in_order(ran, without=line):
                    found[line].add(None)
    return found


@contextmanager
def memory_restored(regions):
    """A kernel that works in place would otherwise come to store only what is there already, which is no race."""
    saved = [(region.address, ctypes.string_at(region.address, region.size)) for region in regions]
    try:
        yield
    finally:
        for address, data in saved:
            ctypes.memmove(address, data, len(data))


def is_reported(line, variants):
    for seed, (binary, launch) in enumerate(variants):
        lines = binary.assembly.split("\n")
        passed, waits = re.subn(r"mbarrier\.\w+_wait\S* (\S+),.*", r"mov.pred \1, 1;", lines[line - 1])
        lines[line - 1] = passed if waits else lines[line - 1].partition(";")[2]
        try:
            with memory_restored(launch[2]):
                simulator.simulate(replace(binary, assembly="\n".join(lines)), *launch, multiprocessors=1, seed=seed)
        except simulator.SimulationError as error:
            assert error.kind != "unknown instruction", error
            return True
    return False


def verdicts(kernel, target, try_needless=False):
    """For each synchronising instruction: its line, its text, and "reported", "SURVIVES" or its excuse."""
    recorded, alive, original = defaultdict(list), [], simulator.simulate

    def record(binary, *launch):
        recorded[binary.assembly].append((binary, launch))
        return original(binary, *launch)

    settings = {"TREADLE_TARGET": target, "TREADLE_UNVERIFIED": "1"}
    with mock.patch.dict(os.environ, settings), mock.patch.object(simulator, "simulate", record):
        for make, options in KERNELS[kernel] + (ON_BLACKWELL[kernel] if target in ("sm100", "sm120") else []):
            alive.append(make())  # the launches are repeated on these tensors
            alive[-1].check(**options)
    for text, variants in recorded.items():
        forced = [(lines, (binary, variants[0][1])) for lines, binary in slow_paths(variants[0][0])]
        reasons = excuses(variants + [variant for _, variant in forced])
        for line, instruction in enumerate(text.split("\n"), 1):
            if MUTABLE.search(instruction) and not instruction.lstrip().startswith("."):
                if "wait::st" in instruction and not reasons[line]:
                    reasons[line].add("it never runs here: only a loop of no trips writes zeros")
                needless = reasons[line] and None not in reasons[line]
                tries = [variant for lines, variant in forced if line in lines] + variants
                tries += [variant for _, variant in forced if variant not in tries and not needless]
                if (try_needless or not needless) and is_reported(line, tries):
                    yield line, instruction.strip(), "reported"
                else:
                    yield line, instruction.strip(), "; ".join(sorted(reasons[line])) if needless else "SURVIVES"


if __name__ == "__main__":
    for kernel in [name for name in KERNELS if name in sys.argv] or KERNELS:
        for target in [name for name in TARGETS if name in sys.argv] or TARGETS:
            counts = Counter()
            for line, instruction, verdict in verdicts(kernel, target, try_needless=True):
                counts[verdict if verdict in ("reported", "SURVIVES") else "needless"] += 1
                if verdict != "reported":
                    print(f"  {line:>5} {instruction[:44]:<44} {verdict}", flush=True)
            print(f"{kernel} for {target}: {dict(counts)}")
