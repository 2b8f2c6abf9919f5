"""The inlined functions, and small powers, stay within 4 ulp and keep special values."""

import math

import numpy as np
import pytest

import treadle
from treadle import ops
from treadle.ir import Op
from treadle.plugins.numpy._handwritten._custom import op

NAMES = "exp exp2 expm1 log log1p log2 log10 sinh cosh tanh sin cos tan asin acos atan".split()
EXACT = {Op[name.upper()]: getattr(np, name) for name in NAMES}
EXACT[Op.ERF] = lambda x: np.array([math.erf(number) for number in x])


def samples(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    every = random.integers(0, 256, 20_000 * limits.bits // 8, np.uint8).view(dtype)
    ramps = [np.linspace(-end, end, 20_001) for end in (1.5, 7, 750, 2e6)]
    near_zeros = np.pi / 2 * np.concatenate([np.arange(5000), random.integers(0, 7e5, 15_000)])
    tiny = limits.smallest_subnormal * np.array([1, 3, 1000])
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.tiny, 1, -1, 0.5]
    # The float64 that is nearest to a multiple of pi / 2, and where sinh and cosh overflow.
    hard = [min(6381956970095103 * 2.0**797, float(limits.max)), 710.4758600739439, -89.41598]
    parts = [every[every == every], *ramps, near_zeros, hard, tiny, special]
    return np.concatenate(parts, dtype=dtype)


def assert_within_four_ulp(got, expected, note):
    rounded = expected.astype(got.dtype)
    finite, zero = np.isfinite(rounded), expected == 0
    np.testing.assert_array_equal(got[~finite], rounded[~finite], note)
    np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(rounded[zero]), note)
    error = np.abs(got - expected)[finite] / np.spacing(np.abs(rounded[finite]))
    assert error.max() <= 4, note


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_functions_are_within_four_ulp(dtype):
    x = samples(dtype)
    function = op(lambda x: [ops.elementwise(each, x) for each in EXACT])
    for got, (each, exact) in zip(treadle.jit(function)(x), EXACT.items(), strict=True):
        assert_within_four_ulp(got, exact(x.astype(np.longdouble)), each.text)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_angles_are_in_their_quadrants_and_logarithms_of_powers_are_whole(dtype):
    values = samples(dtype)
    y, x = (a.ravel() for a in np.meshgrid(*[np.concatenate([values[::500], values[-13:]])] * 2))
    angles = treadle.jit(lambda y, x: np.arctan2(y, x))(y, x)
    assert_within_four_ulp(angles, np.arctan2(y.astype(np.longdouble), x), "atan2")
    n = np.arange(-37, 38)
    twos, tens = (np.array([base**k for k in n.tolist()], dtype) for base in (2.0, 10.0))
    for got in treadle.jit(lambda a, b: (np.log2(a), np.log10(b)))(twos, tens):
        np.testing.assert_array_equal(got, n)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_scaling_by_a_power_of_two_rounds_once_on_wide_and_narrow_vectors(dtype):
    def function(x, n):
        return np.ldexp(x, n), np.ldexp(x[:, :4], n[:, :4]), np.exp(x[:, :4])

    x = np.repeat(samples(dtype)[:, None], 5, 1)
    reach = 3 * np.finfo(dtype).maxexp
    n = np.random.default_rng(0).integers(-reach, reach, x.shape, np.int32)
    wide, narrow, powers = treadle.jit(function)(x, n)
    np.testing.assert_array_equal(wide, np.ldexp(x, n))
    np.testing.assert_array_equal(narrow, np.ldexp(x, n)[:, :4])
    assert_within_four_ulp(powers[:, 0], np.exp(x[:, 0].astype(np.longdouble)), "exp")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_the_functions_that_are_inlined_only_on_vectors_are_within_four_ulp(dtype):
    values = samples(dtype)
    x, y = (a.ravel() for a in np.meshgrid(*[np.concatenate([values[::700], values[-13:]])] * 2))
    powers, lengths = treadle.jit(lambda x, y: (x**y, np.hypot(x, y)))(x, y)
    assert_within_four_ulp(powers, x.astype(np.longdouble) ** y, "pow")
    assert_within_four_ulp(lengths, np.hypot(x.astype(np.longdouble), y), "hypot")
    unary = (np.asinh, np.acosh, np.atanh, np.cbrt)
    for got, each in zip(treadle.jit(lambda x: [f(x) for f in unary])(values), unary, strict=True):
        assert_within_four_ulp(got, each(values.astype(np.longdouble)), each.__name__)
    # The C library's own float64 `erfc` is off by over 2 ulp, which this allows for.
    complements = treadle.jit(op(lambda x: ops.elementwise(Op.ERFC, x)))(values)
    expected = np.array([math.erfc(number) for number in values])
    limits = np.finfo(dtype)
    np.testing.assert_allclose(complements, expected, 6 * limits.eps, 4 * limits.smallest_subnormal)


@np.errstate(all="ignore")
def test_small_powers_need_no_call_of_pow():
    x, exponents = samples(np.float32), (-3, -2.5, -2, -1.5, -1, -0.5, 0, 1.5, 2.5)
    powers = treadle.jit(lambda x: [x**exponent for exponent in exponents])
    for got, exponent in zip(powers(x), exponents, strict=True):
        wide = x.astype(np.float64)
        assert_within_four_ulp(got, np.power(wide, np.full_like(wide, exponent)), str(exponent))
    assert not any("pow" in kernel.source for kernel in powers.lower(x).kernels)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["i4", "u4"])
def test_strided_integers_are_divided(dtype):
    """GCC 12 is apt to crash on the halves of a gathered vector."""

    def divide(x):
        return x % 3, x // 7, x % np.iinfo(dtype).max, x % -(2**31) if dtype == "i4" else x

    x = np.arange(400_006, dtype=dtype)[::-2]
    np.testing.assert_array_equal(treadle.jit(divide, backend="cpu")(x), divide(x))
