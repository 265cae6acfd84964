"""The strategies that are tried for a kernel. Each is a few switches and sizes, from which one exact plan follows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from treadle.abi.contract import OWN_LAUNCHER
from treadle.abi.wishes import PLAN_WORDS, Settings
from treadle.analysis.queries import holds_dot
from treadle.planner.problem import Problem
from treadle.schedule.grid import obstacle_to_dependence
from treadle.schedule.rereading import invariant_operands

MIN_RING_DEPTH = 2  # even for one stage, which authors ask for where Triton's pipelining fails them
MAX_DIRECT_SLOTS = 3  # the copies before a loop are in no order, so its waits could not leave a fourth in flight
_MAX_DEPTH = 16  # slots: each one lengthens the prologue, and more hide no more latency

# The field for each word of a schedule file's `plan` table.
_FIELDS = {
    "depth": "depth", "roles": "producer", "persistent": "persistent", "tma": "tma", "overlap": "overlap",
    "turns": "ping_pong", "prefetch": "prefetch", "frugal": "minimal_scratch", "blocks": "max_blocks", "hint": "hint",
    "bytes_in_flight": "bytes_in_flight", "max_slots": "max_slots", "short_trips": "short_trips", "direct": "direct",
    "reread": "rereads", "dependent": "dependent", "batch": "batch",
}  # fmt: skip
_SWITCHES = ("roles", "persistent", "tma", "overlap", "turns", "prefetch")


@dataclass(frozen=True)
class Strategy:
    """A mechanism that is on is used wherever it is legal and likely to pay."""

    depth: int = 0  # the slots of a ring; below 2 there are no rings
    producer: bool = False
    persistent: bool = False
    tma: bool = False
    overlap: bool = False  # of a dot with the arithmetic that follows the one before it
    ping_pong: bool = False  # of warpgroups at the tensor cores, where dots overlap
    prefetch: bool = False  # of loads into registers
    batch: int = 1  # the most trips of a loop with no dots whose loads are made together
    direct: bool = False  # whether staged loads skip the registers
    dependent: bool = False  # whether the launch overlaps the one before
    minimal_scratch: bool = False
    rereads: bool = False  # from shared memory, the operands of dots that no trip changes
    max_blocks: int = 0  # that should share an SM; 0 leaves that to the estimates
    hint: str = "auto"  # as the option `schedule_hint`
    bytes_in_flight: int = 48 * 1024  # a producer of small tiles gets more slots, until so many bytes are on their way
    max_slots: int = 8  # that it gets for that
    short_trips: int = 8  # a loop of fewer trips gains more from other resident blocks than from depth or a producer

    def settings(self, with_hint: bool) -> Settings:
        """In the words of a schedule file."""
        words = ["depth", *_SWITCHES, "frugal", "blocks"]
        words += ["reread"] if self.rereads else []
        words += ["dependent"] if self.dependent else []
        words += ["batch"] if self.batch > 1 else []
        return tuple(
            (word, getattr(self, _FIELDS[word])) for word in ([*words, "hint", "direct"] if with_hint else words)
        )


def allowed(problem: Problem) -> Strategy:
    """Every mechanism that the chip has, and that the launch's options leave on."""
    machine, options = problem.facts.machine, problem.options
    has_room = problem.facts.warps + machine.warpgroup <= machine.max_warps
    may_add_warps = has_room and OWN_LAUNCHER not in problem.facts.waived
    synchronised = options.launch_cooperative_grid or options.launch_pdl
    return Strategy(
        depth=min(max(options.num_stages, MIN_RING_DEPTH), _MAX_DEPTH),
        producer=machine.has_roles and may_add_warps and not options.maxnreg and "roles" not in options.without,
        persistent="persistent" not in options.without and not synchronised,
        tma=machine.has_tma and "tma" not in options.without,
        overlap="overlap" not in options.without,
        ping_pong="overlap" not in options.without,
        prefetch="prefetch" not in options.without,
        direct=machine.has_direct_loads,
        dependent="dependent" not in options.without and not synchronised and not obstacle_to_dependence(problem.facts),
        hint=options.schedule_hint,
    )


def with_fallbacks(problem: Problem, best: Strategy) -> list[Strategy]:
    """Best first. Each gives up something that the one before needed registers for."""
    alone = replace(best, max_blocks=1)
    is_staged = problem.facts.machine.stages_operands  # such a target has no roles, which `alone` and turns are for
    strategies = [best] if is_staged else [best, alone]
    if any(map(holds_dot, problem.facts.function.body.ops)):
        strategies.append(replace(alone, overlap=False) if is_staged else replace(alone, ping_pong=False))
        strategies.append(replace(alone, overlap=False, prefetch=False))
    strategies.append(replace(alone, producer=False, overlap=False, prefetch=False))
    if is_staged and problem.options.num_stages < 2:  # staging takes registers too
        strategies.append(replace(strategies[-1], depth=1))
    if not is_staged and any(invariant_operands(problem.facts.function)):
        strategies += [replace(strategy, rereads=True) for strategy in strategies[-2:]]
    return list(dict.fromkeys(as_wished(problem, strategy) for strategy in strategies))


def as_wished(problem: Problem, strategy: Strategy) -> Strategy:
    changes: dict[str, Any] = {_FIELDS[word]: value for word, value in problem.wishes.plan if word in _FIELDS}
    if "depth" in changes:  # it means just so many slots, unless more are wished for too
        changes.setdefault("bytes_in_flight", 0)
        changes.setdefault("direct", False)  # which would double them
        changes.setdefault("rereads", False)  # which would take their memory
    return replace(strategy, **changes)


def refuse_impossible_wishes(problem: Problem) -> None:
    possible = allowed(problem)
    for word, value in problem.wishes.plan:
        if word not in PLAN_WORDS:
            raise problem.refusal(f"a plan has no `{word}`")
        if word in (*_SWITCHES, "direct", "dependent") and value and not getattr(possible, _FIELDS[word]):
            raise problem.refusal(f"the plan has `{word} = true`, which the target or the launch's options rule out")
