"""Vector code gives NumPy's bits for every exact op, whatever the widths of its types."""

import platform

import numpy as np
import pytest

import treadle
from treadle import ops
from treadle.ir import DType, Op

slow = pytest.mark.slow
INTEGER_OPS = [op for op in Op if "i" in op.kinds and op not in (Op.CAST, Op.BITCAST, Op.SELECT)]
FLOAT_OPS = [Op.FLOOR, Op.CEIL, Op.RINT, Op.FMOD, Op.FLOOR_MOD, Op.FLOOR_DIV]
COUNT = 4096  # a multiple of every vector, so that no tail is compiled


@pytest.fixture(params=["", "-mno-avx"])
def each_instruction_set(request, monkeypatch):
    if request.param and platform.machine() != "x86_64":
        pytest.skip("the flag is for x86")
    monkeypatch.setenv("CC", f"cc {request.param}")


def integers(dtype, seed):
    """The extremes, and then numbers of every size, sorted so that whole vectors are small."""
    limits, random = np.iinfo(dtype), np.random.default_rng(seed)
    ends = np.array([limits.min, limits.max, 0, 1, 2, 7, limits.max - 1, limits.min + 1], dtype)
    ends = np.concatenate([ends, -ends])
    bits = random.integers(limits.min, limits.max, COUNT - 256, dtype, endpoint=True)
    shifts = np.sort(random.integers(0, limits.bits, bits.size)).astype(dtype)
    if seed:
        shifts[::2] = np.maximum(shifts, random.permutation(shifts))[::2]
    return np.concatenate([ends.repeat(16) if seed else np.tile(ends, 16), bits >> shifts])


def check(chosen, a, b, divisors=()):
    def operands(op, x, y):
        return [x, y, x][: op._arity]

    divisions = [(op, d) for op in (Op.FLOOR_DIV, Op.FLOOR_MOD) for d in divisors]

    @treadle.op
    def function(x, y):
        results = [ops.elementwise(op, *operands(op, x, y)) for op in chosen]
        return results + [ops.elementwise(op, x, divisor) for op, divisor in divisions]

    calls = [(op, operands(op, a, b)) for op in chosen]
    calls += [(op, [a, np.array(divisor, a.dtype)]) for op, divisor in divisions]
    for got, (op, given) in zip(treadle.jit(function)(a, b), calls, strict=True):
        expected = op.evaluate(given, DType.of(got.dtype))
        np.testing.assert_array_equal(got, expected, op.text)
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]), op.text)


@slow
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_integer_ops(dtype):
    check(INTEGER_OPS, integers(dtype, 0), integers(dtype, 1), divisors=[7, 16])


@slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_rounding_and_remainders_of_floats(each_instruction_set, dtype):
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    ends = [0, 0.5, 2.5, 0.1, limits.max, limits.smallest_subnormal * 3, np.inf, np.nan]
    ends = np.array([*ends, *np.negative(ends)], dtype)
    count = COUNT - 256
    b = np.ldexp(random.normal(size=count), random.integers(limits.minexp - 20, 30, count))
    b[::2] = random.normal(size=count // 2)
    quotients = np.ldexp(random.normal(size=count), np.sort(random.integers(-2, 32, count)))
    quotients[::3] = np.rint(quotients[::3])  # the rounded quotient may then be one too large
    a = np.concatenate([np.tile(ends, 16), quotients * b.astype(dtype)], dtype=dtype)
    check(FLOAT_OPS, a, np.concatenate([ends.repeat(16), b], dtype=dtype))


def test_masks_of_different_widths_combine(target):
    def function(narrow, flags):
        wide = narrow * np.float64(1.5)
        either = (narrow > 3) ^ (wide.astype(np.float32) < -9) | flags
        return np.where(either, narrow, 5), np.where(flags, wide, 0).astype(np.int16), either

    narrow = integers(np.int8, 0)[:1003]
    flags = integers(np.int8, 1)[:1003] > 0
    target.check(function, narrow, flags, exact=True)
    target.check(lambda x: x * 1.5 > 2, narrow, exact=True)  # in as many lanes as it has bytes


@slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_and_roots_that_the_type_holds_are_exact(dtype):
    pairs = [(b, n) for b in range(2, 200) for n in range(60) if b**n < 2 ** np.finfo(dtype).nmant]
    base, exponent = np.array(pairs, dtype).T
    function = treadle.jit(lambda b, n: ((-b) ** n, np.cbrt(b * b * b), np.hypot(3 * b, 4 * b)))
    powers = np.array([(-b) ** n for b, n in pairs], dtype)
    np.testing.assert_equal(function(base.copy(), exponent.copy()), (powers, base, 5 * base))


def test_arithmetic_around_a_gather_stays_in_vectors():
    def blend(table, places, x):
        return np.sqrt(table[places] * x + 1) - table[places // 2]

    table, x = np.arange(50, dtype=np.float32), np.linspace(0, 1, 67, dtype=np.float32)
    places, compiled = np.arange(-33, 34, dtype=np.int32), treadle.jit(blend, backend="cpu")
    np.testing.assert_allclose(compiled(table, places, x), blend(table, places, x), atol=1e-5)
    assert "f32x" in compiled.lower(table, places, x).kernels[-1].source
    places[-1] = 50  # in the masked tail
    with pytest.raises(treadle.InputError, match="out of range"):
        compiled(table, places, x)
