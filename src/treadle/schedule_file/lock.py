"""Goes between a plan and the `lock` table of a schedule file, whose words stay when the plan's fields change.

    [kernel.lock]
    for_plan = "5e0c7a31"
    for_launch = "b2d94f60"
    roles = [{ name = "compute", warps = 8, registers = 232 }, { name = "produce", warps = 1, idle = 3, ... }]
    rings = [{ slots = 4, filled_by = "produce" }]
    ops = [{ op = "load", at = "x = tl.load(pa)", ring = 1, tma = true }]

Rings and ops are referred to by their positions in these lists, from 1. What is false, zero or empty is left out.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.abi.plan import COMPUTE, GridPlan, IssuedLoop, LoopPlan, Plan, Registers, RingLoad, RingPlan, TmaStore
from treadle.abi.wishes import Lock, Name, Settings, Wishes
from treadle.ir.records import Role
from treadle.schedule_file.tables import (
    WHEREABOUTS,
    ScheduleFileError,
    check_table,
    name_in,
    whereabouts,
    whole_numbers,
)

Table = dict[str, Any]

_LOCK = {
    "for_plan": str, "for_launch": str, "persistent": bool, "reversed_axes": list, "resident": int, "registers": int,
    "one_block": bool, "accumulation_registers": bool, "frugal": bool, "hint_warps": int, "roles": list, "rings": list,
    "ops": list, "loops": list, "issued": list, "direct_slots": int, "reread": bool, "along": int, "pack": int,
    "in_turn": int, "dependent": bool,
}  # fmt: skip
_ROLE = {"name": str, "warps": int, "idle": int, "registers": int}
_RING = {"slots": int, "filled_by": str, "emptied_by": str}
_ISSUED = {"role": str, **WHEREABOUTS, "slots": int}
_OP = {
    "op": str, **WHEREABOUTS, "ring": int, "tma": bool, "staged": bool, "direct": bool, "hoisted": bool, "buffers": int,
}  # fmt: skip
_LOOP = {
    "role": str, **WHEREABOUTS, "turn": list, "hinted": list, "recipe": str, "read_ahead": str, "tight": bool,
    "unpredicated": list, "batch": int,
}  # fmt: skip
_CHOICES = {"recipe": ("none", "local-prefetch", "attention", "small-gemm", "ping-pong"), "read_ahead": ("half", "all")}


def digest_of_plan(entry: Wishes) -> str:
    return _digest(dict(entry.plan))


def digest_of_launch(entry: Wishes, facts: Settings) -> str:
    return _digest([entry.target, dict(facts), entry.widths, entry.cautious])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def table_of_lock(lock: Lock, kernel: str) -> Table:
    plan = lock.plan
    ops = _ways(plan)
    loops = [loop for loop in plan.loops if loop != LoopPlan(loop.loop, loop.role)]
    for loop in loops:
        ops |= {name: {} for name in (*loop.turn, *loop.cache_hints, *loop.speculative) if name not in ops}
    numbers = {name: number for number, name in enumerate(ops, 1)}
    by_role = plan.registers.by_role or (0,) * len(plan.roles)
    return _without_defaults(
        for_plan=lock.wishes,
        for_launch=lock.launch,
        persistent=plan.grid.persistent,
        reversed_axes=list(plan.grid.reversed_axes),
        along=plan.grid.along,
        pack=plan.grid.packed if plan.grid.packed > 1 else 0,
        in_turn=plan.grid.in_turn if plan.grid.in_turn > 1 else 0,
        dependent=plan.grid.dependent,
        resident=plan.blocks_per_sm,
        registers=plan.registers.limit,
        one_block=plan.registers.one_block,
        accumulation_registers=plan.registers.accumulator_file,
        frugal=plan.minimal_scratch,
        reread=plan.rereads_operands,
        direct_slots=plan.direct_slots if plan.direct_loads else 0,
        hint_warps=plan.cache_hint_warps if any(loop.cache_hints for loop in loops) else 0,
        roles=[
            _without_defaults(name=role.name, warps=role.warps, idle=role.reserved - role.warps, registers=registers)
            for role, registers in zip(plan.roles, by_role, strict=True)
        ],
        rings=list(map(_table_of_ring, plan.rings)),
        ops=[{"op": name.what, **whereabouts(name, kernel), **way} for name, way in ops.items()],
        loops=[_table_of_loop(loop, numbers, kernel) for loop in loops],
        issued=[{"role": role, **whereabouts(loop, kernel), "slots": slots} for loop, role, slots in plan.issued_loops],
    )


def _table_of_ring(ring: RingPlan) -> Table:
    consumer = "" if ring.consumer == COMPUTE else ring.consumer
    return _without_defaults(slots=ring.slots, filled_by=ring.producer, emptied_by=consumer)


def _ways(plan: Plan[Name]) -> dict[Name, Table]:
    ways = {load.op: _without_defaults(ring=load.ring + 1, tma=load.by_tma) for load in plan.ring_loads}
    ways |= {name: _without_defaults(staged=True, direct=name in plan.direct_loads) for name in plan.staged_loads}
    ways |= {name: {"hoisted": True} for name in plan.hoisted_loads}
    return ways | {store.op: {"tma": True, "buffers": store.buffers} for store in plan.tma_stores}


def _table_of_loop(loop: LoopPlan[Name], numbers: Mapping[Name, int], kernel: str) -> Table:
    return _without_defaults(
        role=loop.role,
        **whereabouts(loop.loop, kernel),
        turn=[numbers[name] for name in loop.turn],
        hinted=[numbers[name] for name in loop.cache_hints],
        recipe=loop.recipe,
        read_ahead=loop.read_ahead,
        tight=loop.is_tight,
        unpredicated=[numbers[name] for name in loop.speculative],
        batch=loop.batch if loop.batch > 1 else 0,
    )


def _without_defaults(**table: object) -> Table:
    return {key: value for key, value in table.items() if value or key == "at"}


def lock_in(table: Table, kernel: str) -> Lock:
    where = f"the lock of the kernel {kernel}"
    check_table(table, where, _LOCK, "for_plan", "for_launch", "roles")

    def rows(key: str, types: Mapping[str, type], *required: str) -> list[Table]:
        for number, row in enumerate(table.get(key, ()), 1):
            check_table(row, f"item {number} of the `{key}` in {where}", types, *required)
        return list(table.get(key, ()))

    roles = rows("roles", _ROLE, "name", "warps")
    ops = [(name_in(row, row["op"], kernel), row) for row in rows("ops", _OP, "op", "at")]
    by_role = tuple(row.get("registers", 0) for row in roles)
    plan = Plan(
        roles=tuple(_roles(roles)),
        rings=tuple(map(_ring, rows("rings", _RING, "slots"))),
        ring_loads=tuple(RingLoad(name, row["ring"] - 1, row.get("tma", False)) for name, row in ops if "ring" in row),
        staged_loads=tuple(name for name, row in ops if row.get("staged")),
        direct_loads=tuple(name for name, row in ops if row.get("direct")),
        direct_slots=table.get("direct_slots", 2),
        hoisted_loads=tuple(name for name, row in ops if row.get("hoisted")),
        tma_stores=tuple(TmaStore(name, row.get("buffers", 1)) for name, row in ops if _is_tma_store(row)),
        issued_loops=tuple(
            IssuedLoop(name_in(row, "for", kernel), row["role"], row["slots"])
            for row in rows("issued", _ISSUED, "role", "at", "slots")
        ),
        grid=GridPlan(
            persistent=table.get("persistent", False),
            reversed_axes=whole_numbers(table, "reversed_axes", where),
            along=table.get("along", 0),
            packed=table.get("pack", 1),
            in_turn=table.get("in_turn", 1),
            dependent=table.get("dependent", False),
        ),
        loops=tuple(_loop(row, [name for name, _ in ops], kernel, where) for row in rows("loops", _LOOP, "role", "at")),
        cache_hint_warps=table.get("hint_warps", 0),
        minimal_scratch=table.get("frugal", False),
        rereads_operands=table.get("reread", False),
        registers=Registers(
            limit=table.get("registers", 0),
            by_role=by_role if any(by_role) else (),
            one_block=table.get("one_block", False),
            accumulator_file=table.get("accumulation_registers", False),
        ),
        blocks_per_sm=table.get("resident", 1),
    )
    return Lock(plan, table["for_plan"], table["for_launch"])


def _ring(row: Table) -> RingPlan:
    return RingPlan(row["slots"], row.get("filled_by", COMPUTE), row.get("emptied_by", COMPUTE))


def _is_tma_store(row: Table) -> bool:
    return bool(row.get("tma")) and "ring" not in row


def _roles(rows: list[Table]) -> Iterator[Role]:
    first_warp = 0
    for row in rows:
        reserved = row["warps"] + row.get("idle", 0)
        yield Role(row["name"], first_warp, row["warps"], reserved)
        first_warp += reserved


def _loop(row: Table, ops: list[Name], kernel: str, where: str) -> LoopPlan[Name]:
    def named(key: str) -> tuple[Name, ...]:
        numbers = whole_numbers(row, key, where)
        if not all(1 <= number <= len(ops) for number in numbers):
            raise ScheduleFileError(f"in {where}, `{key}` must have positions in `ops`, from 1 to {len(ops)}")
        return tuple(ops[number - 1] for number in numbers)

    for key, choices in _CHOICES.items():
        if key in row and row[key] not in choices:
            raise ScheduleFileError(f"in {where}, `{key}` must be one of {', '.join(choices)}, not {row[key]!r}")
    return LoopPlan(
        loop=name_in(row, "for", kernel),
        role=row["role"],
        turn=named("turn"),
        cache_hints=named("hinted"),
        recipe=row.get("recipe", ""),
        read_ahead=row.get("read_ahead", ""),
        is_tight=row.get("tight", False),
        speculative=named("unpredicated"),
        batch=row.get("batch", 1),
    )
