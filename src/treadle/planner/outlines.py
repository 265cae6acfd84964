"""The outline of a plan: guessed from its strategy, and then corrected by its draft and by its code."""

from __future__ import annotations

from collections.abc import Hashable

from treadle.abi.binary import Code
from treadle.abi.plan import GridPlan, Plan
from treadle.hardware.machine import Machine
from treadle.hardware.occupancy import blocks_by_memory, blocks_by_registers, registers_of_a_lone_block
from treadle.ir import OpId
from treadle.planner.cost import Outline
from treadle.planner.draft import Draft
from treadle.planner.strategy import Strategy
from treadle.planner.workload import Workload
from treadle.schedule.grid import warps_of_a_block

# A thread's registers, by a regression on what ptxas took for the timed plans. It errs by a fifth to a third.
_BESIDE_DOTS, _PER_COPY, _PER_OPERAND_WORD = 36, 1.25, 0.36
_WITH_NO_DOTS, _PER_TILE_WORD = 20, 0.55
_WHEN_UNHURRIED = 1.15
_OF_A_PRODUCER, _SAVED_BY_A_PRODUCER = 40, 20  # as `registers.py` shares them out
_SPILLS_LIKE_A_WARNING = 256  # bytes: of ptxas, that it has serialised the dots


class Guesser:
    """Errs on the hopeful side, and learns from each draft and each build for the guesses that follow."""

    def __init__(self, work: Workload, machine: Machine) -> None:
        self.work, self.machine = work, machine
        self._loops = [stretch for stretch in work.stretches[1:] if stretch.ring_bytes]
        self._slot_bytes = max((loop.ring_bytes for loop in self._loops), default=0)
        self._beside_rings: dict[Hashable, int] = {}  # bytes of shared memory, by the kind of strategy
        self._most_slots: dict[Hashable, int] = {}  # that a draft got, where that was fewer than it asked for
        self._most_blocks: dict[Hashable, int] = {}  # that the registers of roles allow, with and without overlap
        self._registers_over_guess: dict[Hashable, float] = {}

    def guessed(self, strategy: Strategy, share: GridPlan) -> Outline:
        machine, loops, kind = self.machine, self._loops, _kind_of(strategy, share)
        warps = warps_of_a_block(machine, self.work.warps, share.packed)
        slots = min(strategy.depth, self._most_slots.get(kind, strategy.depth)) if loops and strategy.depth > 1 else 0
        tma = bool(slots) and strategy.tma and any(loop.boxes for loop in loops)
        by_threads = any(loop.copies > loop.box_copies * tma for loop in loops)
        producers = (min(warps, machine.warpgroup) if by_threads else 1) if slots and strategy.producer else 0
        shared_bytes = slots * self._slot_bytes + self._beside_rings.get(kind, self.work.stretches[0].ring_bytes)
        blocks = blocks_by_memory(machine, shared_bytes, warps + producers)
        outline = Outline(
            warps=warps,
            blocks=min(blocks, self._most_blocks.get(strategy.overlap, blocks)) if producers else blocks,
            producers=producers,
            slots=slots,
            tma=tma,
            persistent=bool(producers) and strategy.persistent and any(loop.asynchronous for loop in loops),
            overlap=strategy.overlap,
            prefetch=strategy.prefetch,
            unhurried=strategy.max_blocks == 1 or strategy.batch > 1,
            packed=share.packed,
            in_turn=share.in_turn,
            batch=strategy.batch,
        )
        return _within(outline, machine, self._registers(outline), warps)

    def drafted(self, asked: Strategy, draft: Draft) -> Outline:
        """Roles have had their registers shared out by now."""
        plan, outline = draft.plan, _of_plan(draft.plan, draft.strategy)
        kind = _kind_of(asked, plan.grid)
        self._beside_rings[kind] = max(draft.shared_bytes - outline.slots * self._slot_bytes, 0)
        if 1 < asked.depth > outline.slots:
            self._most_slots[kind] = outline.slots
        if outline.producers and plan.blocks_per_sm < blocks_by_memory(self.machine, draft.shared_bytes, plan.warps):
            self._most_blocks[asked.overlap] = plan.blocks_per_sm
        return _within(outline, self.machine, plan.registers.limit or self._registers(outline), plan.warps)

    def learn(self, asked: Strategy, hoped: Outline, outline: Outline, registers: int) -> None:
        """From a build. Roles that spilled, and so gave up blocks, would do so at any depth."""
        if outline.producers and outline.blocks < hoped.blocks:
            self._most_blocks[asked.overlap] = outline.blocks
        if registers and not outline.producers:
            self._registers_over_guess[outline.packed, bool(outline.slots)] = registers / self._by_regression(outline)

    def _registers(self, outline: Outline) -> float:
        """For each computing thread."""
        if outline.producers:  # which give up most of theirs, and leave the computing warps few addresses to keep
            beside = outline.producers * _OF_A_PRODUCER / outline.warps - _SAVED_BY_A_PRODUCER
            return float(self._by_regression(outline) + beside)
        return self._by_regression(outline) * self._registers_over_guess.get((outline.packed, bool(outline.slots)), 1)

    def _by_regression(self, outline: Outline) -> float:
        work, threads = self.work, outline.warps * self.machine.lanes
        tiles = work.tile_registers * outline.packed * work.warps / outline.warps
        registers: float = _WITH_NO_DOTS + _PER_TILE_WORD * tiles
        if any(stretch.products for stretch in work.stretches):
            copies = max(stretch.copies - stretch.box_copies * outline.tma for stretch in work.stretches)
            operand_words = max(stretch.ring_bytes for stretch in work.stretches) / 4
            fetching = _PER_COPY * copies + (0 if outline.slots else _PER_OPERAND_WORD * operand_words)
            registers = _BESIDE_DOTS + tiles + (0 if outline.producers else fetching / threads)
        early_words = max(stretch.early_bytes for stretch in work.stretches) / 4 * outline.packed
        registers += early_words * (outline.batch - 1) / threads
        return float(registers * (_WHEN_UNHURRIED if outline.unhurried else 1))


