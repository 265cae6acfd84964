"""`atom` and `red`."""

from __future__ import annotations

import numpy as np

from treadle.simulator.atomics import UPDATES, compare_and_swap, exchange, update_in_turn
from treadle.simulator.code import Array, Lanewise, Mask
from treadle.simulator.faults import SimulationError
from treadle.simulator.ptx.accesses import (
    CACHE_HINTS,
    SCOPES,
    address,
    gatherer,
    order_of,
    resolve,
    scatterer,
    state_space,
    vector_length,
)
from treadle.simulator.ptx.decoding import Decoding, decodes, is_float
from treadle.simulator.ptx.floats import extremum, flush_bits, format_of
from treadle.simulator.ptx.integers import signed_as
from treadle.simulator.ptx.symbols import storage
from treadle.simulator.ptx.syntax import width
from treadle.simulator.rounding import F32
from treadle.simulator.warp import Run, Warp

_ON_INTEGERS: dict[str, Lanewise] = UPDATES | {"exch": exchange, "cas": compare_and_swap}


def _update(operation: str, type: str, space: str) -> Lanewise:
    """From the old bytes and the operands' to the new."""
    if is_float(type):
        format = format_of(type)
        flushes = format is F32 and space == "global"

        def add(old: Array, term: Array) -> Array:
            old, term = (flush_bits(format, old), flush_bits(format, term)) if flushes else (old, term)
            total = format.round(format.widen(old) + format.widen(term))
            return flush_bits(format, total) if flushes else total

        bits, function = format.bits, add if operation == "add" else extremum(format, operation == "max")
    else:
        bits, function = storage(type), signed_as(type, _ON_INTEGERS[operation])
    return lambda *rows: function(*[x.view(bits).ravel() for x in rows]).view(np.uint8).reshape(rows[0].shape)


@decodes("atom red")
def _atomic(d: Decoding) -> Run:
    semantics = d.take("relaxed", "acquire", "release", "acq_rel") or "relaxed"
    order = order_of(semantics, d.take(*SCOPES), observes=d.opcode == "atom")
    d.ignore(*CACHE_HINTS, "noftz")
    count, type = vector_length(d), d.type()
    operation = d.need("add", "min", "max") if is_float(type) else d.need(*_ON_INTEGERS)
    returns, terms = d.opcode == "atom", 2 if operation == "cas" else 1
    place, *rest = d.expect(returns + 1 + terms, returns + 2 + terms)[returns:]
    scatter = scatterer(d, d.operands[0], type, count) if returns else None
    named_space, addresses_of = address(d, place, state_space(d))
    gathers, size = [gatherer(d, operand, type, count) for operand in rest[:terms]], count * width(type)
    updates = {space: _update(operation, type, space) for space in ("global", "shared")}

    def run(warp: Warp, mask: Mask) -> bool:
        block = warp.block
        space, addresses = resolve(named_space, addresses_of(warp, mask))
        if space == "shared":
            block.shared.touch(warp, "updated", addresses, size, lanes=warp.active(mask))
            block.counters.shared_request(warp.instruction, warp.active(mask), addresses, size)
        elif space == "global":
            block.counters.global_request(warp.instruction, addresses, size)
        else:
            raise SimulationError("undefined", f"an atomic operation is made on {space} memory")
        memory = block.shared if space == "shared" else block.memory
        operands = [gather(warp, mask) for gather in gathers]
        found = update_in_turn(memory.load, memory.store, addresses, updates[space], operands)
        if space == "global" and block.races:
            block.races.update(warp, warp.active(mask), addresses, size, order)
        if scatter is None:
            return False
        scatter(warp, found, mask)
        return warp.observe(addresses.tobytes() + found.tobytes())

    return run
