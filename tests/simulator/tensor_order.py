"""A second judge of the order of tensor memory's accesses, which shares no code with the simulator's checks.

It replays one run's steps. Each access is a bit, and each warp holds the bits of those that it knows to be complete.
`mutants.py` asks it whether the run would still be in order without some line.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass
class Knowledge:
    thread: int = 0  # what barriers carry
    tensor: int = 0  # what the warp's `tcgen05` instructions come after; only fences pass bits between the two
    started: dict = field(default_factory=lambda: {"ld": 0, "st": 0, "mma": 0})
    awaited: list = field(default_factory=list)  # the barriers that it has yet to learn from
    arrivals: Counter = field(default_factory=Counter)


class Replay:
    def __init__(self):
        self.warps, self.carried = defaultdict(Knowledge), defaultdict(int)
        self.writes, self.reads = defaultdict(int), defaultdict(int)  # by cell
        self.bit = 1

    def is_in_order(self, step):
        warp, text = self.warps[step.warp], step.text
        while warp.awaited:  # it goes on, so those are complete
            warp.thread |= self.carried[warp.awaited.pop()]
        if "before_thread_sync" in text:
            warp.thread |= warp.tensor
        elif "after_thread_sync" in text:
            warp.tensor |= warp.thread
        elif wait := re.search(r"wait::(ld|st)", text):
            warp.tensor |= warp.started[wait[1]]
        elif "tcgen05.commit" in text:
            warp.thread |= warp.tensor
            self.carried[step.phase] |= warp.thread | warp.started["mma"]
        elif "mbarrier.arrive" in text:
            self.carried[step.phase] |= warp.thread
        elif "_wait." in text:
            warp.awaited.append(step.phase)
        elif barrier := re.search(r"bar\.sync (\d+)", text):
            warp.arrivals[barrier[1]] += 1
            warp.awaited.append((step.block, barrier[1], warp.arrivals[barrier[1]]))
            self.carried[warp.awaited[-1]] |= warp.thread
        return not step.cells or self._access(warp, step)

    def _access(self, warp, step):
        kind = next((kind for kind in ("ld", "mma") if f"tcgen05.{kind}" in step.text), "st")
        self.bit <<= 1
        earlier = 0
        for cell, writes in step.cells:
            place = step.block, cell
            # One thread's products on one accumulator keep their order.
            chained = warp.started["mma"] if kind == "mma" and writes else 0
            earlier |= self.writes[place] & ~chained | (self.reads[place] if writes else 0)
            if writes:
                self.writes[place], self.reads[place] = self.bit, 0
            else:
                self.reads[place] |= self.bit
        warp.started[kind] |= self.bit
        return not earlier & ~warp.tensor & ~self.bit


def is_in_order(steps, without=None):
    """`steps` are those of all warps, as they ran. A barrier that is left out carries nothing."""
    replay = Replay()
    return all(replay.is_in_order(step) for step in steps if step.line != without)
