"""Models a launch's time: how long each unit of the chip has to work, and for which lines of the source.

Dots and bytes are counted in the tile IR, and instructions in the assembly. Each counts as often as it runs. Latency is
not modelled, so the time is what a schedule that hid it all would take.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from statistics import fmean

from treadle.abi.binary import Binary
from treadle.abi.summary import LoopSummary
from treadle.analysis.queries import ACCESSES
from treadle.explain import assembly
from treadle.explain.executions import Executions
from treadle.explain.instructions import ISSUE, STARTS, demands_of
from treadle.explain.model import Cost, Line, LineCost, Place
from treadle.hardware.rates import card_for
from treadle.ir import Function, Op
from treadle.ir.opcodes import LOOPS
from treadle.passes.naming import number_ops
from treadle.runtime.launch.sizes import Sizes
from treadle.targets import target_named
from treadle.targets.dialects import dialect_of

MEMORY, MATRIX, CACHE = "memory", "matrix units", "cache"
_CACHE_BYTES = 64  # that reach a processor in a cycle
_SECTOR = 32  # bytes: the least that the cache moves
_OVERLAP = 3  # units overlap, but not perfectly, so the time is this norm of theirs

Demands = dict[str, dict[Place, float]]  # microseconds, by unit and line
Discount = Callable[[Line], float]


class Model:
    """`function` is the variant's tile IR, with its accesses' widths, from which `binary` was built."""

    def __init__(self, function: Function, binary: Binary, sizes: Sizes) -> None:
        self.function, self.binary, self.sizes = function.clone(), binary, sizes
        number_ops(self.function)  # which finds the parameters that each access may point into
        self.card, self.dialect = card_for(binary.target), dialect_of(binary.target)
        self._lanes = target_named(binary.target).machine.lanes
        self.programs = max(math.prod(sizes.grid or ()), 1)
        self.executions = Executions(self.function, sizes.grid or (1, 1, 1), sizes.values)
        self.lines = assembly.read_lines(binary.assembly, self.dialect)
        # The busiest processor decides. So a cycle of each program costs the launch this much.
        self._microseconds = math.ceil(self.programs / self.card.processors) / (1000 * self.card.gigahertz)

    def cost(self) -> Cost:
        demands = self._demands(lambda _: 1.0)
        units = {unit: time for unit, by_line in demands.items() if (time := sum(by_line.values()))}
        total = _combined(units)
        by_place: dict[Place, Counter[str]] = defaultdict(Counter)
        for unit, time in units.items():
            for at, part in demands[unit].items():  # each unit's part of the norm, shared out among its lines
                by_place[at][unit] += part * (time / total) ** (_OVERLAP - 1)  # type: ignore[assignment]
        lines = [LineCost(at, parts.total(), parts.most_common(1)[0][0]) for at, parts in sorted(by_place.items())]
        return Cost(
            card=self.card.name,
            processors=self.card.processors,
            programs=self.programs if self.sizes.grid else None,
            microseconds=total,
            limit=max(units.get(MEMORY, 0.0), units.get(MATRIX, 0.0)),
            units=dict(sorted(units.items(), key=lambda pair: -pair[1])),
            lines=[line for line in lines if line.microseconds],
            assumed=list(dict.fromkeys(map(self._place, self.executions.assumed))),
        )

    def microseconds(self, discount: Discount = lambda _: 1.0) -> float:
        """`discount` gives the share of each instruction's cost that would be left after some change."""
        return _combined({unit: sum(times.values()) for unit, times in self._demands(discount).items()})

    def instructions(self) -> float:
        """Of the chip's own, that a warp runs in one program."""
        pairs = zip(self.lines, self.frequencies, strict=True)
        cycles = sum(frequency * demands_of(self.dialect.name, line).get(ISSUE, 0) for line, frequency in pairs)
        return cycles * STARTS[self.dialect.name]

    def _demands(self, discount: Discount) -> Demands:
        demands: Demands = defaultdict(lambda: defaultdict(float))
        for line, frequency, warps in zip(self.lines, self.frequencies, self._warps, strict=True):
            if frequency:
                scale = frequency * warps * discount(line) * self._microseconds
                for unit, cycles in demands_of(self.dialect.name, line).items():
                    demands[unit][line.at or self._home] += cycles * scale
        self._add_dots(demands)
        self._add_accesses(demands)
        return demands

    def _add_dots(self, demands: Demands) -> None:
        on_matrix_units = {line.at for line in self.lines if line.kind == "matrix"}
        multiply_adds: dict[Place, float] = defaultdict(float)  # their instructions may be in a loop of their own
        for op in self._ops("dot"):
            a, at = op.operands[0], self._place(op)
            products = op.result.type.size * op.attrs.get("live_k", a.shape[-1]) * self.executions.of[op]
            if at in on_matrix_units:
                rate = self.card.matrix_rate(a.dtype, op.attrs.get("precision") == "tf32")
                demands[MATRIX][at] += 2 * products / rate * self._microseconds
            else:
                multiply_adds[at] += products / (self._lanes * STARTS[self.dialect.name]) * self._microseconds
        for at, time in multiply_adds.items():
            demands[ISSUE][at] = max(demands[ISSUE][at], time)

    def _add_accesses(self, demands: Demands) -> None:
        """Each byte of a tensor comes from memory at most once, and goes back at most once."""
        by_storage: dict[tuple[object, bool], list[tuple[Place, float]]] = defaultdict(list)
        for op in self._ops(*ACCESSES):
            access, tile = op.attrs.get("access"), op.operands[2].type
            elements = tile.size / math.prod(access.repeats if access else ()) * self.executions.of[op]
            is_scattered = access is not None and access.contiguity == 1
            moved = elements * (_SECTOR if is_scattered else tile.dtype.bytes)
            demands[CACHE][self._place(op)] += moved / _CACHE_BYTES * self._microseconds
            roots = op.attrs.get("roots", ())
            storage = self.sizes.storages.get(roots[0]) if len(roots) == 1 else None
            wanted = elements * tile.dtype.bytes * self.programs
            by_storage[storage, op.opcode == "load"].append((self._place(op), wanted))
        for (key, _), requests in by_storage.items():
            total = sum(count for _, count in requests)
            share = min((key[1] - key[0]) / total, 1) if isinstance(key, tuple) and total else 1
            for at, count in requests:
                demands[MEMORY][at] += count * share / (1000 * self.card.gigabytes_per_second)

    def _ops(self, *opcodes: str) -> Iterator[Op]:
        return (op for op in self.function.walk() if op.opcode in opcodes)

    @cached_property
    def _home(self) -> Place:
        return Place(*(self.function.span or ("", 0))[:2])

    def _place(self, op: Op | LoopSummary) -> Place:
        return Place(*op.span[:2]) if op.span else self._home

    @cached_property
    def _loops(self) -> dict[Place, list[Op]]:
        loops = defaultdict(list)
        for op in self._ops(*LOOPS):
            loops[self._place(op)].append(op)
        return dict(loops)

    @cached_property
    def _cycles(self) -> list[tuple[Place, assembly.Cycle]]:
        bodies = {at: {self._place(op) for loop in loops for op in loop.walk()} for at, loops in self._loops.items()}
        return list(assembly.source_loops(self.lines, bodies, self.dialect))

    @cached_property
    def frequencies(self) -> list[float]:
        """How often each line of the assembly runs in a program: as its source line does, but no more than its loop.

        So what is hoisted out of a loop, or is in its prologue, counts once.
        """
        of_places: dict[Place | None, float] = defaultdict(float)
        for op in self.function.walk():
            runs = max(self.executions.of[op], self.executions.trips.get(op, 0))
            of_places[self._place(op)] = max(of_places[self._place(op)], runs)
        ceilings = [1.0] * len(self.lines)
        for cycle, rounds in self._rounds():
            ceilings[cycle.first : cycle.last + 1] = [rounds] * (cycle.last + 1 - cycle.first)
        for first, last in assembly.slow_paths(self.lines, [cycle for _, cycle in self._cycles], self.dialect):
            ceilings[first:last] = [0.0] * (last - first)
        pairs = zip(self.lines, ceilings, strict=True)
        return [min(of_places.get(line.at, ceiling), ceiling) if line.kind else 0.0 for line, ceiling in pairs]

    def _rounds(self) -> Iterator[tuple[assembly.Cycle, float]]:
        """How often each cycle runs, the outer ones first. A loop's full batches stand for its smaller ones too."""
        assert self.binary.summary is not None
        batches = {self._place(loop): loop.batch for loop in self.binary.summary.loops if loop.batch > 1}
        counted = set()
        for at, cycle in self._cycles:
            trips = fmean(self.executions.trips[loop] for loop in self._loops[at])
            if at in batches:
                entries = fmean(self.executions.of[loop] for loop in self._loops[at])
                trips = 0 if at in counted else max(trips / batches[at], min(entries, trips))
                counted.add(at)
            yield cycle, trips

    @cached_property
    def _warps(self) -> Sequence[float]:
        """That run each line of the assembly, for one program. A producer's loops are those with no arithmetic."""
        assert self.binary.summary is not None
        roles = [role.warps / self.binary.summary.plan.grid.packed for role in self.binary.summary.roles]
        warps = [roles[0]] * len(self.lines)
        for _, cycle in self._cycles:
            if not any(line.kind in ("matrix", "float") for line in self.lines[cycle.first : cycle.last]):
                warps[cycle.first : cycle.last + 1] = [roles[-1]] * (cycle.last + 1 - cycle.first)
        return warps


def _combined(units: dict[str, float]) -> float:
    return float(sum(time**_OVERLAP for time in units.values()) ** (1 / _OVERLAP))
