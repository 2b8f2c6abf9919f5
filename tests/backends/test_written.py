"""Kernels that users write."""

import numpy as np
import pytest
from targets import normal

import treadle
from treadle import InputError, IRError, RaceError, ops
from treadle.ir import Op, below
from treadle.testing.conformance._kernels import row_sums


def test_it_is_refused_without_them():
    compiled = treadle.jit(row_sums, pipeline={"remove": ["barriers"]})
    with pytest.raises(RaceError, match=r"local buffer 'total' in kernel \d \(row_sums\)"):
        compiled(normal(4, 1000))


def test_it_takes_the_types_and_integers_of_numpy():
    assert treadle.kernel(lambda k, x: k.output(np.int32, np.int64(2)))(normal(1)).tolist() == [
        0,
        0,
    ]


def test_a_store_before_the_start_fails_the_call():
    @treadle.kernel
    def careless(k, x):
        y, i = k.output(x.dtype, x.shape), k.thread(x.shape[0])
        k.store(y[i - 1], k.load(x[i]))
        return y

    with pytest.raises(InputError, match="out of range for an axis of length 6"):
        careless(normal(6))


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


def test_a_buffer_cannot_have_a_negative_extent():
    shorter = treadle.kernel(lambda k, x: k.output(x.dtype, [x.shape[0] - 2]))
    with pytest.raises(IRError, match="negative extent"):
        treadle.jit(shorter, dynamic=True)(normal(1))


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
