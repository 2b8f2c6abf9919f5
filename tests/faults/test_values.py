"""Small programs that some public compiler once got wrong, with their right values."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from targets import Target, normal
from windows import conv

import treadle
from treadle.testing.conformance._target import assert_same

INF, NAN, LEAST = np.inf, np.nan, np.iinfo(np.int64).min
OPTIMISED = Target("reference", "default")


def f32(values):
    return np.array(values, np.float32)


def f16(values):
    return np.array(values, np.float16)


def i64(values):
    return np.array(values, np.int64)


@treadle.op
def counted(like, first):
    """Positions that the kernel computes. NumPy itself would do all the work on an `np.arange`."""
    return treadle.ops.arange(like.shape[0], first)


# Each row is a function, its arguments and its results.
ROWS = {
    # tinygrad #5002
    "padding is not divided": (
        lambda a, b: np.pad(a / b, ((0, 0), (1, 0))).reshape(-1),
        (f32([[2, 4]]), f32([[1, 2]])),
        f32([0, 2, 2]),
    ),
    # tinygrad #1223
    "padding is not raised": (lambda x: np.pad(np.exp(x), 1), (f32([0]),), f32([0, 1, 0])),
    # tvm-ffi #645
    "constants that differ are not merged": (
        lambda x: (x + np.float32([1, 2])) * (x + np.float32([3, 4])),
        (f32([1, 1]),),
        f32([8, 15]),
    ),
    # TVM #17249
    "NaN is selected": (lambda x: np.where(x > 0, x, NAN), (f32([1, -1]),), f32([1, NAN])),
    "the two zeros are not merged": (lambda x: 1 / (x * 0.0) - 1 / (x * -0.0), (f32(1),), f32(INF)),
    # tinygrad #17087
    "a cast there and back overflows": (
        lambda x: x.astype(np.float16).astype(np.float32),
        (f32([70000]),),
        f32([INF]),
    ),
    # onnxruntime #28353
    "an empty sum is zero": (lambda x: x.sum(1), (f32([[], [], []]),), f32([0, 0, 0])),
    # TVM #19676
    "rank 0 reduces": (lambda x: np.max(np.sum(x)), (f32([1, 2, 3]),), f32(6)),
    # pytorch #118266
    "argmax finds NaN": (np.argmax, (f32([NAN, 5]),), i64(0)),
    # onnxruntime #10514, in a kernel for one length
    "max finds NaN": (
        lambda x: x.max(1),
        (f32(np.where(np.eye(37), NAN, 1)),),
        f32([NAN] * 37),
    ),
    # pytorch #197089
    "a variance does not cancel": (np.var, (f32(1e5 + np.tile([-1, 1], 512)),), f32(1)),
    # tinygrad #4327
    "a mean of halves does not overflow": (np.mean, (f16([32] * 4096),), f16(32)),
    # tinygrad #3005
    "a sum of halves does not stall": (
        lambda x: x.sum(0),
        (f16([[1, 1]] * 4096),),
        f16([4096, 4096]),
    ),
    # Triton #619 and #4676
    "integer division rounds down and never traps": (
        lambda a, b: np.stack([a // b, a % b]),
        (i64([-7, 7, -7, 7, -7, 7, LEAST]), i64([2, -2, -2, 2, 0, 0, -1])),
        i64([[-4, -4, 3, 3, 0, 0, LEAST], [1, -1, -1, 1, 0, 0, 0]]),
    ),
    # pytorch #186057
    "positions are scaled in 64 bits": (
        lambda i: np.stack([65536 * k - 3_000_000_000 for k in (i, counted(i, first=45777))]),
        (i64(range(45777, 45800)),),
        i64([[65536 * i - 3_000_000_000 for i in range(45777, 45800)]] * 2),
    ),
    # pytorch #186281
    "a product with zero is computed": (
        lambda x: x * 0,
        (f32([INF, NAN, -2]),),
        f32([NAN, NAN, -0.0]),
    ),
    # XLA #42732
    "inverse functions do not cancel": (
        lambda x, y: np.stack([np.log(np.exp(x)), np.sqrt(y * y)]),
        (f32(100), f32(1e20)),
        f32([INF, INF]),
    ),
    # pytorch #187935
    "zero has a sign": (np.signbit, (f32([-0.0, 0.0]),), np.array([True, False])),
    "a running sum starts at its first element": (
        np.cumsum,
        (f32([-0.0] * 33 + [0.0]),),
        f32([-0.0] * 33 + [0.0]),
    ),
    "of two zeros, a maximum is the second": (
        lambda x: np.maximum(x, -x),
        (f32([-0.0, 0.0] * 9),),
        f32([0.0, -0.0] * 9),
    ),
    # C leaves these open, and AVX-512 gives all ones.
    "a float out of range is a defined integer": (
        lambda x: x.astype(np.uint32),
        (f32([-2.5, INF, NAN, 3e9]),),
        np.uint32([2**32 - 2, 0, 2**31, 3e9]),
    ),
}


def assert_all_same(names, found, expected):
    for name, got, wanted in zip(names, found, expected, strict=True):
        try:
            assert_same(np.asarray(got), np.asarray(wanted))
        except AssertionError:
            pytest.fail(f"{name}: {got!r} should be {wanted!r}")


def every_row(arguments):
    """No two rows share an operand, so none is fused with another."""
    return tuple(row[0](*own) for row, own in zip(ROWS.values(), arguments, strict=True))


def test_each_row_has_its_value(target):
    _, arguments, expected = zip(*ROWS.values(), strict=True)
    if target.runs:
        assert_all_same(ROWS, target.jit(every_row)(arguments), expected)
    else:
        assert all(kernel.binary for kernel in target.jit(every_row).lower(arguments).kernels)


def test_each_row_has_its_value_when_its_operands_are_folded():
    constant = treadle.op(lambda like, name, k: treadle.ops.constant(ROWS[name][1][k]))

    def function(like):
        counts = ((name, len(row[1])) for name, row in ROWS.items())
        return every_row([[constant(like, name=n, k=k) for k in range(c)] for n, c in counts])

    assert_all_same(ROWS, OPTIMISED.jit(function)(f32(0)), [row[2] for row in ROWS.values()])


# onnxruntime #10514
def nan_in_each_place(length):
    return np.where(np.eye(length, dtype=bool), f32(NAN), normal(length, length))


def test_nan_wins_from_each_place_at_each_length(device):
    compiled = device.jit(lambda x: (x.max(1), x.argmax(1)), dynamic=True)
    is_slow = device.backend == "reference:kernels"
    for length in (2, 33, 70) if is_slow else range(2, 71):
        peaks, places = compiled(nan_in_each_place(length))
        assert np.isnan(peaks).all()
        assert places.tolist() == [*range(length)]


@pytest.mark.long
def test_nan_wins_from_each_place_in_a_kernel_for_each_length(device):
    arrays = [nan_in_each_place(length) for length in range(2, 71)]
    peaks = device.jit(lambda arrays: [x.max(1) for x in arrays])(arrays)
    assert np.isnan(np.concatenate(peaks)).all()


# pytorch #145061
@pytest.mark.slow
def test_two_million_values_are_normalised_without_drift(device):
    def normalised(x):
        centred = x - x.mean()
        return centred / np.sqrt((centred * centred).mean())

    x = normal(2**21)
    np.testing.assert_allclose(device.jit(normalised)(x), normalised(x.astype(float)), 0, 1e-5)


# onnxruntime #28107
@pytest.mark.long
def test_a_row_past_two_gibibytes_is_reached(device):
    def last_row(table, rows):
        return table[-1], table[rows][0], table[::-1][0, ::-1], table[:, 7].max()

    table = np.zeros((32769, 65536), np.uint8)
    table[-1] = np.arange(65536) % 251
    device.expect(last_row, table, i64([32768]))


def test_arithmetic_on_extents_is_not_cut_to_64_bits():
    def function(x):
        n = len(x)
        return x[0] + n * (n + 1) * (2 * n + 1) % 1_000_003 + n * 2**62 % 7

    compiled = treadle.jit(function, backend="cpu", dynamic=True)
    for length in (0, 3_000_000):
        x = np.zeros(length + 1, np.int32)
        assert compiled(x) == function(x)


INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


def as_integer(number, dtype):
    """The rule of docs/types.md, in Python's integers."""
    limit = 2 ** (8 * max(4, dtype.itemsize) - 1)
    whole = -limit if math.isnan(number) else int(min(max(number, -limit), 2 * limit))
    if whole >= limit and dtype not in (np.uint32, np.uint64):
        whole = -limit
    return np.uint64(whole % 2**64).astype(dtype)


