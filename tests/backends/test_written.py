"""Kernels that users write."""

import numpy as np
import pytest
from targets import normal

import treadle
from treadle import InputError, IRError, RaceError, ops
from treadle.ir import DType, Op, below, ceil_div


@treadle.kernel
def row_sums(k, x, threads=128):
    rows, length = x.shape
    y, total = k.output(x.dtype, [rows]), k.local(x.dtype, [1], "total")
    row, thread = k.group(rows), k.thread(threads)
    with k.when(below(thread, 1)):
        k.store(total[0], 0)
    with k.loop(ceil_div(length, threads)) as step, k.when(below(step * threads + thread, length)):
        k.atomic_add(total[0], k.load(x[row, step * threads + thread]))
    with k.when(below(thread, 1)):
        k.store(y[row], k.load(total[0]))
    return y


@treadle.kernel
def histogram(k, x, bins):
    counts = k.output(DType.INT32, [bins])
    i = k.group(ceil_div(x.shape[0], 64)) * 64 + k.thread(64)
    with k.when(below(i, x.shape[0])):
        k.atomic_add(counts[k.index(k.load(x[i]), bins)], 1)
    return counts


def test_zero_then_atomic_add_gets_its_barriers(device):
    compiled = device.jit(lambda x: row_sums(x + 1) * 2)
    assert compiled(np.zeros((4, 1000), np.float32)).tolist() == [2000] * 4


def test_it_is_refused_without_them():
    compiled = treadle.jit(row_sums, pipeline={"remove": ["barriers"]})
    with pytest.raises(RaceError, match=r"local buffer 'total' in kernel \d \(row_sums\)"):
        compiled(normal(4, 1000))


def test_operands_may_be_views_and_extents_symbolic(target):
    compiled = target.jit(lambda x: row_sums(x.T[::-1], threads=64), dynamic=True)
    for shape in [(70, 3), (1, 1), (0, 2), (2, 0)]:
        target.check(lambda x: x.sum(0)[::-1], normal(*shape), compiled=compiled)


def test_outputs_start_as_zeros_on_every_call(device):
    compiled, x = device.jit(lambda x: histogram(x, bins=9) + 1), np.arange(200) ** 2 % 7
    for _ in range(2):
        np.testing.assert_array_equal(compiled(x), np.bincount(x, minlength=9) + 1)
    with pytest.raises(InputError, match="out of range for an axis of length 9"):
        compiled(x + 5)


def test_two_calls_give_distinct_outputs(device):
    x = np.ones((2, 5), np.float32)
    a, b, c = device.jit(lambda x: (row_sums(x), row_sums(x), row_sums(x * 2)))(x)
    a += 1
    assert (a.tolist(), b.tolist(), c.tolist()) == ([6, 6], [5, 5], [10, 10])


def test_several_outputs_and_one_array_twice(device):
    @treadle.kernel
    def both(k, a, b):
        total, place = k.output(a.dtype, a.shape), k.output(DType.INT64, a.shape)
        i = k.group(a.shape[0])
        k.store(total[i], k.load(a[i]) + k.load(b[i]))
        k.store(place[i], i)
        return total, place

    x = normal(5)
    np.testing.assert_array_equal(device.jit(lambda x: both(x, x))(x), [x + x, range(5)])
    np.testing.assert_array_equal(device.jit(lambda x: both(x, x)[1])(x), range(5))


@pytest.mark.parametrize("shift", [(1, 0), (0, -1)], ids=["load", "store"])
def test_an_access_outside_a_buffer_fails_the_call(device, shift):
    @treadle.kernel
    def careless(k, x):
        y, i = k.output(x.dtype, x.shape), k.thread(x.shape[0])
        k.store(y[i + shift[1]], k.load(x[i + shift[0]]))
        return y

    with pytest.raises(InputError, match="out of range for an axis of length 6"):
        device.jit(careless)(normal(6))


def test_it_is_cached_by_what_it_builds():
    x = normal(2, 9)
    keys = [treadle.jit(lambda x, n: row_sums(x, threads=n)).lower(x, n).key for n in (32, 64, 32)]
    assert keys[0] == keys[2] != keys[1]
    assert None not in keys


