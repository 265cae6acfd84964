"""Upgrades a schedule file from version 1 to version 2. It is all that treadle knows of version 1.

There, `depth` was only where the compiler began. It gave a producer's small tiles more slots and short loops fewer, by
the numbers below. Version 2 has words for those, so an upgraded entry states them, and no later default can alter it.
Every other key means what it meant.
"""

from __future__ import annotations

from typing import Any

_RULE_FOR_SLOTS = {"bytes_in_flight": 48 * 1024, "max_slots": 8, "short_trips": 8}


def upgrade(document: Any) -> None:
    """In place, whether `document` is of plain dicts or keeps the file's layout. Faults are left for the reader."""
    document["version"] = 2
    entries = document.get("kernel")
    for entry in entries if isinstance(entries, list) else ():
        plan = entry.get("plan") if isinstance(entry, dict) else None
        if isinstance(plan, dict) and "depth" in plan:
            plan.update({word: value for word, value in _RULE_FOR_SLOTS.items() if word not in plan})
