"""Instructions that move data or multiply matrices. Each probe's arrays must come out the same, bit for bit.

Products take small whole numbers, so that the order of their sums, which the manual leaves open, does not matter.
"""

import itertools

import numpy as np
from lane_families import FLOATS, operand, size_of
from probes import Probe, recipe, vector

SHARED = 32768


def noise(size, seed=0):
    return np.random.SeedSequence(seed).generate_state(size // 4).view(np.uint8)


def small_numbers(type, size, seed=0):
    whole = (noise(size, seed)[: size // size_of(type)] % 7).astype(np.int8) - 3
    values = whole.astype(FLOATS.get(type) or f"i{size_of(type)}").view(np.uint8)
    # Bits that tf32 has no room for show whether operands are rounded or cut.
    return (values.view(np.uint32) | np.uint32(0x1FFF) * (whole != 0)).view(np.uint8) if type == "tf32" else values


def fill(size, threads):
    """Copy %x to shared memory, and make it visible to every proxy."""
    steps = range(0, size, 16 * threads)
    copy = "ld.global.v4.b32 {0}, [%rd0+{1}]; st.shared.v4.b32 [%r0+{1}], {0};"
    lines = [copy.format(vector(4, 4), at) for at in steps]
    return " ".join(
        ["mad.wide.u32 %rd0, %t, 16, %x; mad.lo.u32 %r0, %t, 16, %s;", *lines, "fence.proxy.async; bar.sync 0;"]
    )


def dump(size, threads, start=0):
    """Copy shared memory to %out."""
    copy = "ld.shared.v4.b32 {0}, [%r0+{1}]; st.global.v4.b32 [%rd0+{2}], {0};"
    lines = [copy.format(vector(4, 4), at, start + at) for at in range(0, size, 16 * threads)]
    return " ".join(["bar.sync 0; mad.wide.u32 %rd0, %t, 16, %out; mad.lo.u32 %r0, %t, 16, %s;", *lines, "bar.sync 0;"])


def move(verb, array, first, count, threads=32, bits=32, start=0):
    """Load or store `count` registers, each a row of one element for each thread."""
    prefix, size = "%rd" if bits == 64 else "%r", bits // 8
    pairs = [(f"{prefix}{first + at}", f"[%rd0+{start + at * threads * size}]") for at in range(count)]
    lines = [f"{verb}.global.b{bits} {', '.join(pair if verb == 'ld' else pair[::-1])};" for pair in pairs]
    return " ".join([f"mad.wide.u32 %rd0, %t, {size}, %{array};", *lines])


def wait(barrier, parity):
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 %p15, [{barrier}], {parity}; @!%p15 bra again; }}"


def mma_probes():
    kinds = [("f32", "f16", 8), ("f32", "f16", 16), ("f16", "f16", 16), ("f32", "bf16", 8), ("f32", "bf16", 16)]
    kinds += [("f32", "tf32", 4), ("f32", "tf32", 8), ("s32", "s8", 16), ("s32", "s8", 32), ("s32", "u8", 32)]
    kinds += [("f32", "e4m3", 32), ("f32", "e5m2", 32), ("f64", "f64", 4), ("f64", "f64", 8), ("f64", "f64", 16)]
    for m, total, type, k in [*((16, *kind) for kind in kinds), (8, "f64", "f64", 4), (8, "s32", "s8", 16)]:
        bits, prefix = (64, "%rd") if type == "f64" else (32, "%r")
        a, b, c = (
            count * 8 // 32 // bits for count in (m * k * size_of(type), 8 * k * size_of(type), m * 8 * size_of(total))
        )
        arrays = {
            "a": small_numbers(type, 2048, 1),
            "b": small_numbers(type, 2048, 2),
            "c": small_numbers(total, 2048, 3),
        }
        if type == "f64":  # whose roundings the manual does fix
            arrays = {name: noise(1024, at).view(np.int32) / 3.0 for at, name in enumerate(arrays)}
        fragments = [vector(first, count, prefix) for first, count in ((20, c), (4, a), (12, b), (20, c))]
        opcode = f"mma.sync.aligned.m{m}n8k{k}.row.col.{total}.{type}.{type}.{total}"
        loads = [move("ld", *row, bits=bits) for row in (("a", 4, a), ("b", 12, b), ("c", 20, c))]
        yield (
            opcode,
            Probe("\n".join([*loads, f"{opcode} {', '.join(fragments)};", move("st", "c", 20, c, bits=bits)]), arrays),
        )


def wgmma_probes():
    """Shared memory is all noise, so any descriptor that stays inside it names some matrix."""
    kinds = [
        ("f32", "f16"),
        ("f16", "f16"),
        ("f32", "bf16"),
        ("f32", "tf32"),
        ("f32", "e4m3"),
        ("f32", "e5m2"),
        ("s32", "s8"),
    ]
    for total, type in kinds:
        lines, start = (
            [fill(SHARED, 128), move("ld", "x", 8, 4, 128), "cvt.u64.u32 %rd1, %s; shr.u64 %rd1, %rd1, 4;"],
            0,
        )
        majors = ((0, 0), (1, 0), (0, 1), (1, 1)) if size_of(type) == 2 else ((0, 0),)
        for case, (mode, (a_major, b_major), in_registers) in enumerate(itertools.product(range(4), majors, (0, 1))):
            n = (128, 24, 64)[case % 3]
            count, fields = n * size_of(total) // 8, mode << 62 | 1024 // 16 << 32 | 3072 // 16 << 16
            # A start inside the swizzle's atom is how a kernel steps along K.
            a, b = fields + 2 * (mode in (1, 2) and not a_major), fields + 2048 // 16 + 4 * (mode == 1 and not b_major)
            extra = "" if total == "s32" else f", 1, {-1 if case % 5 == 0 else 1}"
            extra += f"{f', {a_major}' * (not in_registers)}, {b_major}" * (size_of(type) == 2)
            opcode = f"wgmma.mma_async.sync.aligned.m64n{n}k{32 // size_of(type)}.{total}.{type}.{type}"
            operands = f"{vector(64, count)}, {vector(8, 4) if in_registers else '%rd2'}, %rd3"
            lines += [
                f"add.u64 %rd2, %rd1, {a}; add.u64 %rd3, %rd1, {b}; wgmma.fence.sync.aligned;",
                f"{opcode} {operands}, 0{extra}; {opcode} {operands}, 1{extra};",
                "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
                # Adding zero makes the two zeros alike.
                *(f"add.rn.f32 %r{64 + at}, %r{64 + at}, 0f00000000;" for at in range(count * (total == "f32"))),
                *(f"add.rn.f16x2 %r{64 + at}, %r{64 + at}, %r63;" for at in range(count * (total == "f16"))),
                move("st", "out", 64, count, 128, start=start),
            ]
            start += count * 512
        arrays = {"x": small_numbers(type, SHARED), "out": np.zeros(start, np.uint8)}
        yield f"{total}.{type}", Probe("\n".join(["mov.b32 %r63, 0;", *lines]), arrays, 128, shared=SHARED)


def matrix_move_probes():
    rows = "mul.lo.u32 %r1, %t, 37; and.b32 %r1, %r1, 63; mad.lo.u32 %r1, %r1, 16, %s;"
    for count, transposed in itertools.product((1, 2, 4), ("", ".trans")):
        shape, registers = f"sync.aligned.m8n8.x{count}{transposed}.shared.b16", vector(8, count)
        arrays = {"x": noise(1024), "out": np.zeros(1024, np.uint8)}
        load = [fill(1024, 32), rows, f"ldmatrix.{shape} {registers}, [%r1];", move("st", "out", 8, count)]
        store = [
            fill(1024, 32),
            rows,
            move("ld", "x", 8, count),
            f"stmatrix.{shape} [%r1], {registers};",
            dump(1024, 32),
        ]
        yield f"ldmatrix.{shape}", Probe("\n".join(load), arrays)
        yield f"stmatrix.{shape}", Probe("\n".join(store), arrays)


def cp_async_probes():
    for size in (4, 8, 16):
        body = f"""{fill(1024, 32)}
            mad.lo.u32 %r1, %t, {size}, %s; mad.wide.u32 %rd1, %t, 32, %x; rem.u32 %r2, %t, {size + 1};
            cp.async.ca.shared.global [%r1], [%rd1+16], {size}, %r2; setp.lt.u32 %p1, %t, 9;
            cp.async.ca.shared.global [%r1+512], [%rd1], {size}, %p1;
            cp.async.wait_all; {dump(1024, 32)}"""
        yield f"{size} bytes", Probe(body, {"x": noise(1024), "out": np.zeros(1024, np.uint8)})


def tma_probes():
    huge = 2**31 - 1
    for element, extents, strides, box, swizzle, corner, offset in [
        (4, [99], [], [64], 0, [48], 0),
        (2, [100, 30], [208], [64, 16], 128, [56, 20], 0),
        (2, [100, 30], [208], [64, 16], 128, [-8, -3], 384),
        (2, [99, 30], [208], [32, 16], 64, [80, 2], 128),
        (1, [61, 9, 4], [64, 1024], [32, 8, 3], 32, [32, 4, 2], 0),
        (8, [5, 3, 3, 3], [48, 256, 1024], [6, 2, 2, 2], 0, [0, 2, 1, 0], 256),
        (4, [16, 3, 3, 2, 2], [64, 256, 1024, 4096], [16, 2, 4, 1, 2], 64, [0, 1, 0, 1, 0], 0),
        (2, [huge, huge, huge], [16, 512], [64, 1, 8], 128, [8, 5, 3], 0),
    ]:
        size, rank, at = int(np.prod(box)) * element, len(box), "{" + ", ".join(map(str, corner)) + "}"
        body = f"""{fill(4096, 32)} setp.eq.u32 %p0, %t, 0;
            @%p0 mbarrier.init.shared.b64 [%s+4096], 1; fence.proxy.async; bar.sync 0;
            @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+4096], {size};
            @%p0 cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes \
                [%s+{offset}], [%map0, {at}], [%s+4096];
            {wait("%s+4096", 0)} {dump(4096, 32)}"""
        arrays = {"x": noise(8192), "out": np.zeros(8192, np.uint8)}
        name, maps = (
            f"{extents} {box} {swizzle} at {corner}",
            [(recipe(base, element, extents, strides, box, swizzle),) for base in (0, 1)],
        )
        yield f"load {name}", Probe(body, arrays, shared=4104, maps=maps[0])
        body = f"""{fill(4096, 32)} setp.eq.u32 %p0, %t, 0;
            @%p0 cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%map0, {at}], [%s+{offset}];
            cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
        if min(corner) >= 0:
            yield f"store {name}", Probe(body, arrays, maps=maps[1])


def mbarrier_probes():
    """One thread takes a barrier through its phases, and tests both parities after each step."""
    steps = [
        "mbarrier.init.shared.b64 [%s], 3",
        "mbarrier.arrive.shared.b64 _, [%s]",
        "mbarrier.arrive.shared.b64 _, [%s], 2",
        "mbarrier.arrive.expect_tx.shared.b64 _, [%s], 64",
        "mbarrier.arrive.shared.b64 _, [%s], 2",
        "mbarrier.complete_tx.shared.b64 [%s], 48",
        "mbarrier.complete_tx.shared.b64 [%s], 16",
        "mbarrier.arrive_drop.shared.b64 _, [%s]",
        "mbarrier.expect_tx.shared.b64 [%s], 16",
        "mbarrier.complete_tx.shared.b64 [%s], 16",
        *["mbarrier.arrive.shared.b64 _, [%s]"] * 4,
    ]
    test = "mbarrier.test_wait.parity.shared.b64 %p1, [%s], {}; selp.b32 %r1, 1, 0, %p1; st.global.b32 [%out+{}], %r1;"
    lines = [f"{step}; {test.format(0, 8 * at)} {test.format(1, 8 * at + 4)}" for at, step in enumerate(steps)]
    yield "phases", Probe("\n".join(lines), {"out": np.zeros(2 * len(steps), np.uint32)}, threads=1)


def atomic_probes():
    kinds = [
        "add.u32",
        "add.u64",
        "min.s32",
        "max.u32",
        "min.s64",
        "inc.u32",
        "dec.u32",
        "and.b32",
        "or.b64",
        "xor.b32",
    ]
    kinds += ["exch.b32", "cas.b16", "cas.b64", "add.f32", "add.f64", "add.noftz.f16", "add.noftz.bf16x2"]
    for kind, space in itertools.product(kinds, ("global", "shared")):
        type = kind.rpartition(".")[2]
        bits, register = 8 * size_of(type), {2: "%h", 4: "%r", 8: "%rd"}[size_of(type)]
        x, y = (operand(type, position).copy() for position in (0, 1))
        if type.removesuffix("x2") in FLOATS:  # no NaN, and so no infinity
            for column in (x, y):
                halves = column.view(f"u{size_of(type.removesuffix('x2'))}")
                halves[(halves << 1 >> 8 * halves.itemsize - 5) == 31] = 0
        place, terms = "%rd0" if space == "global" else "%r0", f"{register}9, " * kind.startswith("cas")
        body = f"""{fill(4096, 256)} mad.wide.u32 %rd0, %t, 8, %x; mad.lo.u32 %r0, %t, 8, %s;
            mad.wide.u32 %rd1, %t, 8, %y;
            ld.global.b{bits} {register}9, [%rd1]; ld.global.b{bits} {register}10, [%rd1+2048];
            atom.{space}.{kind} {register}8, [{place}], {terms}{register}{10 if terms else 9};
            st.global.b{bits} [%rd1], {register}8; {dump(4096, 256)}"""
        yield f"{space}.{kind}", Probe(body, {"x": x, "y": y, "out": np.zeros(4096, np.uint8)}, 256)


FAMILIES = {
    "mma": mma_probes,
    "wgmma": wgmma_probes,
    "ldmatrix and stmatrix": matrix_move_probes,
    "cp.async": cp_async_probes,
    "tensor copies": tma_probes,
    "mbarrier": mbarrier_probes,
    "atomics": atomic_probes,
}
