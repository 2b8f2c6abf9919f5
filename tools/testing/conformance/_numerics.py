"""Every operation: special values, integer corners and the accuracy of elementary functions."""

import math
from typing import Any

import numpy as np
import pytest

from treadle import op, ops
from treadle.ir import Array, DType, Op, Value
from treadle.testing.conformance._target import Target, assert_same, normal

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 7, 1e-40, 1e30, -1e30, np.inf, -np.inf, np.nan]


def pairs(values: Any, dtype: Any) -> Any:
    return (grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2))


def _operands(each: Op, a: Any, b: Any, test: Any) -> list[Any]:
    return [test, a, b] if each is Op.SELECT else [a, b, a][: each._arity]


class NumericsTests:
    @pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "bool"])
    def test_every_op_means_what_the_ir_says(self, target: Target, dtype: str) -> None:
        kind = DType(dtype).kind
        every = [each for each in Op if kind in each.kinds and each not in (Op.CAST, Op.BITCAST)]
        bits = DType(f"int{8 * DType(dtype).itemsize}")

        @op
        def function(a: Value, b: Value, test: Value) -> list[Value]:
            results = [ops.elementwise(each, *_operands(each, a, b, test)) for each in every]
            return results + [ops.bitcast(a, bits) for _ in range(kind in "uf")]

        def compare(got: Array, expected: Array) -> None:
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, expected, rtol=16 * np.finfo(got.dtype).eps)
            else:
                assert_same(got, expected)

        values = (
            np.array([-2.75, -0.625, 0.125, 0.875, 1.5, 3]) if kind == "f" else range(-7, 35, 7)
        )
        a, b = pairs(np.array(values).astype(dtype), dtype)
        test = np.arange(len(a)) % 2 == 0
        expected = []
        for each in every:
            operands = _operands(each, a, b, test)
            result = each._result([DType.of(operand.dtype) for operand in operands])
            expected.append(each.evaluate(operands, result))
        expected += [a.view(bits.numpy) for _ in range(kind in "uf")]
        target.expect(function, a, b, test, expected=tuple(expected), compare=compare)

    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_float_arithmetic_has_numpys_bits(self, target: Target, dtype: Any) -> None:
        def arithmetic(a: Any, b: Any) -> Any:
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
    def test_integer_arithmetic_wraps_and_never_traps(self, target: Target, dtype: Any) -> None:
        def arithmetic(a: Any, b: Any) -> Any:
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

    def test_nan_wins_a_reduction_from_any_place(self, target: Target) -> None:
        x = np.where(np.eye(70, dtype=bool), np.float32("nan"), normal(70, 70))
        target.check(lambda x: (x.max(1), x.min(0), x.argmax(1)), x, exact=True)

    def test_booleans_and_integers_reduce(self, target: Target) -> None:
        x = (normal(9, 70) * 50).astype(np.int8)
        target.check(lambda x: (x.sum(1), (x > 90).any(0), (x > 0).sum(), x.T @ x), x, exact=True)

    def test_variance_survives_a_large_mean(self, device: Target) -> None:
        assert device.jit(lambda x: x.var())((1e5 + np.tile([-1, 1], 512)).astype("f4")) == 1

    def test_elementary_functions_are_within_four_ulp(self, device: Target) -> None:
        exact: dict[Op, Any] = {Op.EXP: np.exp, Op.LOG: np.log, Op.TANH: np.tanh}
        exact[Op.ERF] = np.vectorize(math.erf)
        every = np.arange(0, 2**32, 20_011, dtype=np.uint64).astype(np.uint32).view(np.float32)
        ramp = np.linspace(-105, 90, 100_000, dtype=np.float32)
        x = np.concatenate([every, ramp, normal(100_000), np.array(SPECIAL, np.float32)])
        results = device.jit(op(lambda x: [ops.elementwise(each, x) for each in exact]))(x)
        for got, (each, function) in zip(results, exact.items(), strict=True):
            with np.errstate(all="ignore"):
                expected = function(x.astype(np.float64))
                rounded = expected.astype(np.float32)
            finite, zero = np.isfinite(rounded), x == 0
            np.testing.assert_array_equal(got[~finite], rounded[~finite], each.text)
            np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(rounded[zero]))
            error = np.abs(got[finite] - expected[finite]) / np.spacing(np.abs(rounded[finite]))
            assert error.max() <= 4, each.text

    def test_an_index_may_need_64_bits(self, target: Target) -> None:
        @op
        def function(x: Value) -> Value:
            return ops.elementwise(Op.ADD, x, ops.arange(70, -3_000_000_000, 2**26))

        x = np.arange(70)
        target.expect(function, x, expected=x - 3_000_000_000 + x * 2**26)
