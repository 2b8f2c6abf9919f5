"""A right operand stored with its depth last is packed in squares, and in rows past them."""

import numpy as np
import pytest

import treadle


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "dynamic"),
    [
        (3, 339, 70, np.float32, False),
        (300, 37, 21, np.float16, False),
        (5, 200, 9, np.float64, True),
    ],
)
def test_a_product_with_a_transpose(rows, depth, columns, dtype, dynamic):
    random = np.random.default_rng(0)
    x, w = (random.integers(-3, 4, (n, depth)).astype(dtype) for n in (rows, columns))
    product = treadle.jit(lambda x, w: x @ w.T, dynamic=dynamic)
    np.testing.assert_array_equal(product(x, w), x.astype(np.int64) @ w.astype(np.int64).T)


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_row_times_many_weights_is_read_in_strips_and_a_rest(dynamic):
    random = np.random.default_rng(0)
    w = random.integers(-3, 4, (2403, 37)).astype(np.float32)
    product = treadle.jit(lambda x: x @ w + 1, dynamic=dynamic)
    for rows in (1, 2, 7) if dynamic else (1,):
        x = random.integers(-3, 4, (rows, len(w))).astype(np.float32)
        np.testing.assert_array_equal(product(x), x @ w + 1)
