"""Reads an access as a box in a strided array: `base + sum(index * stride)`, cut by bounds on each index."""

from __future__ import annotations

from treadle.abi.binary import Formula
from treadle.analysis.index_reader import UNBOUNDED, IndexReader, NotABox
from treadle.analysis.polynomial import Atom, Polynomial
from treadle.analysis.trips import max_trips
from treadle.analysis.unobserved import AxisFlow
from treadle.ir import Block, Op, Value
from treadle.ir.box import Box
from treadle.ir.types import i64


class AffineAnalysis:
    def __init__(self, body: Block) -> None:
        self.params, self.axis_flow = body.args, AxisFlow(body)
        self.order = {value: index for index, value in enumerate(body.args)}
        self.loops: dict[Value, Op] = {}  # by their counters
        for op in body.walk():
            for value in (*(arg for block in op.blocks for arg in block.args), *op.results):
                self.order[value] = len(self.order)
            if op.opcode == "for":
                self.loops[op.blocks[0].args[0]] = op

    def of_scalar(self, atom: Atom) -> tuple[int, int]:
        value = atom.value
        assert value is not None
        if op := value.made_by("program_id", "num_programs"):
            return 0, 2**31 - 1 if op.attrs["axis"] == 0 else 2**16 - 1
        if value in self.loops and (trips := max_trips(self.loops[value])):
            return 0, trips - 1
        return (i64 if value.dtype.bits == 64 else value.dtype).limits  # as the kernel's test reads it

    def box(self, access: Op, inner_axis: int, granule_bytes: int) -> Box:
        """The box of a load or store, whose innermost coordinate must be a multiple of `granule_bytes`."""
        pointer, mask = access.operands[:2]
        reader = IndexReader(self, pointer.shape)
        base, offset = reader.address(pointer, reader.point)
        if base not in self.params:
            raise NotABox("its pointer is not one of the kernel's arguments plus an offset")
        rank, size = len(pointer.shape), access.operands[2].dtype.bytes
        linear = offset.linear(rank)
        if linear is None:
            raise NotABox("its address is not linear in the tile's indices")
        rest, slopes = linear
        axes = [inner_axis, *(axis for axis in reversed(range(rank)) if axis != inner_axis and pointer.shape[axis] > 1)]
        if slopes[inner_axis].constant != 1:
            raise NotABox("no axis has a stride of 1")
        if any(not slopes[axis] or self.fixed(slopes[axis]) != slopes[axis] for axis in axes):
            raise NotABox("a stride is not a product of the kernel's arguments")
        margins = reader.margins(mask, reader.point) + self._unobserved(access, reader)
        starts, extents = reader.cuts(margins, axes, access.opcode == "load")
        for axis, start in starts.items():
            rest -= start * slopes[axis]
        for axis in reversed(axes):  # the axes that no mask cuts absorb what they can of the offset
            if axis not in starts:
                starts[axis], rest = rest.divide(slopes[axis])
                reader.require_between(starts[axis] + reader.point[axis], 0, UNBOUNDED - 1)
        granule = granule_bytes // size
        coordinates = [starts[axis] for axis in axes]
        sizes = [extents.get(axis, Polynomial.of(UNBOUNDED)) for axis in axes]
        strides = [slopes[axis] * size for axis in axes[1:]]
        if rest:
            reader.require_between(rest, 0, (UNBOUNDED - 1) * granule)
            coordinates.append(rest)
            sizes.append(Polynomial.of(UNBOUNDED))
            strides.append(Polynomial.of(granule_bytes))
        return Box(
            self.params.index(base), tuple(axes), tuple(map(self._formula, sizes)), tuple(map(self._formula, strides)),
            tuple(coordinates), granule, reader.conditions(),
        )  # fmt: skip

    def _unobserved(self, load: Op, reader: IndexReader) -> list[Polynomial]:
        """Take from `reader` the conditions that only fail for elements that no store writes. They serve as masks.

        Safe because each store's mask is read under conditions that stay, and that the kernel goes on testing. A mask
        on wrapped rows equals the condition only where that holds, and so says nothing of where it fails.
        """
        taken = []
        for axis, extent in enumerate(reader.shape if load.opcode == "load" else ()):
            sinks = self.axis_flow.sinks(load.result, axis) if extent > 1 else None
            if sinks is None:
                continue
            varying = {v for loop in sinks.loops for op in loop.walk() for b in op.blocks for v in b.args}
            varying.update(value for loop in sinks.loops for op in loop.walk() for value in op.results)
            steady = [c for c in reader.required if varying.isdisjoint(atom.value for atom in c.atoms)]
            staying = {condition for condition in steady if not reader.required[condition]}
            masks = [reader.margins_along(axis, store, own, staying) for store, own in sinks.stores]
            for condition in steady:
                if condition not in staying and all(condition in margins for margins in masks):
                    del reader.required[condition]
                    taken.append(condition)
        return taken

    def fixed(self, polynomial: Polynomial) -> Polynomial:
        """The terms that are the same for a whole launch."""
        return polynomial.where(lambda atom: 0 <= atom.order < len(self.params))

    def _formula(self, polynomial: Polynomial) -> Formula:
        return tuple((factor, tuple(atom.order for atom in monomial)) for monomial, factor in polynomial.terms)
