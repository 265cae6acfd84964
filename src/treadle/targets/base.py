"""What the compiler's driver needs of a target: instructions, their order, and an assembler."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import Protocol

from treadle.abi.binary import Code
from treadle.abi.options import Options
from treadle.abi.plan import Registers
from treadle.hardware.machine import Machine
from treadle.lower.context import Scheduled

__all__ = ["Module", "Scheduled", "Target"]


class Module(Protocol):
    """A kernel that is lowered, and can be assembled more than once."""

    def assemble(self, registers: Registers) -> Code: ...


class Target(ABC):
    reserved_names: tuple[str, ...] = ()  # patterns of the names that an entry cannot have

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def configured(self, options: Options) -> Target:
        """The target for one compilation, whose machine may depend on the options."""
        return self

    def entry_name(self, name: str) -> str:
        """A kernel's name, as the assembler takes it."""
        name = re.sub(r"^_$|[^A-Za-z0-9_]", lambda found: f"u{ord(found[0]):x}", name)
        if not name or name[0].isdigit():  # the `repr` of `jit` can give any text
            return f"kernel_{name}"
        if re.fullmatch("|".join(self.reserved_names), name):
            return f"{name}_kernel"
        return name

    @abstractmethod
    def lower(self, kernel: Scheduled) -> Module: ...
