"""Saves one launch as a plain Triton program, with its inputs in a file beside it."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import treadle
import treadle.language as tl
from treadle.compare import copies, standalone
from treadle.compare.records import NO_REPLAY
from treadle.compare.trial import Trial, gist
from treadle.compat.beside import launching, loading, tensors
from treadle.runtime.launch import accesses
from treadle.runtime.launch.arguments import Constant, Descriptor, Group, Kind, Leaf
from treadle.runtime.launch.arrays import Array

MAX_SAVED_BYTES = 64 << 20

_SCRIPT = '''\
"""Replays one launch of {name}. It runs under Triton, and under `treadle run` or `treadle compare`."""

# {finding}
# Found on {device}, by treadle {version} and Triton {triton}.

{imports}


{definitions}


device = "cuda" if torch.cuda.is_available() else "cpu"
saved = torch.load(pathlib.Path(__file__).with_suffix(".pt"), weights_only=True)
triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.uint8, device=device))


def storage(number, size, skew, dtype):
    """Bytes that start `skew` past an aligned address. Those that were too many to save are made up."""
    memory = torch.zeros(skew + size, dtype=torch.uint8, device=device)[skew:]
    if number in saved:
        memory.copy_(saved[number])
    elif dtype.is_floating_point:
        values = pointer(memory, 0, dtype)
        values.copy_(torch.randn(values.shape, device=device))
    return memory


def pointer(memory, offset, dtype):
    count = (len(memory) - offset) // dtype.itemsize
    return memory[offset : offset + count * dtype.itemsize].view(dtype)


torch.manual_seed(0)
storages = [
{storages}
]
arguments = dict(
{arguments}
)
{kernel}[{grid}]({passed})
for name, output in {outputs}:
    print(name, output)
'''
_OWN_NAMES = ("device", "saved", "storage", "pointer", "storages", "arguments", "name", "output", "pathlib")


def save(folder: Path, trial: Trial, finding: str) -> str:
    """Gives the script's path, or NO_REPLAY and why there is none."""
    if accesses.accessed_indirectly(trial.function, *accesses.READS):
        return f"{NO_REPLAY}it reads at addresses that mean nothing in another process"
    path = folder / f"{trial.call.source.__name__[:100]}-{secrets.token_hex(3)}.py"
    try:
        with loading.inside():
            writer = _Writer(trial)
            text = writer.script(finding)
        tensors.torch().save(writer.inputs(), path.with_suffix(".pt"))
        path.write_text(text, "utf-8")
    except Exception as error:  # the finding counts all the same
        return NO_REPLAY + (str(error) if isinstance(error, treadle.TreadleError) else gist(error))
    return str(path)


class _Writer:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.call = trial, trial.call
        self.module = standalone.Module(_OWN_NAMES)
        self.storages = copies.storages_of(self.call.leaves)

    def inputs(self) -> dict[int, Any]:
        """As they were before the launch. Integers come first, since made-up indices would lead anywhere."""
        before = {copy.storage.start: copy.before for copy in self.trial.copies.all}
        room, saved = MAX_SAVED_BYTES, {}
        for storage in sorted(self.storages, key=lambda one: (_first(one).dtype.is_floating(), one.end - one.start)):
            if storage.end - storage.start <= room:
                room -= storage.end - storage.start
                memory = before[storage.start] if storage.start in before else storage.memory()
                saved[self.storages.index(storage)] = memory.cpu().clone()
        return saved

    def script(self, finding: str) -> str:
        call, module = self.call, self.module
        kernel = module.kernel(call.source, *launching.declarations(call))
        leaves = enumerate(call.leaves)
        values = {name: self._value(kind, leaves) for name, kind in zip(call.source.arg_names, call.kinds, strict=True)}
        values = {name: module.spell(value) for name, value in call.tritons_options.items()} | values
        outputs = [at for at in sorted(self.trial.copies.written) if isinstance(call.leaves[at], Array)]
        pairs = [f"({call.leaf_names[at]!r}, {self._pointer(at, call.leaves[at], is_typed=False)})" for at in outputs]
        module.imports.add("import pathlib")
        return _SCRIPT.format(
            name=kernel,
            finding=" ".join(finding.split()),
            device=call.device.name if call.device else "the CPU",
            version=treadle.__version__,
            triton=loading.load(interpreted=call.device is None).__version__,
            imports="\n".join(sorted(module.imports, key=lambda line: (line.startswith("from"), line))),
            definitions="\n\n\n".join(module.definitions),
            storages="\n".join(f"    {self._storage(number)}," for number in range(len(self.storages))),
            arguments="\n".join(f"    {name}={value}," for name, value in values.items()),
            kernel=kernel,
            grid=self.trial.grid,
            passed=self._passed(),
            outputs=f"[{', '.join(pairs)}]",
        )

    def _passed(self) -> str:
        """Python takes no keyword for a starred parameter, nor for those before it."""
        parameters = list(self.call.source.signature.parameters.values())
        if all(one.kind is one.POSITIONAL_OR_KEYWORD for one in parameters):
            return "**arguments"
        positional = [one for one in parameters if one.kind is not one.KEYWORD_ONLY]
        stars = ["*" if one.kind is one.VAR_POSITIONAL else "" for one in positional]
        taken = [f"{star}arguments.pop({one.name!r})" for star, one in zip(stars, positional, strict=True)]
        return ", ".join([*taken, "**arguments"])

    def _storage(self, number: int) -> str:
        storage = self.storages[number]
        skew = storage.start % 64  # torch aligns to that on every device
        return f"storage({number}, {storage.end - storage.start}, {skew}, {_torch_type(_first(storage).dtype)})"

    def _value(self, kind: Kind, leaves: Iterator[tuple[int, Leaf]]) -> str:
        if isinstance(kind, Constant):
            return self.module.spell(kind.value)
        if isinstance(kind, Group):
            return self.module.spell_tuple(kind.named, [self._value(item, leaves) for item in kind.items])
        if isinstance(kind, Descriptor):
            self.module.imports.add("from triton.tools.tensor_descriptor import TensorDescriptor")
            base = self._pointer(*next(leaves))
            shape = [next(leaves)[1] for _ in kind.block_shape]
            strides = [next(leaves)[1] for _ in kind.block_shape[:-1]]
            return f"TensorDescriptor({base}, {shape}, {[*strides, 1]}, {list(kind.block_shape)}, {kind.padding!r})"
        at, leaf = next(leaves)
        if isinstance(leaf, Array):
            return self._pointer(at, leaf)
        return self.module.spell(bool(leaf) if kind == tl.int1 else leaf)

    def _pointer(self, at: int, array: Any, is_typed: bool = True) -> str:
        dtype = _torch_type(array.dtype)
        if not array.address:
            return f"torch.empty(0, dtype={dtype}, device=device)"
        for number, storage in enumerate(self.storages):
            if at in storage.arrays:
                tensor = f"pointer(storages[{number}], {array.address - storage.start}, {dtype})"
                is_plain = tensors.torch_type(array.dtype) or not is_typed
                return tensor if is_plain else f"triton.reinterpret({tensor}, {array.dtype!r})"
        raise treadle.TreadleError(f"the size of `{self.call.leaf_names[at]}` is not known")


def _first(storage: copies.Storage) -> Array:
    return next(iter(storage.arrays.values()))


def _torch_type(dtype: tl.dtype) -> str:
    return str(tensors.torch_type(dtype) or "torch.uint8")