def check_casts(target, sources, integers):
    edges = 2.0 ** np.array([7, 8, 15, 16, 31, 32, 63, 64])[:, None]
    near = [edges * [1 - 2**-53, 1 - 2**-24, 1, 1 + 2**-23, 1.3], edges + np.array([-0.5, 0.5])]
    sizes = np.concatenate([[0, 0.9, 1, 300.7, 1e30, INF, NAN], *map(np.ravel, near)])
    with np.errstate(over="ignore"):
        arrays = [np.concatenate([sizes, -sizes]).astype(dtype) for dtype in sources]
    expected = [[as_integer(float(n), d) for n in x] for x in arrays for d in integers]
    target.expect(
        lambda *xs: tuple(x.astype(dtype) for x in xs for dtype in integers),
        *arrays,
        expected=tuple(map(np.array, expected)),
    )


def test_any_float_becomes_a_defined_integer_in_the_reference():
    check_casts(OPTIMISED, [np.float16, bfloat16, np.float32, np.float64], INTEGERS)


@pytest.mark.slow
def test_any_float_becomes_the_same_integer_on_each_device(device):
    """An unsigned cast goes through the signed one."""
    check_casts(device, [np.float32, np.float64], INTEGERS[5:])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_running_product_does_not_overflow_after_a_zero(backend):
    Target(backend).expect(np.cumprod, f32([0] + [3] * 300))


