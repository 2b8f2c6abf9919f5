"""Products of unusual shapes, at sizes that end inside a tile, a block and a part."""

import numpy as np
import pytest

import treadle
from treadle.ir import Lifetime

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
        pytest.param(
            lambda a, b, c: a @ b.T + c,
            np.float32,
            [(2, 15, 259), (301, 259), (15, 301)],
            ["pack", "matmul"],
            marks=slow,
        ),
    ],
    ids=["symmetric", "symmetric-by-rows", "few-rows", "parts", "nearly-symmetric", "exchanged"],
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


def complex_numbers(shape):
    return whole_numbers(np.float64, shape) + 1j * whole_numbers(np.float64, (2, *shape))[1]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a @ b, [(11, 9), (9, 10)]),
        (lambda a, b: a @ b, [(2, 3, 13), (2, 13, 5)]),
        (lambda a, b: a @ b.T, [(2, 3, 13), (25, 13)]),
        (lambda a, b: a @ b.T, [(33,), (35, 33)]),
        (lambda a, b: a.conj().T @ b[:, 1:], [(13, 3), (13, 6)]),
        (lambda a, b: a[:, ::2] @ b[::-1], [(3, 26), (13, 5)]),
        (lambda a, b: (a @ b @ a.T).imag, [(10, 9), (9, 9)]),
        (lambda a, b: a @ b, [(3, 0), (0, 5)]),
    ],
)
def test_complex_products_are_exact_in_every_layout(function, shapes):
    given = [*map(complex_numbers, shapes)]
    compiled = treadle.jit(function, backend="reference")
    np.testing.assert_array_equal(compiled(*given), function(*given), strict=True)


@slow
def test_a_complex_matrix_and_its_product_are_not_copied():
    a, x = complex_numbers((301, 203)), complex_numbers((203,))
    compiled = treadle.jit(np.matmul, backend="cpu")
    np.testing.assert_array_equal(compiled(a, x), a @ x, strict=True)
    assert scratch_bytes(compiled, a, x) < 4 * x.nbytes


def scratch_bytes(compiled, *given):
    slots = compiled.lower(*given).plan.slots
    return sum(slot.nbytes for slot in slots if slot.lifetime is Lifetime.SCRATCH)


@pytest.mark.parametrize("share", [0.1, 0.6])
def test_a_product_of_booleans_stops_only_when_its_answers_are_known(share):
    def function(a, b):
        return a @ b, a @ b[:, :3]

    a, b = (np.random.default_rng(1).random(shape) < share for shape in ((67, 75), (75, 43)))
    a[5], b[:, 42] = False, False
    a[5, 74] = b[74, 42] = True
    compiled = treadle.jit(function)
    for got, expected in zip(compiled(a, b), function(a, b), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
    assert scratch_bytes(compiled, a, b) == 0


def test_an_einsum_forms_no_needless_product_of_matrices():
    a, x = np.full((2, 2), 1e200), np.full(2, 1e-200)
    compiled = treadle.jit(lambda a, x: np.einsum("ij,jk,k", a, a, x), backend="reference")
    np.testing.assert_allclose(compiled(a, x), [4e200, 4e200])


@slow
def test_an_einsum_stores_no_intermediate_far_beyond_its_arrays():
    a = whole_numbers(np.float32, (500, 11))
    compiled = treadle.jit(lambda a: np.einsum("ni,nj,nk->ijk", a, a, a), backend="cpu")
    np.testing.assert_array_equal(compiled(a), np.einsum("ni,nj,nk->ijk", a, a, a), strict=True)
    assert scratch_bytes(compiled, a) <= 4 * a.nbytes


@pytest.mark.parametrize("equation", ["ij,ij->j", "ij,ji->i", "kij,ij->jk", "ijk,jlk->ilk"])
def test_an_einsum_sums_batches_that_lie_side_by_side(equation):
    extents = {"i": 3, "j": 4, "k": 5, "l": 2}
    terms = equation.partition("->")[0].split(",")
    given = [whole_numbers(np.float16, [extents[label] for label in term]) for term in terms]
    compiled = treadle.jit(lambda a, b: np.einsum(equation, a, b), backend="reference")
    np.testing.assert_array_equal(compiled(*given), np.einsum(equation, *given), strict=True)
