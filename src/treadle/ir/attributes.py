"""Every attribute that an op can have, with its type. `opcodes.py` says which ops take which, and what they mean.

mypy checks each use in the compiler against these types, and the verifier checks each op.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict, cast

from treadle.ir.layouts import Layout, SharedLayout
from treadle.ir.matrix import DotPlan
from treadle.ir.records import Access, Box, Conversion, Pieces, Ring, Role
from treadle.ir.types import DType, Space

OpId = int
"""Names an access, a dot or a loop to a plan. Copies of the op keep it, and so do the ops that are made from it."""


class Attributes(TypedDict, total=False):
    # From the front end.
    value: int | float
    start: int
    axis: int
    order: tuple[int, ...]
    reverse: bool
    rounding: str
    approx: bool
    unsigned: bool
    products: bool
    chained: int
    symbol: str
    multiple_of: tuple[int, ...]
    contiguous: tuple[int, ...]
    constancy: tuple[int, ...]
    text: str
    constraints: str
    pack: int
    pure: bool
    precision: str
    imprecise: int
    cache: str
    eviction: str
    volatile: bool
    kind: str
    sem: str
    scope: str
    mask: int
    size: int
    pipeline: int
    prefix: str
    hex: bool
    threads: int
    message: str
    num_stages: int
    breaks: bool
    skips: bool

    # From the passes that come before any plan.
    step: int
    max_trips: int
    merged: int
    live_k: int
    live_n: int
    tree: tuple[int, ...]
    access: Access
    dot: DotPlan
    layout: Layout
    layouts: tuple[Layout | None, ...]
    id: OpId
    roots: tuple[int, ...]
    pending: int
    zeros: bool

    # From a plan.
    ring: Ring
    slot: SharedLayout
    box: Box
    fence: bool
    pieces: Pieces
    staging: int
    ordered: bool
    buffer: str
    conversion: Conversion
    roles: tuple[Role, ...]
    over_programs: bool
    fences: tuple[Space, ...]
    max_warps_per_sm: int
    speculative: bool
    repeated: bool
    slots: int
    recipe: str
    batch: int
    level: int
    operand: int
    second_half: int
    rest: int
    read_ahead: str

    # At the level of threads.
    index: int
    variable: str
    role: int
    rolled: bool
    limits: tuple[int, int]
    partial: bool
    transposes: int
    store: int
    offset: int
    packed: DType
    unused: bool
    tied: int

    # Only AMD's back end reads these.
    base: int
    gives: str
    mfma: str
    of_dot: tuple[int, int]
    crossbar: bool
    uniform: bool
    free: bool
    hold: bool
    wait: int
    label: str
    assembly: str
    operand_registers: tuple[str, ...]
    clobbers: tuple[str, ...]


def only(attributes: Attributes, *names: str) -> Attributes:
    """Those of `attributes` that have one of these names."""
    given: Mapping[str, object] = attributes
    return cast(Attributes, {name: value for name, value in given.items() if name in names})
