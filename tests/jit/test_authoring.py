"""Python's comparisons in a hand-written kernel or op are right, or are refused."""

import numpy as np
import pytest

import treadle
from treadle import IRError, ops
from treadle.ir import Op, at_least, at_most, below, nonnegative


def run(function, *arrays):
    compiled = treadle.jit(function, backend="reference", pipeline="minimal", dynamic=True)
    return [compiled(array).tolist() for array in arrays]


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (lambda i, j, value: i == 0, "cannot compare or branch"),
        (lambda i, j, value: i != j, "cannot compare or branch"),
        (lambda i, j, value: (i + j, 0) == (np.int64(1), 0), "cannot compare or branch"),
        (lambda i, j, value: i // 2 in (0, 1), "cannot compare or branch"),
        (lambda i, j, value: i % 2, "cannot compare or branch"),
        (lambda i, j, value: i < 3, r"below\(i, n\)"),
        (lambda i, j, value: max(i, 1), "maximum"),
        (lambda i, j, value: 1 if below(i, 2) else 0, "branch on a mask"),
        (lambda i, j, value: below(i, 2) and below(j, 1), "branch on a mask"),
        (lambda i, j, value: at_least(i, 1) or None, "branch on a mask"),
        (lambda i, j, value: not at_most(i, 2), "branch on a mask"),
        (lambda i, j, value: value == 0, "Op.EQ"),
        (lambda i, j, value: i == value, "Op.EQ"),
    ],
)
def test_a_test_that_differs_between_threads_is_refused(test, message):
    @treadle.kernel
    def write(k, x):
        y, i, j = k.output(x.dtype, [4, 2]), k.thread(4), k.thread(2)
        if test(i, j, k.load(x[i])):
            k.store(y[i, j], 1)
        return y

    with pytest.raises(IRError, match=rf"test_authoring.py:\d+: .*{message}"):
        run(write, np.ones(4))


def test_the_index_algebra_still_works_there():
    @treadle.kernel
    def write(k, x):
        y, i = k.output(x.dtype, [4]), k.thread(4)
        # The second call finds an equal key in a cache.
        assert [nonnegative(i + 1), nonnegative(i + 1), i + 1 > i, {i + 1: 2}[i + 1]] == [
            1,
            1,
            1,
            2,
        ]
        with k.when(below(i, 3) + below(0, i) if i is not None else ()):
            k.store(y[i], (i < k.load(x[i])).cast(x.dtype))
        return y

    assert run(write, np.full(4, 2)) == [[0, 1, 0, 0]]


def test_comparing_sizes_adds_a_guard():
    @treadle.kernel
    def write(k, x):
        y, (n,) = k.output(x.dtype, ()), x.shape
        k.store(y[()], (x.shape == (1,)) + 2 * (n < 3) + (4 if n else 0) + 8 * (n >= 5))
        return y

    @treadle.op
    def negate_pairs(x):
        return ops.elementwise(Op.NEG, x) if x.shape[0] == 2 else x

    assert run(write, *map(np.ones, (5, 3, 2, 1, 0, 6))) == [12, 4, 6, 7, 2, 12]
    assert run(negate_pairs, *map(np.ones, (1, 2, 3))) == [[1], [-1, -1], [1, 1, 1]]
