"""Sorts, order statistics and searches, at lengths that reach each of their algorithms."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import treadle
from treadle import ops
from treadle.ir import DType, Input, TensorType
from treadle.plugins.fuse._host_sorts import HostSort

slow = pytest.mark.slow


def awkward(dtype, *shape):
    """Many ties, some of them only in their high bits, and the extremes of the dtype."""
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    x = random.integers(-40, 40, shape)
    if dtype.kind == "b":
        return x > 0
    if dtype.kind in "iu":
        x, extremes = x.astype(dtype), [np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        x = (x * (1 + random.integers(0, 3, shape) * 2.0**-52)).astype(dtype)
        extremes = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    x.flat[random.integers(0, x.size, x.size // 9)] = np.array(extremes, dtype)
    return x


def stable_order(x, axis=-1):
    return np.argsort(x.astype("f4") if x.dtype == ml_dtypes.bfloat16 else x, axis, stable=True)


@treadle.op
def ordered(x, ranks, axis):
    picked = (ops.order_statistics(x, ranks, axis, positions=flag) for flag in (False, True))
    return *ops.sort(x, axis), *picked


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "pipeline"),
    [
        ("f4", (21, 3), 1, "default"),
        pytest.param("u8", (3, 37, 7), 1, "default", marks=slow),
        pytest.param(ml_dtypes.bfloat16, (700, 3), 0, "default", marks=slow),
        pytest.param("f8", (2, 300), 1, "gpu-schedules", marks=slow),
    ],
)
def test_sorts_are_stable_and_put_nan_last(dtype, shape, axis, pipeline):
    x = awkward(dtype, *shape)
    ranks = np.random.default_rng(0).integers(-3, 3, (*shape[:axis], 2, *shape[axis + 1 :]))
    order = stable_order(x, axis)
    places = np.take_along_axis(order, ranks, axis)
    found = treadle.jit(lambda x, r: ordered(x, r, axis=axis), backend="cpu", pipeline=pipeline)(
        x, ranks
    )
    for (values, positions), wanted in ((found[:2], order), (found[2:], places)):
        assert_array_equal(positions, wanted, strict=True)
        assert_array_equal(values.astype("f8"), np.take_along_axis(x, wanted, axis).astype("f8"))


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("shape", [(1, 140_001), (150, 901)])
def test_threads_share_a_sort_on_the_host(dtype, shape):
    x = awkward(dtype, *shape)
    order, ranks = stable_order(x), np.tile([shape[1] // 2, 0, 7], (shape[0], 1))
    for positions, whole in ((True, order), (False, np.sort(x))):
        for extra, wanted in (([], whole), ([ranks], np.take_along_axis(whole, ranks, 1))):
            source, *rest = (
                Input(TensorType(DType.of(a.dtype), a.shape)).output() for a in (x, *extra)
            )
            result = np.empty_like(wanted)
            HostSort(source, tuple(rest), positions).compute_on_threads([result], [x, *extra], 3)
            assert np.array_equal(result, wanted)


@slow
def test_top_k_looks_only_into_the_best_blocks():
    x = awkward("f4", 3, 2003)
    x[0], x[1, -1] = np.arange(2003) % 700, np.nan
    keys = np.nan_to_num(x.astype("f8"), nan=99e9, posinf=9e9, neginf=-9e9)
    order = stable_order(-keys)[:, :5]
    best = treadle.op(lambda x: ops.top_k(x, 5))
    values, places = treadle.jit(lambda x: best(x), backend="cpu")(x)
    assert_array_equal(places, order)
    assert_array_equal(values, np.take_along_axis(x, order, 1))


@slow
def test_a_median_filter_stores_no_window():
    def blur(x):
        return np.median(sliding_window_view(x, (7, 7)), axis=(-2, -1))

    compiled, x = treadle.jit(blur, backend="cpu"), np.random.default_rng(0).normal(size=(30, 45))
    x[3, 4] = np.nan
    assert_array_equal(compiled(x), blur(x))
    assert max(slot.nbytes for slot in compiled.lower(x).plan.slots) <= 3 * x.nbytes


@slow
def test_isin_tells_large_unsigned_integers_from_negative_ones():
    def both_ways(a, b):
        return np.isin(a, b), np.isin(b, a)

    a, b = np.uint64([5, 2**64 - 1, 2**63 - 1, 2**63]), np.int64([-1, 5, 2**63 - 2, -(2**63)])
    found = treadle.jit(both_ways, backend="cpu")(a, b)
    assert [flags.tolist() for flags in found] == [[1, 0, 0, 0], [0, 1, 0, 0]]


@slow
def test_searches_take_tables_of_any_length_and_range():
    def look_up(x, table, k, tests):
        sides = (np.searchsorted(table, x, side) for side in ("left", "right"))
        return *sides, np.isin(k, tests)

    compiled = treadle.jit(look_up, backend="cpu", dynamic=True)
    x, k = awkward("f4", 301), awkward("i8", 302)
    for length, tests in ((100, k[:50]), (33, np.arange(-9, 51, 2)), (2, k[:0])):
        arguments = x, np.sort(x[:length]), k, tests
        for found, wanted in zip(compiled(*arguments), look_up(*arguments), strict=True):
            assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("mask", [[1, 0, 1], [0, 0, 0]])
def test_a_mask_selects_columns_of_many_short_rows(mask):
    x, mask = awkward("i2", 2, 301, 3), np.array(mask, bool)
    found = treadle.jit(lambda x, mask: x[..., mask], backend="cpu")(x, mask)
    assert_array_equal(found, x[..., mask], strict=True)