def rewritable(x):
    """Each invites an identity that holds for real numbers, and not for floats."""
    one = x.dtype.type(1)
    return (
        *(x - x, x / x, x + 0, 0 - x, x * -1, 0 / x, (x + one) - one, x * 3 / 3, x / 3, x / 2**-3),
        *(x * 2**15 * 2**-15, np.sqrt(x) ** 2, np.sqrt(x**2), 1 / (1 / x), np.where(x < 0, -x, x)),
        *(x == x, ~(x < 1), np.where(x > 0, x, 0), np.minimum(x, INF), x**0, x**1, x**-1, x**0.5),
        *(x.astype(np.float16).astype(x.dtype), x.astype(bool).astype(x.dtype)),
    )


def extremes(dtype):
    info = finfo(dtype)
    sizes = f32([0, 0.1, 1, 3, INF, NAN]).astype(dtype)
    sizes = np.concatenate([sizes, np.array([info.max, info.tiny, info.smallest_subnormal], dtype)])
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_no_pass_uses_an_identity_of_real_numbers(dtype):
    OPTIMISED.expect(rewritable, extremes(dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_no_pass_uses_an_identity_of_unbounded_integers(dtype):
    def function(x):
        return x // x, x % x, x * 4 // 4, x + 1 > x, x // 0, x % 0, x.astype(np.int8).astype(dtype)

    limits = np.iinfo(dtype)
    OPTIMISED.expect(function, np.array([limits.min, 0, 1, 7, limits.max], dtype))


@pytest.mark.slow
def test_division_by_a_constant_rounds_down(device):
    """An emitter or a compiler may turn these into shifts, masks and products."""

    def function(x):
        return np.stack(
            [f(x, k) for f in (np.floor_divide, np.remainder) for k in (4, -4, 7, -1, 0)]
        )

    device.expect(function, i64([LEAST, -9, -8, -1, 0, 9, ~LEAST]))


@pytest.mark.slow
def test_padding_stays_zero_in_every_consumer(device):
    """The reciprocal of padding would be infinite."""

    def function(x, w):
        padded = np.pad(1 / x[0, 0], ((1, 2), (2, 1)))
        return conv(1 / x, w, pad=1), padded @ padded.T, padded.sum(1), padded.cumsum(0)

    shape = (2, 32, 46, 47) if device.backend == "cpu" else (1, 3, 9, 10)
    x, w = np.abs(normal(*shape)) + 1, normal(shape[1], shape[1], 3, 3) / 16
    device.check(function, x, w)
    if device.backend == "cpu":
        fast = treadle.jit(function, pipeline="fast")
        assert "winograd" in [kernel.ir.label for kernel in fast.lower(x, w).kernels]
        device.check(function, x, w, compiled=fast)


@pytest.mark.slow
def test_a_variance_in_one_pass_does_not_cancel():
    def function(x):
        return ((x - x.mean(1, keepdims=True)) ** 2).mean(1)

    x = f32(1e5 + np.stack([np.tile([-1, 1], 2**16), normal(2**17)]))
    got = treadle.jit(function, backend="cpu")(x)
    np.testing.assert_allclose(got, x.var(1, float), rtol=1e-3)
    # On sorted data, a running mean that kept the offset would stall.
    ramp = f32(1e5 + np.linspace(-1, 1, 2**17))
    got = treadle.jit(lambda x: x.var(), backend="cpu")(ramp)
    np.testing.assert_allclose(got, ramp.var(dtype=float), rtol=1e-5)
