"""Parses a PTX module into functions, variables and statements. What the statements mean is for the decoders."""

from __future__ import annotations

import math
import os
import re
import struct
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

from treadle.ir import Span
from treadle.simulator.decoding import STRING, unquoted
from treadle.simulator.faults import SimulationError, Site

_NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT = re.compile(rf"({STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_REMARK = re.compile(r"^// treadle: (program|uniform \w+ \d+ \w+)( %\w+)?\r?$", re.MULTILINE)  # see `remarks.py`
_ITEM = re.compile(
    rf"""\s*(?:
      (?P<line>\.(?:loc|file|version|target|address_size)\b[^\n]*)
    | (?P<section>\.section[^{{]*\{{[^}}]*\}})
    | (?P<brace>[{{}}])
    | (?P<label>{_NAME})\s*:(?!:)
    | (?P<header>(?:\.(?:visible|extern|weak)\s+)*\.(?:entry|func)\b[^{{;]*)
    | (?P<statement>[^;]*);
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(rf"\.(entry|func)\s*(?:\(([^)]*)\))?\s*({_NAME})\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_STATEMENT = re.compile(rf"(?:@\s*(!?)\s*({_NAME})\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_TOKEN = re.compile(r"[][{}(),|]|[^][{}(),|\s][^][{}(),|]*")
_DECLARATOR = re.compile(rf"\s*({_NAME})\s*(?:<\s*(\d+)\s*>)?((?:\s*\[\s*\d*\s*\])*)\s*")
_DIRECTIVE = re.compile(r"\s*\.(\w+)(?:\s+(\d+))?")
_TYPE = re.compile(r"pred|[bsuf](?:8|16|32|64)|bf16|b?f16x2|f32x2|tf32|e[45]m[23](?:x2)?|e2m1(?:x2)?")
_SPACES = ("reg", "param", "local", "shared", "global", "const")


class Name(NamedTuple):
    """A register, variable or label, or with `name` empty a plain number."""

    name: str
    offset: int | float = 0
    negated: bool = False
    raw_bits: int = 0  # of a float written as 0f... or 0d...: its width, while `offset` holds its bits


class Group(NamedTuple):
    """Operands in "{", "[" or "(", or joined by "|"."""

    bracket: str
    items: tuple[Operand, ...]


Operand = Name | Group


@cache
def is_type(word: str) -> bool:
    return _TYPE.fullmatch(word) is not None


@cache
def width(type: str) -> int:
    """In bytes."""
    if type.endswith("x2") and type != "e2m1x2":
        return 2 * width(type[:-2])
    return 1 if type == "pred" or type[0] == "e" else int(type.lstrip("bsuft")) // 8


@dataclass(eq=False)
class Variable:
    """`count` registers named `name0`, `name1`, ..., or one register, or an array in memory."""

    name: str
    space: str
    type: str
    size: int  # in bytes; 0 if the launch decides
    alignment: int
    count: int | None = None
    initial: tuple[Name, ...] = ()


@dataclass(eq=False)
class Scope:
    parent: Scope | None
    variables: dict[str, Variable] = field(default_factory=dict)
    families: dict[str, Variable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)  # to the position of the next statement in its function
    branch_targets: dict[str, list[str]] = field(default_factory=dict)  # lists of labels, for `brx`

    def declare(self, variables: list[Variable]) -> None:
        for variable in variables:
            (self.variables if variable.count is None else self.families)[variable.name] = variable

    def find(self, name: str) -> Variable | None:
        if name in self.variables:
            return self.variables[name]
        for cut in range(len(name.rstrip("0123456789")), len(name)):
            family = self.families.get(name[:cut])
            if family is not None and int(name[cut:]) < (family.count or 0):
                return family
        return self.parent.find(name) if self.parent else None

    def label(self, name: str) -> int | None:
        if name in self.labels:
            return self.labels[name]
        return self.parent.label(name) if self.parent else None


class Statement(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: Name | None
    scope: Scope
    text: str
    line: int
    location: tuple[int, int, int] | None  # file number, line and column


@dataclass(eq=False)
class Function:
    name: str
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, int]  # such as reqntid: the product of each one's numbers
    scope: Scope
    statements: list[Statement] = field(default_factory=list)
    defined: bool = False


@dataclass
class Module:
    scope: Scope = field(default_factory=lambda: Scope(None))
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)  # of every scope, but for registers and parameters
    files: dict[int, str] = field(default_factory=dict)
    architecture: int = 90
    partial_lines: set[int] = field(default_factory=set)  # those that end in the comment "// partial"
    store_numbers: dict[int, int] = field(default_factory=dict)  # of the lines that end in "// store N"

    def span(self, statement: Statement) -> Span | None:
        if statement.location is None or statement.location[0] not in self.files or not statement.location[1]:
            return None
        file, line, column = statement.location
        return Span(self.files[file], line, column, column)


def parse(text: str) -> Module:
    parser, position, line = _Parser(), 0, 1
    _read_notes(text, parser.module)
    text = _REMARK.sub(lambda match: f"remark.{match[1].replace(' ', '.')} {match[2] or ''};", text)
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text.removeprefix("\ufeff")).rstrip()
    while position < len(text):
        item = _ITEM.match(text, position)
        start = item.start(item.lastgroup or 0) if item else len(text) - len(text[position:].lstrip())
        line += text.count("\n", position, start)
        try:
            if item is None or item.lastgroup is None:
                raise ValueError("a semicolon is missing")
            parser.take(item.lastgroup, item[item.lastgroup], line)
        except (ValueError, IndexError) as error:
            site = Site("this", None, text[start:].partition("\n")[0], line)
            raise SimulationError("unknown instruction", f"the PTX cannot be read: {error}", [site]) from None
        line += text.count("\n", start, item.end())
        position = item.end()
    return parser.module


def _as_written(statement: str) -> str:
    text = " ".join(statement.split())
    return text.replace("remark.", "// treadle: ").replace(".", " ") if text.startswith("remark.") else text


def _read_notes(text: str, module: Module) -> None:
    """The comments that the compiler puts after an access."""
    for number, line in enumerate(text.split("\n"), 1):
        match line.partition("// ")[2].split():
            case ["partial"]:
                module.partial_lines.add(number)
            case ["store", store] if store.isdecimal():
                module.store_numbers[number] = int(store)


class _Parser:
    def __init__(self) -> None:
        self.module = Module()
        self.scope = self.module.scope
        self.function: Function | None = None
        self.location: tuple[int, int, int] | None = None

    def take(self, kind: str, text: str, line: int) -> None:
        if kind == "line":
            self._line_directive(text)
        elif kind == "header":
            self.function, self.location = self._header(text), None
        elif kind == "section" or not text or text.startswith(".pragma"):
            pass
        elif text.startswith(".branchtargets") and self.scope.labels:  # the label before it names the list
            self.scope.branch_targets[self.scope.labels.popitem()[0]] = re.findall(_NAME, text)[1:]
        elif kind == "statement" and text.startswith("."):
            variables = _declaration(text)
            self.scope.declare(variables)
            self.module.variables += [variable for variable in variables if variable.space != "reg"]
        elif self.function is None:
            raise ValueError("it stands outside any function")
        elif kind == "label":
            self.scope.labels[text] = len(self.function.statements)
        elif text == "{":
            self.scope = self.function.scope if self.scope is self.module.scope else Scope(self.scope)
            self.function.defined, self.module.functions[self.function.name] = True, self.function
        elif text == "}":
            self.scope = self.scope.parent or self.scope
        elif parts := _STATEMENT.fullmatch(text):
            guard = Name(parts[2], negated=bool(parts[1])) if parts[2] else None
            operands = _operands(_TOKEN.findall(parts[4])[::-1], "")
            statement = Statement(parts[3], operands, guard, self.scope, _as_written(text), line, self.location)
            self.function.statements.append(statement)
        else:
            raise ValueError("it is neither an instruction nor a declaration")

    def _line_directive(self, text: str) -> None:
        if match := re.match(r"\.loc\s+(\d+)\s+(\d+)\s+(\d+)", text):
            self.location = int(match[1]), int(match[2]), int(match[3])
        elif match := re.match(rf"\.file\s+(\d+)\s+({STRING})", text):
            self.module.files[int(match[1])] = os.fsdecode(unquoted(match[2]))
        elif match := re.match(r"\.target\s+sm_(\d+)", text):
            self.module.architecture = int(match[1])

    def _header(self, text: str) -> Function:
        match = _HEADER.search(text)
        if match is None:
            raise ValueError("the function has no name")
        results, parameters = _declarations(match[2]), _declarations(match[4])
        directives = {
            name: math.prod(map(int, re.findall(r"\d+", numbers)))
            for name, numbers in re.findall(r"\.([a-z]+)([\d\s,]*)", match[5])
        }
        function = Function(match[3], match[1] == "entry", results, parameters, directives, Scope(self.module.scope))
        function.scope.declare(results + parameters)
        self.module.functions.setdefault(function.name, function)
        return function


def _declaration(text: str) -> list[Variable]:
    text, _, initial = text.partition("=")
    words: dict[str, int] = {}
    while match := _DIRECTIVE.match(text):
        # What follows `.ptr` is about the memory pointed to.
        if "ptr" not in words:
            words[match[1]] = int(match[2] or 0)
        text = text[match.end() :]
    spaces, types = [word for word in words if word in _SPACES], [word for word in words if is_type(word)]
    if (
        len(spaces) != 1
        or len(types) != 1
        or words.keys() - {*spaces, *types, "align", "ptr", "extern", "visible", "weak"}
    ):
        raise ValueError("the simulator does not know this kind of declaration")
    values = tuple(_atom(value) for value in re.findall(r"[^{},\s]+", initial))
    variables = []
    for declarator in text.split(","):
        parts = _DECLARATOR.fullmatch(declarator)
        if parts is None:
            raise ValueError(f"{declarator.strip()!r} is not a name")
        elements = math.prod(int(extent or len(values)) for extent in re.findall(r"\[\s*(\d*)", parts[3]))
        size, count = width(types[0]), int(parts[2]) if parts[2] else None
        variables.append(
            Variable(parts[1], spaces[0], types[0], size * elements, words.get("align", size), count, values)
        )
    return variables


def _operands(tokens: list[str], closer: str) -> tuple[Operand, ...]:
    """`tokens` is a stack, with the next on top."""
    items: list[Operand] = []
    joining = False
    while tokens and (token := tokens.pop()) != closer:
        if token in (",", "|"):
            joining = token == "|"
            continue
        item = Group(token, _operands(tokens, "}])"["{[(".index(token)])) if token in ("{", "[", "(") else _atom(token)
        items.append(Group("|", (items.pop(), item)) if joining else item)
    return tuple(items)


@lru_cache(maxsize=65536)
def _atom(token: str) -> Name:
    token = "".join(token.split())
    if token[0] in "0123456789-+.":
        return _number(token)
    if match := re.fullmatch(rf"(!?)({_NAME}(?:\.[xyzw])?)(?:\+?([-+].*))?", token):
        return Name(match[2], _number(match[3]).offset if match[3] else 0, bool(match[1]))
    raise ValueError(f"{token!r} is not an operand")


def _declarations(text: str | None) -> list[Variable]:
    """Of a list with commas."""
    return [_declaration(part)[0] for part in (text or "").split(",") if part.strip()]


def _number(token: str) -> Name:
    if match := re.fullmatch(r"(-?)0(?:[fF]([\da-fA-F]{8})|[dD]([\da-fA-F]{16}))", token):
        bits = 32 if match[2] else 64
        sign = 1 << (bits - 1) if match[1] else 0
        return Name("", int(match[2] or match[3], 16) ^ sign, raw_bits=bits)
    if re.fullmatch(r"[-+]?(\d*\.\d*|\d+(?=[eE]))([eE][-+]?\d+)?", token):
        return Name("", float(token))
    return Name("", int(token.rstrip("U"), 8 if re.fullmatch(r"[-+]?0\d+U?", token) else 0))


def literal_bits(literal: Name, type: str) -> int:
    """The bits of a number, as an operand or an initial value of `type`."""
    size, value = width(type), literal.offset
    if literal.raw_bits and literal.raw_bits != 8 * size:
        value = struct.unpack(
            "<f" if literal.raw_bits == 32 else "<d", int(value).to_bytes(literal.raw_bits // 8, "little")
        )[0]
    if isinstance(value, float) or (type in ("f32", "f64") and not literal.raw_bits):
        return int.from_bytes(struct.pack({2: "<e", 4: "<f", 8: "<d"}[size], value), "little")
    return int(bool(value)) if type == "pred" else value % 256**size
