"""Barriers: those that the hardware counts, and phase barriers that live in shared memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from treadle.simulator.clocks import ASYNC, CAUSAL, GENERIC, Actor, Agent, Clock, Timeline
from treadle.simulator.code import Array, Instruction
from treadle.simulator.faults import SimulationError, Site
from treadle.simulator.queues import Queue
from treadle.simulator.waiting import Activity, Wait

PHASE_LIMIT = 2**20  # arrivals and bytes


@dataclass(eq=False)
class Meeting:
    """One use of a hardware barrier, from the first arrival to the release."""

    expected: int | None  # warps; None for all that have not exited
    clock: Clock = field(default_factory=Clock)
    arrivals: dict[Actor, Instruction] = field(default_factory=dict)
    votes: list[Any] = field(default_factory=list)  # for barriers that reduce
    released: bool = False


class CountingBarrier:
    def __init__(self, activity: Activity, name: str) -> None:
        self.activity, self.name = activity, name
        self.meeting: Meeting | None = None

    def arrive(self, warp: Actor, expected: int | None) -> Meeting:
        """Count `warp` in, without holding it."""
        everybody = self.activity.warps
        meeting = self.meeting = self.meeting or Meeting(expected)
        if warp in meeting.arrivals:
            site = meeting.arrivals[warp].site("its first arrival")
            raise SimulationError("race", f"a warp arrives twice at {self.name} before the others have come", [site])
        if (meeting.expected or everybody) != (expected or everybody):
            other, instruction = next(iter(meeting.arrivals.items()))
            message = f"{self.name} is used for {expected or everybody} warps and for {meeting.expected or everybody}"
            raise SimulationError("undefined", message, [instruction.site(other.agent.name)])
        meeting.arrivals[warp] = warp.instruction
        meeting.clock.join(warp.clock)
        self.activity.progress += 1
        self.release_if_complete()
        return meeting

    def wait(self, warp: Actor, meeting: Meeting, then: Callable[[], None] = lambda: None) -> Wait:
        def ready() -> bool:
            if meeting.released:
                warp.clock.join(meeting.clock)
                then()
            return meeting.released

        def describe() -> str:
            indices = sorted(other.index for other in meeting.arrivals)
            come = ", ".join(map(str, indices))
            return f"{self.name}, which needs {self._needed(meeting)} warps and has only these: {come}"

        return Wait(ready, describe)

    def release_if_complete(self) -> None:
        if self.meeting is not None and len(self.meeting.arrivals) >= self._needed(self.meeting):
            self.meeting.released, self.meeting = True, None

    def _needed(self, meeting: Meeting) -> int:
        return meeting.expected or self.activity.living


class Host(Protocol):
    """A block, as far as its phase barriers need to know it."""

    activity: Activity
    timeline: Timeline
    checks: bool
    phase_barriers: dict[int, PhaseBarrier]


class PhaseBarrier:
    """A phase completes when its arrivals have come and the bytes that it expects have landed."""

    def __init__(self, block: Host, name: str, address: int, count: int, created: int) -> None:
        previous = block.phase_barriers.get(address)
        self.activity, self.timeline, self.checks = block.activity, block.timeline, block.checks
        self.address, self.name = address, f"the {name} at {address:#x}"
        if not 0 < count < PHASE_LIMIT:
            raise SimulationError("undefined", f"{self.name} is set up for {count} arrivals")
        self.count, self.missing, self.bytes, self.phase = count, count, 0, 0
        self.valid, self.created = True, created  # the stamp of the write that set it up
        self.gathering, self.completed = Clock(), Clock()
        self.unseen: Instruction | None = None  # what completed the last phase, until a wait has seen that
        self.watchers: dict[Agent, int] = {}  # the stamps of the waits that have seen it
        self.raisers: dict[Agent, int] = {}  # the stamps of whatever has given this phase more to wait for
        self._copies: Queue | None = previous._copies if previous else None

    @property
    def copies(self) -> Queue:
        """The bulk copies that report to this barrier."""
        if self._copies is None:
            agent = self.timeline.agent(f"a copy for {self.name}", ASYNC, asynchronous=True, ordered=False)
            self._copies = Queue(self.activity, agent)
        return self._copies

    def follow(self, warp: Actor, releasing: Array | None = None) -> None:
        """This phase ends after what `warp` has done so far, and makes visible what the `releasing` lanes know of."""
        self.gathering.join_causally(warp.clock)
        if releasing is not None:
            rows = self.gathering.stamps[:CAUSAL]
            np.maximum(rows, warp.private.known_to(releasing, warp.clock.stamps[:CAUSAL]), out=rows)
            self.gathering.releases |= warp.private.releases_known_to(releasing, warp.clock)
            self.gathering.fenced |= warp.clock.fenced

    def vouch(self, agent: Agent, stamp: int) -> None:
        """Whoever sees this phase complete comes after `agent`'s operations up to `stamp`."""
        agent.record(self.gathering, stamp)

    def arrive(self, instruction: Instruction, count: int = 1) -> None:
        if self.unseen is not None and self.checks:
            message = f"an arrival begins phase {self.phase} of {self.name} before any wait has seen the last one end"
            raise SimulationError("race", message, [instruction.site("the arrival"), self.unseen.site("ended")])
        if count > self.missing:
            message = f"{count} arrive at {self.name}, whose phase {self.phase} has room for {self.missing} more"
            raise SimulationError("undefined", message, [instruction.site("the arrival")])
        self.missing -= count
        self.expect(instruction, 0)

    def expect(self, instruction: Instruction, size: int) -> None:
        """Add to the bytes that this phase waits for; bytes that land count as negative."""
        self.activity.progress += 1
        self.bytes += size
        if abs(self.bytes) >= PHASE_LIMIT:
            raise SimulationError("undefined", f"{self.name} cannot count {self.bytes} bytes")
        if self.missing == 0 and self.bytes == 0:
            self.phase, self.missing, self.unseen = self.phase + 1, self.count, instruction
            self.completed.join(self.gathering)
            if self.checks:
                self._require_timely(instruction.site("the phase ends"))
            self.watchers.clear()
            self.raisers.clear()

    def _require_timely(self, end: Site) -> None:
        """In this run the phase has ended late enough. In every other order of the warps, it must do so too."""
        for agent, stamp in self.watchers.items():
            if stamp > self.completed.stamps[CAUSAL, agent.index]:
                message = f"{self.name} can run a phase ahead of {agent.name}, which would then wait for ever"
                raise SimulationError("deadlock", message, [self.timeline.site(stamp, "waited for"), end])
        for agent, stamp in self.raisers.items():
            if stamp > self.completed.stamps[GENERIC, agent.index]:
                message = f"a phase of {self.name} can end before it is told to wait for a copy"
                raise SimulationError("race", message, [self.timeline.site(stamp, "told"), end])

    def test(self, warp: Actor, parity: int, acquires: bool) -> bool:
        """Whether the last phase of this parity is over. If so, `warp` comes after all that arrived in it."""
        if self.phase % 2 == parity:
            return False
        if acquires:
            warp.clock.join(self.completed)
            warp.private.share(self.completed)
        else:
            warp.clock.join_causally(self.completed)
        stamp = self.timeline.stamp(warp.agent, warp.instruction)
        self.watchers[warp.agent] = warp.clock.stamps[CAUSAL, warp.agent.index] = stamp
        if self.unseen is not None:
            self.unseen = None
            for agent in self.timeline.agents:
                if agent.asynchronous:
                    agent.finished = max(agent.finished, int(self.completed.stamps[agent.proxy, agent.index]))
        return True

    def poll(self) -> Wait:
        """After a failed `test`: going round a loop changes nothing, so hold the lanes until the phase ends."""
        phase = self.phase

        def describe() -> str:
            return (
                f"phase {phase} of {self.name}: {self.missing} of {self.count} arrivals and {self.bytes} bytes are due"
            )

        return Wait(lambda: self.phase != phase, describe, "poll")
