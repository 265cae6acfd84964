"""What the interpreter reports, and programs that wait for each other."""

import mmap
import signal
import threading
import time

import numpy as np
import pytest
from snippets import kernel

import treadle
import treadle.language as tl
from treadle.errors import KernelFault


def fault(body, *arguments, grid=(1,), **options):
    with pytest.raises(KernelFault) as caught:
        kernel(["p", "n"], body)[grid](*arguments, **options)
    return caught.value.span.line - 2, caught.value.message


def test_an_access_outside_the_storage_is_reported_at_its_line():
    x = np.zeros(10, "f4")
    assert fault("i = tl.program_id(0) * 8 + tl.arange(0, 8)\ntl.store(p + i, 1, i < n)", x, 11, grid=(2,)) == (
        2,
        "this store is outside the storage of `p`: it would be element 10 of `p`, which has 10 "
        "(in program (1, 0, 0), at index [2] of the tile)",
    )
    assert x.tolist() == [1] * 8 + [0] * 2
    assert "element -2 of `p`" in fault("tl.store(p, tl.load(p - n))", x, 2)[1]
    assert "not aligned" in fault("tl.store((p.to(tl.pointer_type(tl.int8)) + n).to(p.dtype), 0)", x, 2)[1]


def test_an_offset_that_overflowed_is_pointed_out():
    body = "row = tl.arange(0, 4)\nstart = row * n\ntl.store(p + start + 1, 0, row != 1)"
    line, message = fault(body, np.zeros(4, "i1"), 2**30)
    assert line == 2 and "32-bit offset overflowed" in message


def test_a_tensor_of_more_than_2_to_the_32_elements():
    x = np.frombuffer(mmap.mmap(-1, 2**32 + 16, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)), "i1")
    kernel(["p", "n"], "tl.store(p + n.to(tl.int64) * 4 + 3, 7)")[(1,)](x, 2**30)
    assert (x[3], x[2**32 + 3]) == (0, 7)
    assert "overflowed" in fault("tl.store(p + n * 4 + 3, 7)", x, 2**30)[1]  # though it wraps to a valid address
    kernel(["p", "n"], "tl.store(p + (n * 4 + 5) % 8, 9)")[(1,)](x, 2**30)
    assert x[5] == 9


def test_one_access_may_span_arguments_and_follow_pointers_read_from_memory():
    a, b, out = np.array([1], "i4"), np.array([2], "i4"), np.zeros(2, "i4")
    table = np.array([a.ctypes.data, b.ctypes.data])
    store = "i = tl.arange(0, 2)\ntl.store(out + i, tl.load({}))"
    kernel(["a", "b", "out"], store.format("tl.where(i > 0, a, b)"))[(1,)](a, b, out)
    assert out.tolist() == [2, 1]
    kernel(["table", "out"], store.format("tl.load(table + i).to(out.dtype)"))[(1,)](table, out)
    assert out.tolist() == [1, 2]


def test_assertions_are_live_only_with_debug():
    body, x = "assert tl.arange(0, 4) < n, 'too far'", np.zeros(1, "i4")
    kernel(["p", "n"], body)[(1,)](x, 3)
    assert "`too far` failed (in program (0, 0, 0), at index [3]" in fault(body, x, 3, debug=True)[1]


def test_a_step_that_is_0_at_run_time_is_reported():
    assert "never ends" in fault("for i in range(0, 4, n): tl.store(p, i)", np.zeros(1, "i4"), 0)[1]
    assert "is not 0" in fault("for i in range(4, 0, n): tl.store(p, i)", np.zeros(1, "i4"), 0, debug=True)[1]


BARRIERS = """
    me = tl.program_id(0)
    for phase in range(3):
        value = tl.load(p + 1 + phase * 4 + (me + 1) % 4)
        tl.store(p + 1 + (phase + 1) * 4 + me + n * (me == 3) * (phase == 1), value + me)
        tl.atomic_add(p, 1)
        while tl.atomic_add(p, 0) < 4 * (phase + 1):
            pass
"""


def test_programs_may_wait_for_later_ones():
    x = np.zeros(17, "i4")
    kernel(["p", "n"], BARRIERS)[(4,)](x, 0)
    assert x[13:].tolist() == [3, 6, 5, 4]


def test_a_program_polls_for_the_store_of_a_later_one():
    body = """
        me = tl.program_id(0)
        if me == 0:
            tl.store(p + 3, tl.atomic_poll(p, 5, timeout_ns=1000))
            tl.atomic_poll(p + 1 + tl.arange(0, 2), 7)
            tl.store(p, tl.sum(tl.atomic_load(p + 1 + tl.arange(0, 2))))
        else:
            tl.atomic_store(p + me, 7)
    """
    x = np.array([0, 0, 0, 9], "i4")
    kernel(["p"], body)[(3,)](x)
    assert x.tolist() == [14, 7, 7, 0]


@pytest.mark.parametrize("first", ["while tl.atomic_add(p, 0) == 0: pass", "while tl.atomic_add(p, 0) >= 0: pass"])
def test_an_interrupt_ends_every_program(first, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    body = f"if tl.program_id(0) == 0:\n    {first}\nelse:\n    while tl.atomic_add(p, 1) >= 0: pass"
    x = np.zeros(1, "i4")

    def interrupt():
        while x[0] < 1000:
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt, daemon=True).start()
        kernel(["p"], body)[(2,)](x)
    reached = int(x[0])
    time.sleep(0.05)
    assert x[0] == reached


def test_a_fault_ends_the_programs_that_wait():
    assert "outside" in fault(BARRIERS, np.zeros(17, "i4"), 2**20, grid=(4,))[1]


@pytest.mark.parametrize("rows", [2, 16, 32, 128])
def test_a_rows_dot_does_not_depend_on_the_rows_around_it(rows):
    @treadle.jit
    def multiply(a, b, c, ROWS: tl.constexpr):
        m, n, k = tl.arange(0, ROWS), tl.arange(0, 16), tl.arange(0, 256)
        product = tl.dot(tl.load(a + m[:, None] * 256 + k), tl.load(b + k[:, None] * 16 + n))
        tl.store(c + m[:, None] * 16 + n, product)

    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in [(rows, 256), (256, 16)])
    alone, among_others = np.zeros((1, 16), np.float32), np.zeros((rows, 16), np.float32)
    multiply[(1,)](a[-1:], b, alone, 1)
    multiply[(1,)](a, b, among_others, rows)
    assert (among_others[-1] == alone[0]).all()
