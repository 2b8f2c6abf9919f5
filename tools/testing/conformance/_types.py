"""Every dtype, and the rounding of the 16-bit floats."""

import math
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np
import pytest

from treadle.ir import DType
from treadle.testing.conformance._target import Target, normal

F16, BF16 = DType.FLOAT16.numpy, DType.BFLOAT16.numpy
_finfo: Any = ml_dtypes.finfo
EVERY = [dtype.numpy for dtype in DType if dtype.kind != "c"]
halves = pytest.mark.parametrize("half", [F16, BF16], ids=str)


def every_value(half: Any) -> Any:
    return np.arange(2**16, dtype=np.uint16).view(half)


def assert_next_to(got: Any, expected: Any) -> None:
    """At most one step apart."""
    assert got.dtype == expected.dtype
    with np.errstate(all="ignore"):
        near = (got == expected) | (np.nextafter(got, expected) == expected)
        assert (near | (np.isnan(got) & np.isnan(expected))).all()


def operands(half: Any) -> Any:
    info = _finfo(half)
    limits = [0, 1, 3, info.eps, info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan]
    edges = np.array(limits, np.float64)
    special = np.meshgrid(*[np.concatenate([edges, -edges]).astype(half)] * 2)
    random = np.random.default_rng(0).choice(every_value(half), (2, 1001))
    return [
        np.concatenate([special[k].ravel(), random[k], normal(1001, seed=k).astype(half)])
        for k in (0, 1)
    ]


def check_conversions(target: Target, half: Any, stride: int) -> None:
    """Each value widens exactly; each tie between two, and its neighbours, round correctly."""
    x = every_value(half)[::stride]
    limit = int(np.array(np.inf, half).view(np.uint16))
    low = np.arange(limit, dtype=np.uint16)[::-stride]
    below, above = (bits.view(half).astype(np.float64) for bits in (low, low + 1))
    ties = (below + np.minimum(above, 2.0 ** _finfo(half).maxexp)) / 2
    rounded = np.concatenate([low, low + low % 2, low + 1]).view(half)
    special = [np.inf, np.nan, 0, 3.4e38, 1e-45]
    rounded = np.concatenate([rounded, np.array([np.inf, np.nan, 0, np.inf, 0], half)])

    def around(dtype: Any) -> Any:
        tie = ties.astype(dtype)
        near = np.concatenate([np.nextafter(tie, 0), tie, np.nextafter(tie, np.inf), special])
        return np.concatenate([near, -near]).astype(dtype)

    def function(x: Any, singles: Any, doubles: Any) -> Any:
        return x.astype(np.float32), singles.astype(x.dtype), doubles.astype(x.dtype)

    with np.errstate(invalid="ignore"):
        expected = x.astype(np.float32), *[np.concatenate([rounded, -rounded])] * 2
    target.expect(function, x, around(np.float32), around(np.float64), expected=expected)


def nearest(integer: int, half: Any) -> Any:
    step = 2 ** max(0, abs(integer).bit_length() - _finfo(half).nmant - 1)
    rounded = round(Fraction(integer, step)) * step
    return rounded if abs(rounded) <= float(_finfo(half).max) else integer * math.inf


class TypeTests:
    def test_every_dtype_computes(self, target: Target) -> None:
        def function(*arrays: Any) -> Any:
            return tuple(np.where(x[::-1] < x, x * x + x, np.maximum(x, x[::-1])) for x in arrays)

        target.expect(
            function, *(np.abs(normal(37) * 9).astype(dtype) for dtype in filter(target.has, EVERY))
        )

    @pytest.mark.parametrize("dtype", EVERY, ids=str)
    def test_every_dtype_converts_moves_and_reduces(self, target: Target, dtype: Any) -> None:
        def function(x: Any, rows: Any) -> Any:
            moved = np.concatenate([x.T[:5, :5], np.take(x, rows, 0)], 1)
            return (
                *(x.astype(other) for other in filter(target.has, EVERY)),
                moved,
                x.max(1),
                x.argmin(1),
            )

        target.expect(
            function, np.abs(normal(5, 37) * 30).astype(dtype), np.array([4, 0, -1, 2, 2], np.int32)
        )

    @halves
    def test_each_operation_rounds_once_as_in_numpy(self, target: Target, half: Any) -> None:
        def function(a: Any, b: Any) -> Any:
            tiny = a.dtype.type(2.0**-20)
            return (a * b - b) / (a + 0.1), np.sqrt(a), a / tiny, np.where(a <= b, -a, np.abs(b))

        target.expect(function, *operands(half))

    @halves
    def test_the_rarer_operations_have_numpys_bits(self, target: Target, half: Any) -> None:
        def function(a: Any, b: Any) -> Any:
            return (
                *(a // b, a % b, a * 0, a**2, np.rint(a), np.floor(a), np.ceil(a), np.sign(a) + 0),
                *(np.maximum(a, b) + 0, np.minimum(a, 1), a != b, np.isinf(a), np.signbit(-b)),
            )

        target.expect(function, *operands(half))

    @halves
    def test_elementary_functions_are_within_one_step(self, target: Target, half: Any) -> None:
        def function(x: Any) -> Any:
            return np.exp(x), np.log(x), np.tanh(x), x**3

        x = every_value(half)[::7]
        with np.errstate(all="ignore"):
            expected = tuple(y.astype(half) for y in function(x.astype(np.float64)))
        target.expect(function, x, expected=expected, compare=assert_next_to)

    @halves
    def test_floats_round_to_nearest_even(self, target: Target, half: Any) -> None:
        check_conversions(target, half, 1)

    @halves
    def test_integers_round_once(self, target: Target, half: Any) -> None:
        target.require(half)
        first = 2 ** (_finfo(half).nmant + 1)
        ties = [(first + odd) << shift for odd in (1, 3, first - 1) for shift in range(57)]
        near = [0, *(sign * tie + step for tie in ties for sign in (1, -1) for step in (-1, 0, 1))]
        arrays = []
        for dtype in (np.int16, np.int32, np.uint32, np.int64, np.uint64):
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            arrays.append(np.array([low, high, *(n for n in near if low <= n <= high)], dtype))
        expected = tuple(np.array([float(nearest(int(n), half)) for n in a], half) for a in arrays)
        target.expect(lambda *xs: tuple(x.astype(half) for x in xs), *arrays, expected=expected)

    def test_a_cast_to_float16_and_back_is_not_dropped(self, target: Target) -> None:
        target.require(F16)
        x, expected = np.array([[70000, 1 + 2**-12], [np.inf, 1]], np.float32)
        target.expect(lambda x: x.astype(np.float16).astype(np.float32), x, expected=expected)

    @halves
    def test_sums_accumulate_in_float32(self, target: Target, half: Any) -> None:
        def function(x: Any, ones: Any) -> Any:
            return x.mean(), ones.sum(0)

        expected = np.array(32, half), np.full(2, 4096, half)
        target.expect(
            function, np.full(4096, 32, half), np.ones((4096, 2), half), expected=expected
        )