def test_it_runs_outside_jit_and_follows_its_globals():
    @treadle.kernel
    def constant(k, x):
        y = k.output(x.dtype, ())
        k.store(y[()], number)
        return y

    compiled = treadle.jit(lambda x: constant(x))
    for number in (3, 4):
        assert compiled(normal(2)) == constant(normal(2)) == number


def test_a_negative_extent_runs_nothing_and_holds_nothing(device):
    @treadle.kernel
    def windows(k, x):
        count = k.output(np.int32, np.int64(1))
        k.group(x.shape[0] - 2), k.group(x.shape[1] - 2)
        k.atomic_add(count[0], 1)
        return count

    compiled = device.jit(windows, dynamic=True)
    assert [compiled(normal(*shape))[0] for shape in [(4, 5), (1, 0), (1, 5)]] == [6, 0, 0]
    shorter = treadle.kernel(lambda k, x: k.output(x.dtype, [x.shape[0] - 2]))
    with pytest.raises(IRError, match="negative extent"):
        device.jit(shorter, dynamic=True)(normal(1))


@pytest.mark.parametrize(
    ("backend", "threads", "length", "owner"),
    [
        ("cpu", 1, 1 << 22, "group"),
        ("cpu", 64, 1 << 16, "group"),
        ("cuda-emu", 1, 1 << 18, "thread"),
    ],
)
def test_private_memory_cannot_overflow_the_stack(backend, threads, length, owner):
    @treadle.kernel
    def hoard(k, x):
        y, kept, t = k.output(x.dtype, [threads]), k.private(x.dtype, [length]), k.thread(threads)
        with k.loop(length) as i:
            k.store(kept[i], i)
        k.store(y[t], k.load(kept[k.index(k.load(x[0]), length)]))
        return y

    with pytest.raises(treadle.UnsupportedError, match=f"private memory in a {owner}"):
        treadle.jit(hoard, backend=backend).lower(np.int32([1]))


def to_input(k, x):
    k.store(x[0], 1)
    return k.output(x.dtype, ())


def when_in_a_tuple(k, x):
    with k.when((k.load(x[0]) > 0,)):
        pass


def all_write_one(k, x):
    y = k.output(x.dtype, ())
    k.store(y[()], k.load(x[k.thread(4)]))
    return y


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda k, x: None, IRError, "must return a buffer from 'output'"),
        (to_input, IRError, "'to_input' writes or returns an argument"),
        (lambda k, x: k.store(k.local(x.dtype, [1])[0], x[0]), IRError, "load it first"),
        (lambda k, x: x[0, 0], IRError, "rank 1 gets 2 indices"),
        (lambda k, x: x[k.load(x[0])], IRError, "the builder's 'index'"),
        (lambda k, x: below(k.load(x[0]), 3), IRError, "'below' compares indices"),
        (when_in_a_tuple, IRError, "a condition is a value or a mask"),
        (lambda k, x: k.load(x), IRError, "an element such as"),
        (lambda k, x: k.let(1.0), IRError, "'let' takes a value"),
        (lambda k, x: k.loop(k.thread(4)), IRError, "a loop's 'stop' may"),
        (lambda k, x: k.loop(k.load(x[0])), IRError, "the builder's 'index'"),
        (lambda k, x: k.group(2.5), IRError, "float is not an index"),
        (lambda k, x: k.output("real", [1]), IRError, "not a dtype"),
        (all_write_one, RaceError, "race on global buffer"),
    ],
)
def test_a_faulty_kernel_is_refused(write, error, message):
    for backend in ("cpu", "reference"):
        with pytest.raises(error, match=message):
            treadle.jit(treadle.kernel(write), backend=backend)(normal(4))


def test_an_op_builds_graph_ir():
    erf = treadle.op(lambda x, scale: ops.elementwise(Op.MUL, ops.elementwise(Op.ERF, x), scale))
    np.testing.assert_allclose(erf(np.float32([0, 9]), scale=2), [0, 2])


def test_a_kernel_takes_values_of_a_graph():
    negated_sums = treadle.op(lambda x: ops.elementwise(Op.NEG, row_sums(x, threads=4)))
    assert negated_sums(np.float32([[1, 2], [3, 4]])).tolist() == [-3, -7]
    with pytest.raises(InputError, match="not some of each"):
        treadle.op(lambda x: row_sums(x, normal(2)))(normal(2, 2))
