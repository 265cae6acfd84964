"""Draws a whole kernel: blocks of operations, loops and branches, and stores of whatever nothing else uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.abi.options import MECHANISMS
from treadle.fuzz import extensions, idioms, protocols, sweeps, workspaces
from treadle.fuzz.accesses import load, store
from treadle.fuzz.builder import ARITHMETIC, Builder, Index, cast, numeric, tame
from treadle.fuzz.extremes import extremes
from treadle.fuzz.kernel import BF16, BOOL, F16, I32, Buffer, Feature, Launch, RandomKernel, Statement, Value
from treadle.fuzz.operations import operand, operate
from treadle.fuzz.products import FLAVOURS, can_chain, chain, product, result_shape
from treadle.fuzz.twins import python_twin
from treadle.fuzz.weights import matmul_of_small_tiles
from treadle.fuzz.windows import own_part

DEEPEST = 5  # blocks within each other
# Options that change the code and never the result, on the targets that read them.
HINTS: dict[str, tuple[int | str, ...]] = {
    "schedule_hint": ("none", "local-prefetch", "attention", "small-gemm", "ping-pong"),
    "matrix_instr_nonkdim": (32,),
    "kpack": (1, 2),
    "waves_per_eu": (2, 4),
}

_IDIOMS = (
    idioms.matmul_with_moved_rows,
    idioms.matmul_with_moved_rows,
    idioms.loop_with_signed_step,
    idioms.microscaled_matmul,
    idioms.one_hot_sweep,
    idioms.padded_head,
    *[matmul_of_small_tiles] * 3,
)

Update = Callable[[], str]
"""Draws, inside a block, the new value of a variable that outlives it."""


def generate(seed: int) -> RandomKernel:
    b = Builder(seed)
    _opening(b)
    with_dots = (*[_dot_loop] * 8, *[_loop] * 4, _dot, _dot, _branch, _branch, *[operate] * 3, *_IDIOMS)
    main = b.pick(*with_dots) if b.has_dots else b.pick(_loop, _branch, operate, sweeps.recurrence)
    main(b)
    _steps(b, b.pick(2, 3, 5, 8) if main in (_dot, _branch, operate) else b.pick(0, 1, 2, 3))
    _ending(b)
    _store_unused(b)
    b.options["num_stages"] = b.pick(1, 2, 2, 3, 3, 3, 4, 5)
    b.options |= {name: b.pick(*values) for name, values in HINTS.items() if b.chance(0.3)}
    other_plan = _other_plan(b) if b.chance(0.25) else None
    _second_part(b)
    if b.chance(0.3 if b.has_dots else 0.8):
        b.options["programs_per_block"] = b.pick(2, 4, 8, 32)
    if b.chance(0.7):  # its own grid is so small that the planner would seldom weigh resident blocks
        b.options["expected_programs"] = b.pick(100, 400, 2000, 100_000)
    if b.chance(0.15):
        (sweeps.masked_scores if b.has_dots and b.warps in (4, 8) else sweeps.recurrence)(b)
    launch = Launch(b.grid, b.options, b.arguments, other_plan)
    return RandomKernel(seed, tuple(b.scopes[0].statements), launch, frozenset(b.features))


def _second_part(b: Builder) -> None:
    """It is drawn last and shares no value with the first, so it changes nothing of that, and thins out no feature."""
    if b.chance(0.04):
        idioms.rows_wrapped_with_hint(b)
    if b.chance(0.12):
        python_twin(b)
    if b.chance(0.4):
        b.is_extended = True
        b.scopes[0].values.clear()
        b.sides = [b.extent(side) for side in b.sides]
        b.pick(_dot_loop, _dot_loop, _loop, _loop, _dot, operate)(b)
        _steps(b, b.pick(1, 2, 3))
        _store_unused(b)


def _opening(b: Builder) -> None:
    if b.chance(0.05):
        protocols.take_tickets(b)
    if b.grid[0] > 1 and b.chance(0.04):
        b.emit(Statement(f"if row == {b.number(0)}:\n    return"))
    if b.chance(0.08):  # later dots may read this back
        kind = b.pick(F16, BF16)
        workspaces.write(b, load(b, (min(b.most_elements, 4096),), kind), kind)
    _steps(b, b.pick(0, 0, 1, 2))


def _ending(b: Builder) -> None:
    if b.visible and b.chance(0.08):
        b.pick(protocols.sum_in_last_program, protocols.clear_after_all_have_read)(b, b.recent(b.visible))
    if b.chance(0.15):
        extremes(b)
    has_long_row = b.warps == 1 and b.chance(0.2)
    if has_long_row:
        idioms.long_row(b)
    if b.chance(0.7 if has_long_row else 0.04):
        idioms.count_threads(b)
    if b.chance(0.04):
        idioms.head_in_two_parts(b)
    if b.visible and b.chance(0.08):
        protocols.update_own_part(b, b.recent(b.visible))


def _other_plan(b: Builder) -> dict[str, int | str]:
    """Options that may change no bit."""
    b.features.add(Feature.TWO_PLANS)
    without = b.random.sample(MECHANISMS, b.pick(1, 2, 3, len(MECHANISMS)))
    hint = b.pick("auto", *HINTS["schedule_hint"])
    return {"without": ",".join(without), "programs_per_block": 1, "num_stages": b.pick(1, 2, 4), "schedule_hint": hint}


def _steps(b: Builder, count: int) -> None:
    nests = [_loop, _dot_loop, _branch, _branch] if len(b.scopes) < DEEPEST else []
    for _ in range(count):
        b.pick(*[operate] * 40, _dot, *nests)(b)


def _store_unused(b: Builder) -> None:
    for value in b.scopes[-1].values.copy():
        if value.text not in b.mentioned:
            store(b, value)


def _dot(b: Builder) -> None:
    if not b.has_dots:
        operate(b)
        return
    flavour = b.pick(*FLAVOURS)
    shape = result_shape(b, flavour)
    start = b.define(operand(b, shape, flavour.total, flavour.room // 2)) if b.chance(0.3) else None
    total = product(b, shape, flavour, flavour.room // 2, start)
    b.define(total._replace(bound=total.bound + (start.bound if start else 0)))


def _variable(b: Builder, initial: Value, bound: int) -> Value:
    """Its bound must hold on every trip, so it is settled before the updates are drawn."""
    return b.define(tame(initial, bound)._replace(bound=bound))


def _accumulator(b: Builder, trips: int) -> tuple[Value, Update]:
    flavour = b.pick(*(flavour for flavour in FLAVOURS if flavour.room // 2 // trips >= 128))
    shape, kind = result_shape(b, flavour), flavour.total
    initial = operand(b, shape, kind, 100) if b.chance(0.15) else Value(f"tl.zeros({shape}, {kind})", kind, shape, 0)
    total = _variable(b, initial, flavour.room)
    if b.chance(0.9):  # an accumulator that others read cannot stay in flight, which is the rarer case
        b.scopes[-1].values.pop()
    chained = can_chain(b, shape, flavour) and b.chance(0.35)
    first_factor = b.define(operand(b, shape, flavour.operands, 7)) if chained else None

    def update() -> str:
        start, room = total, (flavour.room - initial.bound) // trips
        if b.chance(0.2):  # as attention rescales
            start = b.define(
                total._replace(text=f"{total} * {operand(b, shape[:-1], kind, 1)}[{':, ' * (len(shape) - 1)}None]")
            )
        return chain(b, first_factor, start, room) if first_factor else product(b, shape, flavour, room, start).text

    return total, update


def _carried(b: Builder, trips: int) -> tuple[Value, Update]:
    if b.visible and b.chance(0.5):
        initial = numeric(b.recent(b.visible))
    else:
        shape, kind = b.shape()[: b.pick(0, 1, 2, 2, 3)], b.pick(*ARITHMETIC)
        initial = Value(f"tl.full({shape}, 1, {kind})", kind, shape, 1)
    kind, shape, bound = initial.kind, initial.shape, min(initial.kind.capacity, 2**20)
    variable = _variable(b, tame(initial, bound // 2), bound)

    def update() -> str:
        how = b.pick("{0} + {1}", "{0} + {1}", "tl.maximum({0}, {1}).to({0}.dtype)", "{1}")
        return how.format(variable, operand(b, shape, kind, bound // 2 // trips if "+" in how else bound))

    return variable, update


def _body(
    b: Builder, variables: list[tuple[Value, Update]], steps: int, jumps: Sequence[str] = ()
) -> tuple[Statement, ...]:
    places = [(b.pick("first", "first", "middle", "last"), keyword) for keyword in jumps]

    def jump_at(place: str) -> None:
        for keyword in (keyword for own, keyword in places if own == place):
            extensions.jump(b, keyword, _jump_condition(b))

    jump_at("first")
    _steps(b, steps)
    jump_at("middle")
    for variable, update in variables:
        b.emit(Statement(f"{variable} = {update()}"))
    _store_unused(b)
    jump_at("last")
    return tuple(b.scopes[-1].statements)


def _outlive(b: Builder, variables: list[tuple[Value, Update]]) -> None:
    """What the block made of its variables must still be used."""
    values = b.scopes[-1].values
    values[:] = [value for value in values if value not in dict(variables)] + list(dict(variables))
    b.mentioned -= {variable.text for variable, _ in variables}


def _loop(b: Builder, accumulators: int = 0) -> None:
    trips = b.pick(1, 2, 3, 3, 4, 5, 7) if len(b.scopes) == 1 else b.pick(1, 2, 3 if len(b.scopes) == 2 else 2)
    variables = [_accumulator(b, trips) for _ in range(accumulators)]
    variables += [_carried(b, trips) for _ in range(b.pick(0, 0, 0, 1) if accumulators else b.pick(1, 1, 2))]
    if b.loop_indices:
        b.features.add(Feature.NESTED)
    header, index = _loop_header(b, trips, has_dots=bool(accumulators))
    jumps = extensions.draw_jumps(b)
    with b.nested(index) as scope:
        scope.skips = "continue" in jumps
        if b.chance(0.2):
            scope.values.append(Value(index.text, I32, (), trips))
            b.mentioned.add(index.text)
        if not accumulators and len(b.scopes) < DEEPEST and b.chance(0.3):
            b.pick(_loop, _loop, _dot_loop)(b)
        body = _body(b, variables, b.pick(0, 0, 0, 1, 2) if accumulators else b.pick(0, 1, 2, 4), jumps)
    b.emit(Statement(header, body=body))
    _outlive(b, variables)


def _loop_header(b: Builder, trips: int, has_dots: bool) -> tuple[str, Index]:
    name, step = b.name("i"), b.pick(2, 32)
    # The count may differ between programs, and may be zero.
    count = f"({b.number(trips)} - row)" if b.chance(0.15) else b.number(trips)
    staged = ["staged"] * (1 if has_dots else 3)
    match b.pick(*["plain"] * 5, *staged, "strided", "downward", "while", "cursor"):
        case "staged":
            return f"for {name} in tl.range({count}, num_stages={b.pick(1, 2, 3, 4)}):", Index(name, trips)
        case "strided":
            return f"for {name} in range(0, {count} * {step}, {b.number(step)}):", Index(f"({name} // {step})", trips)
        case "downward":
            b.features.add(Feature.NEGATIVE_STEPS)
            return f"for {name} in range({count} - 1, -1, {b.number(-1)}):", Index(name, trips, ascends=False)
        case "while":
            return f"{name} = -1\nwhile {name} + 1 < {count}:\n    {name} += 1", Index(name, trips)
        case "cursor" if not b.loop_indices:
            b.features.add(Feature.TICKETS)
            cursor = own_part(protocols.counter(b, b.grid[0] * b.grid[1]), b.grid, 1)
            return f"for _ in range({count}):\n    {name} = tl.atomic_add({cursor}, 1)", Index(name, trips)
    return f"for {name} in range({count}):", Index(name, trips)


def _dot_loop(b: Builder) -> None:
    _loop(b, b.pick(1, 1, 1, 1, 2) * b.has_dots)


def _condition(b: Builder) -> str:
    indices = b.program_indices + b.loop_indices
    if b.chance(0.35):
        b.features.add(Feature.REDUCED_BRANCHES)
        row = operand(b, b.shape()[:1], I32, 3)  # so few numbers tie
        return b.pick(f"tl.argmax({row}, 0) % 2 == 0", f"tl.sum({row}) > 0", f"tl.max({row}) > tl.min({row})")
    if indices and b.chance(0.7):
        return f"{b.pick(*indices).text} % 2 == {b.pick(0, 1)}"
    return str(cast(operand(b, (), I32), BOOL))


def _jump_condition(b: Builder) -> str:
    index = b.loop_indices[-1]
    match b.pick("index", "index", "loaded", "loaded", "any"):
        case "index":
            return f"{index.text} + row == {b.number(b.random.randrange(index.extent + 1))}"
        case "loaded":
            return f"tl.load({b.argument('x', Buffer('int32', index.extent, 2))} + {index.text}) > 0"
    return _condition(b)


def _branch(b: Builder) -> None:
    variables = [_accumulator(b, 1) if b.chance(0.2) and b.has_dots else _carried(b, 1) for _ in range(b.pick(1, 1, 2))]
    condition, arms = _condition(b), []
    for _ in range(b.pick(1, 2)):
        with b.nested():
            arms.append(_body(b, variables, b.pick(0, 1, 2)))
    b.emit(Statement(f"if {condition}:", (), *arms))
    _outlive(b, variables)
