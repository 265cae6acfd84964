"""The IR reads back from its text at every level, and the verifier sees each kind of damage."""

import pytest
from building import Built, normal
from yardstick_cases import kernels

from treadle.ir import Level, format_function, verify
from treadle.ir.parser import ParseError, parse_function
from treadle.ir.verifier import InvalidIR


def attention():
    half, single = normal(8), normal(8, dtype="float32")
    return Built(kernels.attention, *[half] * 4, single, 256, 1, D=64, CAUSAL=True, BM=64, BN=64)


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_the_dump_after_every_pass_reads_back_whole(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_DUMP", str(tmp_path))
    attention().binary(target)
    levels = set()
    for path in tmp_path.rglob("*.ir"):
        function = parse_function(path.read_text())
        verify(function)
        assert format_function(function) == path.read_text(), path.name
        levels.add(function.level)
    assert levels == set(Level)
    assert any("stage 0\n  cluster" in path.read_text() for path in tmp_path.rglob("*loops.txt"))


def test_source_positions_and_odd_text_survive():
    text = "kernel 'größe {\\n'(%x.0: f32) {level='tile'}\n"
    text += "  print %x.0 {prefix='a } = \\udcff, \"b', hex=False, threads=1}\n  yield\n"
    assert format_function(parse_function(text)) == text
    source = attention().source
    twin = parse_function(format_function(source, spans=True))
    assert [op.span for op in twin.walk()] == [op.span for op in source.walk()] and twin.span == source.span


@pytest.mark.parametrize("line", ["add %9", "%1: i33 = const", "yield {a=__import__('os')}", "yield {a=1 + 1}", "= ="])
def test_the_parser_refuses_what_is_no_ir(line):
    with pytest.raises(ParseError):
        parse_function(f"kernel 'k'()\n  {line}\n  yield")


def first(function, opcode):
    return next(op for op in function.walk() if op.opcode == opcode)


DAMAGE = {
    "lacks the attribute `ring`": lambda f: first(f, "ring_wait").attrs.pop("ring"),
    "lacks the attribute `dot`": lambda f: first(f, "dot_start").attrs.pop("dot"),
    "cannot have the attribute `depth`": lambda f: first(f, "ring_push").attrs.update(depth=3),
    "which is no": lambda f: first(f, "ring_push").attrs.update(slot="swizzled"),
    "cannot have the layout": lambda f: setattr(first(f, "dot_start").result, "layout", "mma"),
    "does not exist at the level": lambda f: setattr(f, "level", Level.LAID_OUT),
    "is not defined there": lambda f: first(f, "for").blocks[0].ops.insert(0, first(f, "dot_start")),
    "must end in its only yield": lambda f: first(f, "for").blocks[0].ops.pop(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_the_verifier_sees_damage_to_a_scheduled_kernel(message):
    function = attention().scheduled(depth=3, producer=True, tma=True).function
    verify(function)
    DAMAGE[message](function)
    with pytest.raises(InvalidIR, match=message):
        verify(function)
