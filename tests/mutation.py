"""Mutates valid kernels at random. Each mutant must build and run, or give an error at a line of its own.

python tests/mutation.py COUNT   runs a long sweep.
"""

import ast
import copy
import random
import sys
import warnings
from pathlib import Path

import numpy as np
from snippets import define

import treadle.language as tl
from treadle import ir
from treadle.abi.options import Options
from treadle.errors import SourceError
from treadle.frontend import build_function
from treadle.interpreter import interpret
from treadle.support.regions import Region

EXTRA = """
@jit
def pick(a, b):
    if a > b:
        return a
    return b

@jit
def waiting(x, N):
    count, total = 0, 0.0
    while count < N and tl.load(x, volatile=True) == 0:
        count += 1
        total = total + count if count % 2 else total
    tl.store(x, total)

@jit
def assorted(x, out, N, BM: tl.constexpr):
    i = tl.arange(0, BM)
    if tl.program_id(0) > N:
        return
    window = tl.make_block_ptr(x, (N, N), (N, 1), (0, 0), (BM, BM), (1, 0))
    described = tl.make_tensor_descriptor(x, [N, N], [N, 1], [BM, BM])
    pair = (tl.load(window, boundary_check=(0, 1)), 0)
    for k in tl.static_range(2):
        window = tl.advance(window, (k, BM))
        pair = (pair[0] + described.load([k, 0]), pair[1] + 1 if N > k else 0)
    top = tl.topk(tl.reduce(pair[0], 0, pick), 4)
    noise = libdevice.tanh(tl.rand(N, i, 2)) + tl.histogram(i % 4, BM)
    tl.atomic_max(out.to(tl.pointer_type(tl.float32)) + i, tl.gather(noise, i // 2, 0), i < N, "relaxed")
    tl.store(out + tl.arange(0, 8), tl.interleave(top, tl.cumsum(top)), cache_modifier=".cg")
"""
YARDSTICK = (Path(__file__).parents[1] / "benchmarks/yardstick/kernels.py").read_text()
TREE = ast.parse(YARDSTICK.replace("triton.jit", "jit") + EXTRA)
FUNCTIONS = {node.name: node for node in TREE.body if isinstance(node, ast.FunctionDef)}
HELPERS = {"tile_position": "matmul", "attend": "attention", "pick": "assorted"}  # and a kernel that calls each
SUBJECTS = [name for name in FUNCTIONS if name != "matmul_descriptors"]
ODDITIES = [
    ast.parse(text, mode="eval").body
    for text in "None;True;0;-1;3;2**31;2**70;0.5;1e999;'text';();(1, 2);[None];...;1j;b'';tl;tl.int1;tl.float8e5;"  # noqa: SIM905
    "tl.float64;tl.uint8;tl.void;tl.pi32_t;tl.load;pick;range(2);tl.arange(0, 1);tl.zeros((2, 4), tl.bfloat16);"
    "tl.program_id(2) > 0;tl.full((16,), 1, tl.float8e4nv);tl.full((16, 16), 1, tl.int1);lambda: 0;{}".split(";")
]
OPERATIONS = [name for name in tl.__all__ if getattr(getattr(tl, name), "is_operation", False) and "print" not in name]
OPERATORS = [kind() for kind in ast.operator.__subclasses__()]
# Python's own words for a fault in code that was handed something it did not check.
INTERNAL = ("AttributeError", "KeyError", "IndexError", "AssertionError", "StopIteration", "UnboundLocalError")


def mutate(function, rng):
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    expressions = [
        node for node in nodes if isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
    ]
    expressions = [node for node in expressions if not isinstance(node, ast.Slice)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    kind = rng.choice(["odd", "borrow", "borrow", "operator", "operation", "operation", "drop", "move", "rename"])
    if kind in ("odd", "borrow"):
        old, new = rng.choice(expressions), copy.deepcopy(rng.choice(ODDITIES if kind == "odd" else expressions))
        old.__class__, old.__dict__ = new.__class__, new.__dict__
    elif kind == "operator" and (binary := [node for node in nodes if isinstance(node, ast.BinOp | ast.AugAssign)]):
        rng.choice(binary).op = rng.choice(OPERATORS)
    elif kind == "operation" and calls:
        call = rng.choice(calls)
        call.func = ast.parse(f"tl.{rng.choice(OPERATIONS)}", mode="eval").body
        call.args += copy.deepcopy(rng.sample(expressions + ODDITIES, rng.choice([0, 0, 1, 2])))
    elif kind == "drop" and (full := [call for call in calls if call.args]):
        arguments = rng.choice(full).args
        arguments.pop(rng.randrange(len(arguments)))
    elif kind == "move":
        body = rng.choice([node.body for node in [function, *nodes] if isinstance(getattr(node, "body", None), list)])
        statement = rng.choice([node for node in nodes if isinstance(node, ast.stmt)])
        body.insert(rng.randrange(len(body) + 1), copy.deepcopy(statement))
    elif stored := [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]:
        rng.choice(stored).id = rng.choice([node.id for node in stored] + [arg.arg for arg in function.args.args])


def argument(name, annotation):
    if annotation is tl.constexpr:
        return 16
    if name in ("scale", "eps"):
        return tl.float32
    if name in ("M", "N", "K", "S", "sam", "sak", "sbk", "sbn", "scm", "scn"):
        return tl.int32
    return tl.pointer_type(tl.int32 if name == "packed" else tl.float32 if name in ("lse", "delta") else tl.float16)


def run(function):
    memory = np.zeros(1 << 16, "u1")
    values = [memory.ctypes.data if parameter.dtype.pointee else 16 for parameter in function.params]
    interpret(function, (1,), values, [Region("memory", memory.ctypes.data, memory.nbytes)])


def is_bounded(function):
    """Whether the mutant ends soon: it has no `while`, and no `for` beside a large integer."""
    opcodes = {op.opcode for op in function.walk()}
    integers = [op.attrs["value"] for op in function.walk() if op.opcode == "const" and op.result.dtype.is_integer]
    return "while" not in opcodes and ("for" not in opcodes or max(map(abs, integers), default=0) < 2**12)


def try_mutant(seed):
    """Whether the mutant was "refused", "built" or "ran". Anything else is an exception."""
    rng = random.Random(seed)
    name = rng.choice([*SUBJECTS, *["assorted"] * 5])
    mutant = copy.deepcopy(FUNCTIONS[name])
    for _ in range(rng.choice([1, 1, 2])):
        mutate(mutant, rng)
    used = {each: FUNCTIONS[each] for each in (*HELPERS, HELPERS.get(name, name))} | {name: mutant}
    text = "\n".join(map(ast.unparse, used.values()))
    try:
        with warnings.catch_warnings(action="ignore"):
            source = define(text)[HELPERS.get(name, name)]
            arguments = {name: argument(name, p.annotation) for name, p in source.signature.parameters.items()}
            function = build_function(source, arguments, Options(debug=True))
        ir.verify(function)
        if not is_bounded(function):
            return "built"
        run(function)
    except SyntaxError:
        return "refused"
    except SourceError as error:
        outermost = error.span
        while outermost.caller:
            outermost = outermost.caller
        assert outermost.file == source.file and not error.message.startswith(INTERNAL), str(error)
        return "refused"
    return "ran"


if __name__ == "__main__":
    outcomes = {}
    for seed in range(int(sys.argv[1])):
        try:
            outcome = try_mutant(seed)
        except Exception as error:
            outcome = "FAULT"
            print(f"seed {seed}: {type(error).__name__}: {error}")
        outcomes[outcome] = outcomes.get(outcome, 0) + 1
    print(outcomes)
