"""The functions of `treadle.ops` that the front ends share, called directly."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from treadle import InputError, UnsupportedError, ops
from treadle.ir import DType, Graph, Input, Op, TensorType
from treadle.ops import Samples, Window

FLOATS = np.array([-np.inf, -800, -2.5, -0.5, -0.0, 0, 0.5, 2.5, 800, np.inf, np.nan, -np.nan])
INTEGERS = np.array([-128, -7, -1, 0, 2, 127], np.int8)
BOOLEANS = np.array([False, True])


def run(build, *arrays):
    """The results of `build` on the arrays, by the meaning of graph IR."""
    inputs = tuple(Input(TensorType(DType.of(a.dtype), a.shape)).output() for a in arrays)
    built = build(*inputs)
    results = Graph(inputs, built if isinstance(built, tuple) else (built,)).evaluate(arrays, {})
    return results if isinstance(built, tuple) else results[0]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def assert_same(got, expected):
    """Equal in dtype and value, and in the sign of each zero."""
    np.testing.assert_array_equal(got, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("x", [FLOATS, FLOATS.astype(np.float16), INTEGERS], ids=lambda x: x.dtype)
@pytest.mark.parametrize("name", ["isnan", "isinf", "sign", "signbit", "trunc"])
def test_a_function_of_one_operand_is_numpys(name, x):
    expected = getattr(np, name)(x)
    assert_same(
        run(getattr(ops, name), x), expected.astype(x.dtype) if name == "trunc" else expected
    )


@pytest.mark.parametrize(
    ("name", "x"),
    [
        *((name, FLOATS) for name in "add subtract multiply divide copysign fmod".split()),
        *((name, FLOATS) for name in "equal less less_equal".split()),
        *((name, INTEGERS) for name in "bitwise_and bitwise_or fmod".split()),
    ],
)
def test_a_function_of_two_operands_is_numpys(name, x):
    with np.errstate(all="ignore"):
        assert_same(run(getattr(ops, name), x[:, None], x), getattr(np, name)(x[:, None], x))


def test_choices_and_limits_are_numpys():
    x = FLOATS
    assert_same(run(lambda v: ops.where(ops.less(v, 1), v, 7), x), np.where(x < 1, x, 7))
    assert_same(run(lambda v: ops.clip(v, -1, 2), x), np.clip(x, -1, 2))
    got = run(lambda a, b: ops.ignoring_nan(Op.MAX, a, b), x[:, None], x)
    np.testing.assert_array_equal(got, np.fmax(x[:, None], x))
    assert ops.finite_range(DType.FLOAT16) == (-65504, 65504)
    assert ops.finite_range(DType.INT8) == (-128, 127)


@pytest.mark.parametrize(
    ("op", "function"),
    [(Op.ADD, np.add), (Op.MUL, np.multiply), (Op.MIN, np.minimum), (Op.LT, np.less)],
)
def test_ufunc_takes_booleans_as_numpy_does(op, function):
    x = BOOLEANS
    assert_same(run(lambda a, b: ops.ufunc(op, a, b), x[:, None], x), function(x[:, None], x))


def test_ufunc_refuses_an_op_with_no_meaning_for_the_dtype():
    with pytest.raises(UnsupportedError, match="sqrt of int8"):
        run(lambda x: ops.ufunc(Op.SQRT, x), INTEGERS)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (ops.sigmoid, special.expit),
        (ops.softplus, lambda x: np.logaddexp(x, 0)),
        (ops.gelu, lambda x: x * special.ndtr(x)),
        (
            lambda x: ops.gelu(x, approximate=True),
            lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
        ),
        (lambda x: ops.log_softmax(x, [0]), special.log_softmax),
    ],
)
def test_an_activation_rounds_once(function, oracle, dtype):
    x = np.array([-800, -2.5, -0.5, 0, 0.5, 2.5, 800], dtype)
    got = run(function, x)
    assert got.dtype == dtype
    rtol = 2**-11 if dtype is np.float16 else 1e-13
    np.testing.assert_allclose(got, oracle(x.astype(np.float64)), rtol=rtol)


def test_log_softmax_keeps_a_result_close_to_zero():
    got = run(lambda x: ops.log_softmax(x, [-1]), np.array([[30, 0], [1, 1]], np.float32))
    np.testing.assert_allclose(got, [[-np.exp(-30), -30], [-np.log(2)] * 2], rtol=1e-6)


def test_moments_are_the_mean_the_deviations_and_the_variance():
    x = normal(3, 4, 5) + 1e6
    mean, centred, variance = run(lambda v: ops.moments(v, [0, 2]), x)
    np.testing.assert_allclose(mean, x.mean((0, 2), keepdims=True), rtol=1e-14)
    np.testing.assert_allclose(centred, x - mean)
    np.testing.assert_allclose(variance, x.var((0, 2), keepdims=True))


@pytest.mark.parametrize("fold_mean", [False, True])
def test_batch_norm_scales_each_channel(fold_mean):
    x, (mean, variance, scale, bias) = normal(2, 3, 4), abs(normal(4, 3))
    standard = (x - mean[:, None]) / np.sqrt(variance[:, None] + 0.1)

    def norm(source, mean, variance, *affine):
        return ops.batch_norm(source, mean, variance, 0.1, *affine, fold_mean=fold_mean)

    np.testing.assert_allclose(run(norm, x, mean, variance), standard)
    expected = standard * scale[:, None] + bias[:, None]
    np.testing.assert_allclose(run(norm, x, mean, variance, scale, bias), expected)


def patches(x, windows, fill):
    """Over (image, row, column, down, across)."""
    padded = np.pad(x, [(0, 0), *((w.before, w.after) for w in windows)], constant_values=fill)
    every = sliding_window_view(padded, [w.span for w in windows], (1, 2))
    down, across = windows
    return every[:, :: down.stride, :: across.stride, :: down.dilation, :: across.dilation]


@pytest.mark.parametrize(
    "windows",
    [
        [Window(2, 2), Window(3)],
        [Window(3, 2, 1, 1, 1), Window(2, 3, 2, 2, 1)],
        [Window(3, 2).rounded_up(), Window(40, 40).rounded_up()],
    ],
)
def test_pools_reduce_each_window(windows):
    x = np.round(normal(2, 8, 9)) - 5  # there are ties, and zero would beat every element
    sums = run(lambda v: ops.sum_pool(v, windows), x)
    np.testing.assert_array_equal(sums, patches(x, windows, 0).sum((3, 4)))
    sizes = run(lambda: ops.window_sizes((8, 9), windows, DType.INT32))
    assert (sizes == patches(np.ones_like(x), windows, 0).sum((3, 4))).all()

    maxima, positions = run(lambda v: ops.max_pool(v, windows), x)
    taps = patches(x, windows, -np.inf).reshape(*sums.shape, -1)
    places = patches(np.arange(72).reshape(1, 8, 9), windows, -1).reshape(1, *taps.shape[1:])
    np.testing.assert_array_equal(maxima, taps.max(-1))
    first = taps.argmax(-1, keepdims=True)
    np.testing.assert_array_equal(positions, np.take_along_axis(places, first, -1)[..., 0])


@pytest.mark.parametrize(
    "windows", [[Window(2, 2), Window(1, 3)], [Window(3, 2, 1, 1, 1), Window(2, 3, 2, 2, 1)]]
)
def test_overlap_add_returns_each_tap_to_its_element(windows):
    places = patches(np.arange(2 * 72).reshape(2, 8, 9), windows, 2 * 72)
    terms = normal(*places.shape)
    expected = np.bincount(places.ravel(), terms.ravel(), 2 * 72 + 1)[:-1].reshape(2, 8, 9)
    np.testing.assert_allclose(run(lambda v: ops.overlap_add(v, windows, [8, 9]), terms), expected)


def test_counted_padding_leaves_out_the_room_for_a_partial_window():
    windows = [Window(3, 2, before=1, after=1).rounded_up()]
    sizes = run(lambda: ops.window_sizes([6], windows, DType.INT32, counted_padding=[(1, 1)]))
    assert sizes.tolist() == [3, 3, 3, 2]


def test_a_window_of_nothing_but_padding_covers_no_element():
    windows = [Window(2, before=3)]
    assert run(lambda: ops.window_sizes([2], windows, DType.INT32)).tolist() == [0, 0, 1, 2]
    assert run(lambda x: ops.max_pool(x, windows), np.ones(2))[1].tolist() == [2, 2, 0, 0]


@pytest.mark.parametrize(("last_nan", "expected"), [(False, 1), (True, 3)])
def test_a_nan_wins_a_max_pool(last_nan, expected):
    x = np.array([9, np.nan, 0, np.nan])
    maxima, positions = run(lambda v: ops.max_pool(v, [Window(4)], last_nan=last_nan), x)
    assert np.isnan(maxima).all()
    assert positions.tolist() == [expected]


@pytest.mark.parametrize(
    ("rounding", "oracle"),
    [
        ("floor", np.floor),
        ("ceil", np.ceil),
        ("half_up", lambda at: np.floor(at + 0.5)),
        ("half_down", lambda at: np.ceil(at - 0.5)),
    ],
)
def test_the_nearest_element_follows_the_rounding(rounding, oracle):
    x, places = normal(2, 5), oracle((np.arange(26) - 4) / 4).clip(0, 4).astype(int)
    got = run(lambda v: ops.resize_nearest(v, {-1: Samples(26, -4, 1, 4)}, rounding=rounding), x)
    np.testing.assert_array_equal(got, x[:, places])


def test_a_linear_resize_is_numpys_interp():
    x, old, new = normal(5, 2), 5, 13
    got = run(lambda v: ops.resize(v, {0: Samples(new, old - new, 2 * old, 2 * new)}), x)
    at = (np.arange(new) + 0.5) * old / new - 0.5
    np.testing.assert_allclose(got.T, [np.interp(at, np.arange(old), column) for column in x.T])


def test_a_cubic_resize_reproduces_a_parabola():
    got = run(lambda v: ops.resize(v, {0: Samples(15, 3, 1, 3)}, cubic=-0.5), np.arange(8.0) ** 2)
    np.testing.assert_allclose(got, (1 + np.arange(15) / 3) ** 2)


def test_a_stretched_filter_averages_the_elements_inside():
    x, stretch = normal(10), Fraction(5, 2)
    got = run(lambda v: ops.resize(v, {0: Samples(4, 3, 10, 4, stretch)}, exclude_outside=True), x)
    weights = np.maximum(1 - abs(0.75 + 2.5 * np.arange(4)[:, None] - np.arange(10)) / 2.5, 0)
    np.testing.assert_allclose(got, weights @ x / weights.sum(1))


@pytest.mark.parametrize("length", [5, 12])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_a_fourier_transform_is_numpys(name, length):
    x = normal(8, 3, 1 if name == "rfft" else 2)
    signal = x[..., 0] if name == "rfft" else x[..., 0] + 1j * x[..., 1]
    options = {"inverse": name.startswith("i"), "onesided": "r" in name}
    got = run(lambda v: ops.dft(v, 0, length, **options), x)
    got = got[..., 0] if name == "irfft" else got[..., 0] + 1j * got[..., 1]
    np.testing.assert_allclose(got, getattr(np.fft, name)(signal, length, 0), atol=1e-12)


@pytest.mark.parametrize("offset", [-1, 0, 2])
@pytest.mark.parametrize(("upper", "oracle"), [(True, np.triu), (False, np.tril)])
def test_a_triangle_takes_its_offset_as_an_index_or_a_value(upper, oracle, offset):
    x = normal(2, 3, 4)
    assert_same(run(lambda v: ops.triangle(v, offset, upper=upper), x), oracle(x, offset))
    got = run(lambda v, k: ops.triangle(v, k, upper=upper), x, np.array(offset))
    assert_same(got, oracle(x, offset))


def test_rearrangements_are_numpys():
    x = normal(2, 3, 4)
    assert_same(run(lambda v: ops.swap_axes(v, 0, -1), x), x.swapaxes(0, -1))
    assert_same(run(lambda a, b: ops.stack([a, b], -2), x, -x), np.stack([x, -x], -2))
    assert_same(run(lambda v: ops.stack([v], 1), x), x[:, None])
    assert_same(run(lambda v: ops.along_axis(v, 1, 4), x[0, 0]), x[0, 0, :, None, None])


def test_a_reducer_gives_all_of_its_outputs():
    x = normal(3, 5)
    mean, variance, count = run(lambda v: ops.reduce_many(ops.Welford(), [v], [-1]), x)
    np.testing.assert_allclose([mean, variance, count], [x.mean(1), x.var(1), [5] * 3])
    means, _, _ = run(lambda v: ops.scan_many(ops.Welford(), [v], -1), x)
    np.testing.assert_allclose(means, x.cumsum(1) / np.arange(1, 6))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.resize_nearest(x, {0: Samples(2, 0, 1)}, rounding="flor"), "mean 'floor'"),
        (lambda x: ops.resize_nearest(x, {0: Samples(2, 0, 1, 0)}), "at least 1"),
        (lambda x: ops.resize(x, {0: Samples(2, 0, 1, stretch=0)}), "stretch"),
        (lambda x: ops.resize(ops.cast(x, DType.INT32), {0: Samples(2, 0, 1)}), "takes floats"),
        (lambda x: ops.dft(x, -1, 4), "real and imaginary"),
        (lambda x: ops.dft(x, 0, 4), "length 1 or 2, not 3"),
        (lambda x: ops.max_pool(x, [Window(1)] * 3), "does not fit"),
        (lambda x: ops.sum_pool(x, [Window(9)]), "does not fit"),
        (lambda x: ops.overlap_add(x, [Window(2)], [5]), "no patches"),
        (lambda x: ops.swap_axes(x, 0, 2), "out of range"),
        (lambda x: ops.stack([], 0), "nothing to"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(InputError, match=message):
        run(build, normal(4, 3))
