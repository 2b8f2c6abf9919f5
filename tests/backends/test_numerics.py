"""Special values, integer corners and the accuracy of elementary functions."""

import math

import numpy as np
import pytest
from encoder import Builder
from targets import normal

import treadle

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 7, 1e-40, 1e30, -1e30, np.inf, -np.inf, np.nan]


def pairs(values, dtype):
    return (grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_arithmetic_has_numpys_bits(target, dtype):
    def arithmetic(a, b):
        return (
            *(
                a * b - b,
                a / b,
                a // b,
                a % b,
                a * 0,
                np.sqrt(a),
                np.abs(-a),
                np.rint(a),
                np.floor(a),
            ),
            *(np.maximum(a, b) + 0, np.minimum(a, 1), np.where(a <= b, a, b), np.sign(a)),
            *(a != b, np.isinf(a) | np.signbit(b), (a > b).astype(dtype)),
        )

    target.check(arithmetic, *pairs(SPECIAL, dtype), exact=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_integer_arithmetic_wraps_and_never_traps(target, dtype):
    def arithmetic(a, b):
        return (
            a * b + a,
            a // b,
            a % b,
            np.abs(-a),
            a << b,
            a >> b,
            ~a ^ b,
            np.maximum(a, b),
            a < b,
            a**3,
        )

    limits = np.iinfo(dtype)
    values = [limits.min, limits.max, 0, 1, 2, 7, 70, *([-1, -2, -7] if limits.min else [])]
    target.check(arithmetic, *pairs(values, dtype), exact=True)


def test_nan_wins_a_reduction_from_any_place(target):
    x = np.where(np.eye(70, dtype=bool), np.float32("nan"), normal(70, 70))
    target.check(lambda x: (x.max(1), x.min(0), x.argmax(1)), x, exact=True)


def test_booleans_and_integers_reduce(target):
    x = (normal(9, 70) * 50).astype(np.int8)
    target.check(lambda x: (x.sum(1), (x > 90).any(0), (x > 0).sum(), x.T @ x), x, exact=True)


def test_variance_survives_a_large_mean(device):
    assert device.jit(lambda x: x.var())(np.float32(1e5 + np.tile([-1, 1], 512))) == 1


@pytest.mark.parametrize(
    ("op", "exact"),
    [("Exp", np.exp), ("Log", np.log), ("Tanh", np.tanh), ("Erf", np.vectorize(math.erf))],
)
def test_elementary_functions_are_within_four_ulp(device, op, exact):
    every = np.arange(0, 2**32, 20_011, dtype=np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate(
        [
            every,
            np.linspace(-105, 90, 100_000, dtype=np.float32),
            normal(100_000),
            np.float32(SPECIAL),
        ]
    )
    b = Builder(13)
    model = treadle.load(b.model(getattr(b, op)(b.input("x", [len(x)]))), **device.options())
    (got,) = model.run({"x": x}).values()
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64))
        rounded = expected.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[x == 0]), np.signbit(rounded[x == 0]))
    assert np.max(np.abs(got[finite] - expected[finite]) / np.spacing(np.abs(rounded[finite]))) <= 4
