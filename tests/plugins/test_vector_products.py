"""A matrix times a vector, at sizes that cross a vector, a block of sums and a group."""

import numpy as np
import pytest

import treadle


def whole_numbers(dtype, *shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def every_side(a, x, y):
    return a @ x + y, y @ a, x @ a.T, a.T @ y, x @ x


def batched(a, x, y):
    stack = np.stack([a, -a])
    return (stack @ np.stack([x, x + 1])[:, :, None],)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("function", "dtype", "shapes"),
    [
        (every_side, np.float64, [(261, 139)]),
        pytest.param(every_side, np.float32, [(7, 8301)], marks=slow),
        pytest.param(
            every_side, np.float64, [(35, 70), (1, 2), (0, 5), (5, 0), (9, 4099)], marks=slow
        ),
        pytest.param(batched, np.float32, [(6, 67)], marks=slow),
    ],
)
def test_products_with_a_vector_are_exact_on_whole_numbers(function, dtype, shapes):
    compiled = treadle.jit(function, dynamic=len(shapes) > 1)
    for rows, columns in shapes:
        given = [whole_numbers(dtype, *shape) for shape in ((rows, columns), (columns,), (rows,))]
        for got, expected in zip(compiled(*given), function(*given), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


def test_nothing_is_packed_and_an_infinity_stays_in_its_row():
    a, x, y = (whole_numbers(np.float64, *shape) for shape in ((261, 139), (139,), (261,)))
    a[260, 138], x[138] = np.inf, 1
    compiled = treadle.jit(every_side)
    assert "pack" not in [kernel.ir.label for kernel in compiled.lower(a, x, y).kernels]
    assert np.flatnonzero(~np.isfinite(compiled(a, x, y)[0])).tolist() == [260]


def labels(compiled, *given):
    return [kernel.ir.label for kernel in compiled.lower(*given).kernels]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (np.float32, (45, 21)),
        pytest.param(np.float64, (45, 3), marks=slow),
        pytest.param(np.float64, (7, 80_003), marks=slow),
        pytest.param(np.float32, (4099, 141), marks=slow),
    ],
)
def test_a_matrix_is_computed_on_its_way_into_the_product(dtype, shape):
    def function(a, x, y):
        return (a + np.outer(y, x)) @ x + y, y @ np.maximum(a, 1)

    given = [whole_numbers(dtype, *part) for part in (shape, shape[1:], shape[:1])]
    compiled = treadle.jit(function, backend="cpu")
    for got, expected in zip(compiled(*given), function(*given), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
    assert set(labels(compiled, *given)) <= {"matmul", "finish"}


def test_what_a_whole_row_shares_is_not_computed_for_each_element():
    a, x = whole_numbers(np.float64, 40, 40), whole_numbers(np.float64, 40)
    compiled = treadle.jit(lambda a, x: (np.exp(x)[:, None] * a) @ x, backend="cpu")
    assert labels(compiled, a, x) == ["elementwise", "matmul"]
