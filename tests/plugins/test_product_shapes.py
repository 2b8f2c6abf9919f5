"""Products of unusual shapes, at sizes that end inside a tile, a block and a part."""

import numpy as np
import pytest

import treadle

slow = pytest.mark.slow


def whole_numbers(dtype, shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize(
    ("function", "dtype", "shapes", "kernels"),
    [
        (lambda a, c: a.T @ a + c, np.float64, [(131, 205), (205, 205)], ["matmul", "finish"]),
        pytest.param(
            lambda a: a @ a.mT, np.float32, [(2, 53, 1101)], ["matmul", "finish"], marks=slow
        ),
        pytest.param(
            lambda a, b: a @ b - 1, np.float32, [(7, 101), (101, 1103)], ["matmul"], marks=slow
        ),
        pytest.param(
            lambda a, b: a @ b,
            np.float64,
            [(35, 1031), (1031, 267)],
            ["matmul", "finish"],
            marks=slow,
        ),
        pytest.param(
            lambda a: a[:, 1:].T @ a[:, :-1], np.float64, [(301, 206)], ["matmul"], marks=slow
        ),
    ],
    ids=["symmetric", "symmetric-by-rows", "few-rows", "parts-of-the-depth", "nearly-symmetric"],
)
def test_products_are_exact_on_whole_numbers(function, dtype, shapes, kernels):
    given = [whole_numbers(dtype, shape) for shape in shapes]
    compiled = treadle.jit(function, backend="cpu")
    np.testing.assert_array_equal(compiled(*given), function(*given), strict=True)
    assert [kernel.ir.label for kernel in compiled.lower(*given).kernels] == kernels


@pytest.mark.parametrize(
    ("dtype", "rows", "depth", "columns"),
    [
        (np.float64, 70, 3, 701),
        pytest.param(np.float32, 4100, 8, 6, marks=slow),
        pytest.param(np.complex128, 5, 2, 37, marks=slow),
    ],
)
def test_a_tiny_depth_takes_one_kernel(dtype, rows, depth, columns):
    a, b = whole_numbers(dtype, (rows, depth)), whole_numbers(dtype, (columns, depth))
    if dtype is np.complex128:
        a, b = a + 1j * a[::-1], b - 1j * b[::-1]
    compiled = treadle.jit(lambda a, b: a @ b.T + 1, backend="cpu")
    np.testing.assert_array_equal(compiled(a, b), a @ b.T + 1, strict=True)
    assert len(compiled.lower(a, b).kernels) == 1


def test_an_einsum_that_may_optimize_forms_no_product_of_matrices():
    a, x = np.full((2, 2), 1e200), np.full(2, 1e-200)
    compiled = treadle.jit(
        lambda a, x: np.einsum("ij,jk,k", a, a, x, optimize=True), backend="reference"
    )
    np.testing.assert_allclose(compiled(a, x), [4e200, 4e200])


@pytest.mark.parametrize("equation", ["ij,ij->j", "ij,ji->i", "kij,ij->jk", "ij,ikj->kj"])
def test_an_einsum_sums_batches_that_lie_side_by_side(equation):
    extents = {"i": 3, "j": 4, "k": 5}
    terms = equation.partition("->")[0].split(",")
    given = [whole_numbers(np.float16, [extents[label] for label in term]) for term in terms]
    compiled = treadle.jit(lambda a, b: np.einsum(equation, a, b), backend="reference")
    np.testing.assert_array_equal(compiled(*given), np.einsum(equation, *given), strict=True)
