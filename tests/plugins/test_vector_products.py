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


@pytest.mark.parametrize(
    ("function", "dtype", "shapes"),
    [
        (lambda x, a: x @ a.T, np.float16, [(7, 77), (101, 77)]),
        pytest.param(lambda a, x: a @ x + 1, np.float64, [(103, 1101), (1101, 3)], marks=slow),
        pytest.param(lambda a, x: a @ x, np.int8, [(45, 21), (21, 4)], marks=slow),
        pytest.param(lambda x, a: x @ a, np.int64, [(3, 263), (263, 37)], marks=slow),
        pytest.param(lambda x, y: x.T @ y, np.float32, [(70_003, 3), (70_003, 2)], marks=slow),
    ],
)
def test_a_few_vectors_of_any_type_need_no_packing(function, dtype, shapes):
    given = [whole_numbers(dtype, *shape) for shape in shapes]
    if np.dtype(dtype).kind == "i":
        given[0] *= np.iinfo(dtype).max // 5  # so that the sums wrap
    compiled = treadle.jit(function, backend="cpu")
    np.testing.assert_array_equal(compiled(*given), function(*given), strict=True)
    assert set(labels(compiled, *given)) <= {"matmul", "finish"}


@slow
def test_scaled_bytes_widen_inside_the_product():
    def function(x, codes, scales):
        return x @ (codes * scales).T

    given = whole_numbers(np.float32, 4, 99), whole_numbers(np.int8, 131, 99)
    given += (whole_numbers(np.float32, 131, 1),)
    compiled = treadle.jit(function, backend="cpu")
    np.testing.assert_array_equal(compiled(*given), function(*given), strict=True)
    assert labels(compiled, *given) == ["matmul"]
