"""The standard ops on extents that the data decides, against NumPy."""

import itertools

import numpy as np
import pytest
from targets import normal

import treadle
from treadle import ops
from treadle.ir import CheckError, DType, Graph, Input, Size, TensorType


@pytest.fixture
def compiled(device):
    """Compiles once. The first axis of each array is a size of its own."""

    def compile_(build, *arrays):
        shapes = [(Size(), *array.shape[1:]) if array.ndim else () for array in arrays]
        types = [TensorType(DType.of(a.dtype), s) for a, s in zip(arrays, shapes, strict=True)]
        inputs = tuple(Input(type_).output() for type_ in types)
        graph = Graph(inputs, tuple(build(*inputs)), tuple(s[0] for s in shapes if s))
        return treadle.compile(graph, backend=device.backend, pipeline=device.pipeline)

    return compile_


def positive(x):
    return ops.compress(x, ops.less(0, x))


def signed(number):
    return ops.run_time_size(ops.add(number, 100)) - 100


def same(results, *expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_either_side_of_a_broadcast_may_turn_out_to_be_one(compiled):
    def build(a, b):
        a, b = positive(a), positive(b)
        total = ops.add(a, b)
        assert ops.add(total, a).shape == ops.add(b, total).shape == total.shape
        return [ops.multiply(total, b)]

    run = compiled(build, np.arange(2), np.arange(2))
    for m, n in itertools.product((0, 1, 2, 37), repeat=2):
        a, b = np.arange(m + 1), np.arange(n + 1) * 3
        if m == n or 1 in (m, n):
            same(run(a, b), (a[1:] + b[1:]) * b[1:])
        else:
            with pytest.raises(CheckError, match="cannot broadcast"):
                run(a, b)


@pytest.mark.slow
def test_slices_and_single_places_follow_python(compiled):
    def build(x, start, stop):
        x, start, stop = positive(x), signed(start), signed(stop)
        return *(ops.slice_axis(x, 0, start, stop, s) for s in (2, -1)), ops.take_one(x, 0, start)

    x = np.arange(5)
    run = compiled(build, x, np.array(0), np.array(0))
    for start, stop in itertools.product((-4, -1, 0, 3), (-9, -2, 0, 2, 9)):
        y = x[1:]
        same(run(x, np.array(start), np.array(stop)), y[start:stop:2], y[start:stop:-1], y[start])
    for start in (-5, 4):
        with pytest.raises(IndexError, match="out of range"):
            run(x, np.array(start), np.array(0))


@pytest.mark.slow
def test_a_long_chain_of_slices_stays_short(compiled):
    def build(x):
        x = positive(x)
        for _ in range(6):
            x = ops.slice_axis(x, 0, 1, -1)
        return [x]

    run = compiled(build, np.arange(2))
    for length in (3, 20):
        same(run(np.arange(length)), np.arange(length)[7:-6])


@pytest.mark.slow
def test_padding(compiled):
    modes = "constant", "edge", "reflect", "symmetric", "wrap"
    run = compiled(
        lambda x, n: [ops.pad(positive(x), [(signed(n), 2)], mode) for mode in modes],
        np.arange(2),
        np.array(0),
    )
    for length, before in ((2, 3), (5, 0), (5, 11), (5, -2)):
        x = np.arange(length)
        kept, widths = x[1 + max(-before, 0) :], (max(before, 0), 2)
        same(run(x, np.array(before)), *(np.pad(kept, widths, mode) for mode in modes))
    with pytest.raises(CheckError, match="empty axis"):
        run(np.arange(1), np.array(1))


@pytest.mark.slow
def test_products_and_joins_require_what_they_cannot_prove(compiled):
    def build(a, b):
        a, b = positive(a), positive(b)
        return ops.matmul(a, b), ops.stack([a, b], 0), ops.einsum("i,i->i", [a, b])

    run = compiled(build, np.arange(2), np.arange(2))
    a, b = np.arange(1, 4), np.arange(4) * 2
    same(run(a, b), a @ b[1:], np.stack([a, b[1:]]), a * b[1:])
    with pytest.raises(CheckError, match="cannot multiply"):
        run(a, b[:2])


def test_masks_read_and_write_and_equal_ones_share_a_size(compiled):
    def build(x):
        chosen = positive(x)
        assert chosen.shape == ops.nonzero(ops.less(0, x))[0].shape
        assert chosen.shape != ops.nonzero(ops.less(1, x))[0].shape
        doubled = ops.put_compressed(x, ops.less(0, x), ops.add(chosen, chosen))
        return chosen, doubled, *ops.nonzero(ops.less(0, x))

    run = compiled(build, normal(2, 7))
    for x in (normal(90, 7), normal(0, 7), -abs(normal(3, 7))):
        same(run(x), x[x > 0], np.where(x > 0, 2 * x, x), *np.nonzero(x > 0))


@pytest.mark.slow
def test_a_size_from_a_branch_is_not_used_outside_it(compiled):
    def build(x, flag):
        return *ops.cond(flag, lambda: [positive(x)], lambda: [x]), positive(x)

    x = np.arange(3)
    same(compiled(build, x, np.array(True))(x, np.array(False)), x, x[1:])


@pytest.mark.slow
def test_sort_and_top_k(compiled):
    def build(x, count):
        kept = ops.compress(x, ops.elementwise(treadle.ir.Op.NE, x, 2))
        best = ops.top_k(kept, ops.run_time_size(count))
        return ops.sort(kept)[1], ops.top_k(kept, 3)[1], best[1]

    run = compiled(build, normal(2), np.array(0))
    for length in (12, 140):
        x = np.round(normal(length) * 8)
        x[1] = np.nan
        kept = x[x != 2]
        best = np.argsort(-np.nan_to_num(kept, nan=np.inf), stable=True)
        same(run(x, np.array(4)), np.argsort(kept, stable=True), best[:3], best[:4])
    with pytest.raises(CheckError, match="more elements"):
        run(normal(5), np.array(6))


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.slow
def test_unique(compiled, axis):
    run = compiled(lambda x: ops.unique(x, axis), normal(2, 2))
    for x in (np.round(normal(200, 2) * 2), normal(1, 2), normal(0, 2)):
        values, indices, inverse, counts = np.unique(x, True, True, True, axis)
        same(run(x), values, indices, inverse.ravel(), counts)