def _kind_of(strategy: Strategy, share: GridPlan) -> Hashable:
    """Equal for plans whose shared memory differs only by the depth of their rings."""
    return share.packed, strategy.producer, strategy.minimal_scratch, strategy.depth > 1


def built(machine: Machine, plan: Plan[OpId], strategy: Strategy, code: Code, shared_bytes: int) -> Outline:
    """Blocks that are not persistent may be more than were planned for, if the code takes fewer registers."""
    outline = _of_plan(plan, strategy)._replace(spills=code.spills + _SPILLS_LIKE_A_WARNING * bool(code.warning))
    if not plan.grid.persistent:
        outline = outline._replace(blocks=blocks_by_memory(machine, shared_bytes, plan.warps))
    return _within(outline, machine, code.registers, plan.warps)


def _of_plan(plan: Plan[OpId], strategy: Strategy) -> Outline:
    return Outline(
        warps=plan.roles[0].warps,
        blocks=plan.blocks_per_sm,
        producers=sum(role.warps for role in plan.roles[1:2]),
        slots=max((ring.slots for ring in plan.rings), default=plan.direct_slots if plan.staged_loads else 0),
        tma=any(load.by_tma for load in plan.ring_loads),
        persistent=plan.grid.persistent,
        overlap=strategy.overlap,
        prefetch=strategy.prefetch,
        unhurried=plan.registers.one_block,
        packed=plan.grid.packed,
        in_turn=plan.grid.in_turn,
        batch=max((loop.batch for loop in plan.loops), default=1),
    )


def _within(outline: Outline, machine: Machine, registers: float, warps: int) -> Outline:
    """With the blocks that so many registers allow. What is beyond a block's share spills."""
    most = registers_of_a_lone_block(machine, warps)
    blocks = blocks_by_registers(machine, min(round(registers), most), warps)
    return outline._replace(
        blocks=max(min(outline.blocks, blocks, machine.blocks_per_sm), 1),
        spills=outline.spills + 4 * max(registers - most, 0) * (outline.packed > 1),
    )
