"""Every dtype on every target, and the rounding of the 16-bit floats."""

import math
import platform
import shutil
from fractions import Fraction

import attrs
import ml_dtypes
import numpy as np
import pytest
from targets import Target, layer_norm, listed, normal, softmax

import treadle
from treadle import IRError, UnsupportedError, ops
from treadle.ir import DType, Input, Op, Reduce, Shuffle, TensorType
from treadle.runtime._selection import select_device

F16, BF16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
EVERY = [dtype.numpy for dtype in DType]
halves = pytest.mark.parametrize("half", [F16, BF16], ids=str)
slow = pytest.mark.slow


def every_value(half):
    return np.arange(2**16, dtype=np.uint16).view(half)


def assert_same(got, expected):
    """The same type and bits, but for the payload and the sign of a NaN."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    got, expected = (np.atleast_1d(array) for array in (got, expected))
    with np.errstate(invalid="ignore"):
        number = expected == expected
        np.testing.assert_array_equal(got == got, number)
    bits = f"u{got.itemsize}"
    np.testing.assert_array_equal(got.view(bits)[number], expected.view(bits)[number])


def check(target, function, *arguments, expected=None, compare=assert_same):
    if not target.runs:
        return target.check(function, *arguments)
    with np.errstate(all="ignore"):
        expected = function(*arguments) if expected is None else expected
    results = listed(target.jit(function)(*arguments))
    for got, wanted in zip(results, listed(expected), strict=True):
        compare(got, np.asarray(wanted))
    return None


def assert_next_to(got, expected):
    """At most one step apart."""
    assert got.dtype == expected.dtype
    with np.errstate(all="ignore"):
        near = (got == expected) | (np.nextafter(got, expected) == expected)
        assert (near | (np.isnan(got) & np.isnan(expected))).all()


def test_every_dtype_computes(target):
    def function(*arrays):
        return tuple(np.where(x[::-1] < x, x * x + x, np.maximum(x, x[::-1])) for x in arrays)

    check(target, function, *(np.abs(normal(37) * 9).astype(dtype) for dtype in EVERY))


@slow
@pytest.mark.parametrize("dtype", EVERY, ids=str)
def test_every_dtype_converts_moves_and_reduces(target, dtype):
    def function(x, rows):
        moved = np.concatenate([x.T[:5, :5], np.take(x, rows, 0)], 1)
        return *(x.astype(other) for other in EVERY), moved, x.max(1), x.argmin(1)

    check(target, function, np.abs(normal(5, 37) * 30).astype(dtype), np.int32([4, 0, -1, 2, 2]))


def operands(half):
    info = ml_dtypes.finfo(half)
    edges = [0, 1, 3, info.eps, info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan]
    edges = np.array([float(edge) for edge in edges])
    special = np.meshgrid(*[np.concatenate([edges, -edges]).astype(half)] * 2)
    random = np.random.default_rng(0).choice(every_value(half), (2, 1001))
    return [
        np.concatenate([special[k].ravel(), random[k], normal(1001, seed=k).astype(half)])
        for k in (0, 1)
    ]


@halves
def test_each_operation_rounds_once_as_in_numpy(target, half):
    def function(a, b):
        tiny = a.dtype.type(2.0**-20)
        return (a * b - b) / (a + 0.1), np.sqrt(a), a / tiny, np.where(a <= b, -a, np.abs(b))

    check(target, function, *operands(half))


@slow
@halves
def test_the_rarer_operations_have_numpys_bits(target, half):
    def function(a, b):
        return (
            *(a // b, a % b, a * 0, a**2, np.rint(a), np.floor(a), np.ceil(a), np.sign(a) + 0),
            *(np.maximum(a, b) + 0, np.minimum(a, 1), a != b, np.isinf(a), np.signbit(-b)),
        )

    check(target, function, *operands(half))


@slow
@halves
def test_elementary_functions_are_within_one_step(target, half):
    def function(x):
        return np.exp(x), np.log(x), np.tanh(x), x**3

    x = every_value(half)[::7]
    with np.errstate(all="ignore"):
        expected = tuple(y.astype(half) for y in function(x.astype(np.float64)))
    check(target, function, x, expected=expected, compare=assert_next_to)


def check_conversions(target, half, stride):
    """Each value widens exactly; each tie between two, and its neighbours, round correctly."""
    x = every_value(half)[::stride]
    limit = int(np.array(np.inf, half).view(np.uint16))
    low = np.arange(limit, dtype=np.uint16)[::-stride]
    below, above = (bits.view(half).astype(np.float64) for bits in (low, low + 1))
    ties = (below + np.minimum(above, 2.0 ** ml_dtypes.finfo(half).maxexp)) / 2
    rounded = np.concatenate([low, low + low % 2, low + 1]).view(half)
    special = [np.inf, np.nan, 0, 3.4e38, 1e-45]
    rounded = np.concatenate([rounded, np.array([np.inf, np.nan, 0, np.inf, 0], half)])

    def around(dtype):
        tie = ties.astype(dtype)
        near = np.concatenate([np.nextafter(tie, 0), tie, np.nextafter(tie, np.inf), special])
        return np.concatenate([near, -near]).astype(dtype)

    def function(x, singles, doubles):
        return x.astype(np.float32), singles.astype(x.dtype), doubles.astype(x.dtype)

    with np.errstate(invalid="ignore"):
        expected = x.astype(np.float32), *[np.concatenate([rounded, -rounded])] * 2
    check(target, function, x, around(np.float32), around(np.float64), expected=expected)


@halves
def test_floats_round_to_nearest_even(target, half):
    check_conversions(target, half, 13 if "oclgrind" in str(target) else 1)


@slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("flags", ["", "-mno-avx512f", "-mno-avx"])
def test_conversions_with_each_compiler_and_instruction_set(monkeypatch, compiler, flags):
    if not shutil.which(compiler) or (flags and platform.machine() != "x86_64"):
        pytest.skip(f"{compiler} {flags} is not available")
    monkeypatch.setenv("CC", f"{compiler} {flags}")
    for target in (Target("cpu"), Target("cpu", "minimal")):
        check_conversions(target, F16, 1)
    check_conversions(Target("cpu"), BF16, 1)


def nearest(integer, half):
    step = 2 ** max(0, abs(integer).bit_length() - ml_dtypes.finfo(half).nmant - 1)
    rounded = round(Fraction(integer, step)) * step
    return rounded if abs(rounded) <= float(ml_dtypes.finfo(half).max) else integer * math.inf


@halves
def test_integers_round_once(target, half):
    first = 2 ** (ml_dtypes.finfo(half).nmant + 1)
    ties = [(first + odd) << shift for odd in (1, 3, first - 1) for shift in range(57)]
    near = [0, *(sign * tie + step for tie in ties for sign in (1, -1) for step in (-1, 0, 1))]
    arrays = []
    for dtype in (np.int16, np.int32, np.uint32, np.int64, np.uint64):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        arrays.append(np.array([low, high, *(n for n in near if low <= n <= high)], dtype))
    expected = tuple(np.array([float(nearest(int(n), half)) for n in a], half) for a in arrays)
    check(target, lambda *xs: tuple(x.astype(half) for x in xs), *arrays, expected=expected)


def test_a_cast_to_float16_and_back_is_not_dropped(target):
    x, expected = np.float32([70000, 1 + 2**-12]), np.float32([np.inf, 1])
    check(target, lambda x: x.astype(np.float16).astype(np.float32), x, expected=expected)


@halves
def test_sums_accumulate_in_float32(target, half):
    def function(x, ones):
        return x.mean(), ones.sum(0)

    expected = np.array(32, half), np.full(2, 4096, half)
    check(target, function, np.full(4096, 32, half), np.ones((4096, 2), half), expected=expected)


@treadle.op
def normalised(x):
    epsilon = ops.constant(2.0**-10, x.dtype)
    return ops.Softmax(x, (1,)).output(), ops.Standardise(x, epsilon, (1,)).output()


@slow
@halves
def test_statistics_scans_and_norms_round_only_their_results(target, half):
    def plain(x):
        return x.var(1), (x * 256).std(1), np.cumsum(x, 1), np.logaddexp.reduce(x, 1)

    def function(x):
        return *plain(x), treadle.reduce(ops.Welford(), x, axis=1)[0], *normalised(x)

    # Whole rows of two values: no result is a small difference that float32 would blur.
    x = np.where(normal(3, 2500) > 0.5, 9, 4).astype(half)
    wide = x.astype(np.float64)
    centred = wide - wide.mean(1, keepdims=True)
    standard = centred / np.sqrt(wide.var(1, keepdims=True) + 2.0**-10)
    expected = tuple(y.astype(half) for y in (*plain(wide), wide.mean(1), softmax(wide), standard))
    check(target, function, x, expected=expected, compare=assert_next_to)


@halves
def test_widening_adds_no_kernel_to_a_norm(half):
    x = normal(8, 100).astype(half)
    for function, arguments in [
        (softmax, [x]),
        (layer_norm, [x, x[0], x[1]]),
        (lambda x: normalised(x)[0], [x]),
        (lambda x: normalised(x)[1], [x]),
        (lambda x: x.var(1), [x]),
    ]:
        assert len(treadle.jit(function).lower(*arguments).kernels) == 1


def test_a_node_that_would_sum_in_16_bits_is_refused():
    x = Input(TensorType(DType.FLOAT16, (5,))).output()
    with pytest.raises(IRError, match="cannot accumulate in float16"):
        Reduce(ops.Fold(Op.ADD), (x,), (0,))


@halves
def test_promotion_is_numpys(half):
    def function(x, scale, *others):
        mixed = (x + other for other in others)
        return *mixed, x * scale, x + 3, x @ x, np.dot(x, x), np.clip(x, 0, 1), x.mean(dtype=BF16)

    arguments = np.ones(4, half), 0.1, *(np.ones(4, dtype) for dtype in EVERY)
    check(Target("reference"), function, *arguments)


def test_the_two_types_share_no_program():
    add = treadle.jit(lambda x: x + x)
    keys = {add.lower(np.zeros(3, dtype)).key for dtype in (F16, BF16, np.uint16)}
    assert len(keys) == 3


@halves
def test_the_debug_pipeline_compares_halves(half):
    x = normal(4, 300).astype(half)
    plain = treadle.jit(softmax, backend="reference")(x)
    assert_next_to(treadle.jit(softmax, backend="reference", pipeline="debug")(x), plain)


@slow
@halves
def test_a_shuffle_keeps_the_bits(target, half):
    @treadle.kernel
    def swap(k, x):
        y, thread = k.output(x.dtype, x.shape), k.thread(32)
        k.store(y[thread], Shuffle(k.load(x[thread]), 1))
        return y

    x = normal(32).astype(half)
    check(target, swap, x, expected=x[np.arange(32) ^ 1])


@pytest.mark.parametrize(
    ("dtype", "traits"), [(np.float64, {"float64": False}), (BF16, {"lacks": (DType.BFLOAT16,)})]
)
def test_a_type_that_the_device_lacks_is_named(target, monkeypatch, dtype, traits):
    if target.backend == "reference":
        target = Target("reference:kernels")  # a graph is evaluated by NumPy, which lacks none
    device = select_device(target.backend)
    lacking = attrs.evolve(device.traits, **traits)
    monkeypatch.setattr(type(device), "traits", property(lambda _: lacking))
    inside = target.jit(lambda x: (x.astype(dtype) / 3).astype(x.dtype))
    for function, x in ((target.jit(np.negative), np.ones(3, dtype)), (inside, normal(3))):
        with pytest.raises(UnsupportedError, match=f"needs {np.dtype(dtype)}, which the device"):
            function.lower(x)
    assert target.jit(np.negative).lower(normal(3)).kernels
