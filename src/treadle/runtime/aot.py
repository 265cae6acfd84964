"""Compiling from types alone, with no arguments and no GPU.

Whoever compiles so may load the image and launch it as they would Triton's, and none of treadle's guards then runs.
So the kernel is portable: it assumes only what its signature promises.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import treadle.language as tl
from treadle.abi.contract import FEW_PROGRAMS, OWN_LAUNCHER, Grid
from treadle.runtime import interception, targets
from treadle.runtime.compiled import CompiledKernel, listened_to, variant
from treadle.runtime.errors import ArgumentError, shown_plainly
from treadle.runtime.launch.arguments import Constant, Descriptor, Group, Kind, Parameter, divisor_bounds, spelling_of
from treadle.runtime.launch.options import KNOWN, parse_options
from treadle.runtime.launch.type_names import type_spelled
from treadle.runtime.specialization import Specialization
from treadle.runtime.targets import GPUTarget

Path = tuple[int, ...]  # an argument's position, then the positions within tuples


class ASTSource:
    """A kernel with the type of each parameter, such as "*fp16", "i32" or "constexpr".

    `attrs` gives what divides the arguments, as in {(0,): [["tt.divisibility", 16]]}.
    """

    def __init__(
        self,
        fn: Any,
        signature: Mapping[str, Any],
        constexprs: Mapping[Any, object] | None = None,
        attrs: Mapping[Path, Any] | None = None,
    ) -> None:
        self.fn, self.name, self.signature, self.attrs = fn, fn.__name__, signature, attrs or {}
        self.constants: dict[Path, object] = {}
        for place, value in (constexprs or {}).items():
            self.constants[self._path_of(place) if isinstance(place, str) else place] = value

    def _path_of(self, name: str) -> Path:
        if name not in self.fn.arg_names:
            raise ArgumentError(f"{self.name} has no parameter `{name}`")
        return (self.fn.arg_names.index(name),)

    @staticmethod
    def of(fn: Any, kinds: Sequence[Kind]) -> ASTSource:
        constants = {(at,): kind.value for at, kind in enumerate(kinds) if isinstance(kind, Constant)}
        return ASTSource(fn, dict(zip(fn.arg_names, map(spelling_of, kinds), strict=True)), constants)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "constants": {}}  # they may be functions, and are in the IR by now

    def kind(self, parameter: Parameter) -> Kind:
        path = (parameter.num,)
        if parameter.name in self.signature or path in self.constants:
            return self._kind(self.signature.get(parameter.name, "constexpr"), path)
        if parameter.has_default:
            return Constant(parameter.default)
        raise ArgumentError(f"the signature of {self.name} lacks `{parameter.name}`")

    def _kind(self, spelling: Any, path: Path) -> Kind:
        if path in self.constants or spelling in ("constexpr", None):
            return Constant(self.constants.get(path))
        if isinstance(spelling, tuple):
            items = tuple(self._kind(item, (*path, at)) for at, item in enumerate(spelling))
            return Group(items, type(spelling))
        if spelling.startswith("tensordesc<"):
            element, _, rest = spelling.removeprefix("tensordesc<").partition("[")  # as in "tensordesc<fp16[64, 32]>"
            block_shape, _, _ = rest.partition("]")
            return Descriptor(self._type(element), tuple(map(int, block_shape.split(","))))
        return self._type(spelling)

    def _type(self, spelling: str) -> tl.dtype:
        if dtype := type_spelled(spelling):
            return dtype
        raise ArgumentError(f"the signature of {self.name} has the unknown type {spelling!r}")

    def leaf_paths(self) -> list[Path]:
        """For each parameter of the IR, the argument that it comes from."""

        def paths(kind: Kind, parameter: Parameter, path: Path) -> list[Path]:
            if isinstance(kind, Group):
                return [leaf for at, item in enumerate(kind.items) for leaf in paths(item, parameter, (*path, at))]
            return [path] * len(divisor_bounds(kind, parameter))

        return [
            path for parameter in self.fn.params for path in paths(self.kind(parameter), parameter, (parameter.num,))
        ]

    def divisors(self) -> list[int]:
        """What is promised to divide each parameter of the IR."""
        return [dict(self.attrs.get(path, ())).get("tt.divisibility", 1) for path in self.leaf_paths()]

    def compiled(self, specialization: Specialization) -> CompiledKernel:
        """What `compile` gives. A launch through treadle still gets the best variant for its arguments."""
        if specialization.target == "cpu":
            return self.likely_variant(specialization)
        kernel = self.portable_variant(specialization, largest_grid(specialization.target))
        if any(map(_has_descriptor, specialization.kinds)):
            kernel.asm.caveat = "takes a descriptor as its base, its extents and its strides, and not as a tensor map"
        return kernel

    def likely_variant(self, specialization: Specialization, grid: Grid | None = None) -> CompiledKernel:
        """The one that an ordinary launch through treadle will choose."""
        return variant(specialization, self, specialization.widths(self.divisors(), grid=grid))

    def portable_variant(self, specialization: Specialization, max_grid: Grid) -> CompiledKernel:
        """One that is right for any arguments of this signature, in any grid that is no larger than `max_grid`."""
        widths = specialization.variants_for(self.divisors()).for_any_launch(max_grid)
        return listened_to(specialization, self, widths, specialization.all_guards | {FEW_PROGRAMS, OWN_LAUNCHER})


class SourceForLaunches(ASTSource):
    """For a caller that compiles ahead of its launches through treadle, where a portable variant would never run."""

    def compiled(self, specialization: Specialization) -> CompiledKernel:
        return self.likely_variant(specialization)


def largest_grid(target: str) -> Grid:
    limit = targets.family_of(target).max_grid_yz
    return 2**31 - 1, limit, limit


def _has_descriptor(kind: Kind) -> bool:
    return any(map(_has_descriptor, kind.items)) if isinstance(kind, Group) else isinstance(kind, Descriptor)


@shown_plainly
@interception.compilation
def compile(
    src: ASTSource, target: GPUTarget | str | None = None, options: Mapping[str, Any] | None = None
) -> CompiledKernel:
    """Compile for `target`: by default the one that is named, or this machine's GPU, or else the CPU."""
    if not isinstance(src, ASTSource):
        raise ArgumentError("`compile` takes an ASTSource: treadle does not read Triton's IR")
    if target is None:
        target = targets.target_for(targets.default_device())
    name = targets.checked(target) if isinstance(target, str) else target.name
    # Triton skips the options that it does not know, and Inductor relies on that.
    known = {key: value for key, value in (options or {}).items() if key in KNOWN}
    specialization = src.fn.specialize(list(map(src.kind, src.fn.params)), parse_options(known), name)
    return src.compiled(specialization)
