"""Reductions and scans against NumPy in float64, on both sides of every boundary."""

import attrs
import numpy as np
import pytest
from targets import Target, layer_norm, normal, softmax

import treadle
from treadle import ops
from treadle.ir import Literal, Op, Reducer, accesses, apply, statements

LENGTHS = [1, 31, 32, 33, 255, 257, 1025, 8192, 70001]
FORMS = {"inner": ((3,), ()), "outer": ((), (5,)), "middle": ((2,), (3,))}
EVERYDAY = {("inner", 33), ("inner", 70001), ("outer", 257), ("middle", 1025)}


def slow_unless(condition):
    return [] if condition else [pytest.mark.slow]


def everything(x, axis):
    """Each result is scaled so that rounding errors are of the size of those in `x`."""
    length = x.shape[axis]
    return (
        *(x.mean(axis), x.min(axis), x.max(axis), x.argmin(axis), x.argmax(axis), x.var(axis)),
        *((x > 2).any(axis), (x > -2).all(axis), np.logaddexp.reduce(x, axis)),
        *(np.where(x > 3, x / 3, 1).prod(axis), (x > 0).sum(axis)),
        *(x.cumsum(axis) / length**0.5, np.maximum.accumulate(x, axis)),
    )


@pytest.mark.parametrize(
    ("form", "length"),
    [pytest.param(f, n, marks=slow_unless((f, n) in EVERYDAY)) for f in FORMS for n in LENGTHS],
)
def test_every_reducer_in_every_form(target, form, length):
    before, after = FORMS[form]
    target.check(everything, normal(*before, length, *after), len(before))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_one_symbolic_program_serves_every_length(target, form):
    before, after = FORMS[form]

    def function(x):
        axis = len(before)
        return x.mean(axis), x.argmax(axis), x.cumsum(axis) / x.shape[axis] ** 0.5

    compiled = target.jit(function, dynamic={"x": len(before)})
    for length in LENGTHS:
        target.check(function, normal(*before, length, *after), compiled=compiled)


@pytest.mark.parametrize(
    "shape", [(10**6,), pytest.param((10**6, 2), marks=pytest.mark.slow)], ids=str
)
def test_a_million_values_do_not_drift(device, shape):
    def function(x):
        return x.sum(0), x.var(0), x.cumsum(0), np.logaddexp.reduce(x)

    x = np.float32(0.1) + (normal(*shape) > 2)
    for got, expected in zip(device.jit(function)(x), function(x.astype(float)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(700, 300), pytest.param((9, 20011), marks=pytest.mark.slow)])
def test_wide_columns_keep_their_special_values(device, shape):
    def function(x):
        return x.mean(0), x.var(0), x - x.max(0)

    x = normal(*shape) + np.float32(1e3)
    x[0, 0], x[5, 1], x[-1, 2], x[3, 3], x[:, 4] = np.inf, -np.inf, np.inf, np.nan, 3e30
    with np.errstate(invalid="ignore"):
        wanted = function(x.astype(float))
    for got, expected in zip(device.jit(function)(x), wanted, strict=True):
        np.testing.assert_allclose(got[..., :4], expected[..., :4])
        np.testing.assert_allclose(got[..., 5:], expected[..., 5:], rtol=1e-4)
        assert np.isfinite(got[..., 4]).all()


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((5, 1003), 1),
        pytest.param((1003, 5), 0, marks=pytest.mark.slow),
        pytest.param((5, 140_001), 1, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_search_finds_the_first_of_equals(device, shape, axis):
    def function(x, small, flags):
        found = x.argmax(axis), small.argmin(axis), flags.argmax(axis)
        return *found, flags.any(axis), (~flags).all(axis), small.sum(axis)

    x = np.zeros((5, max(shape)), np.float32)
    x[0], x[1, -1], x[2, [300, 301, 1000]], x[3, [7, 40]] = -np.inf, 1, 1, 1
    x[4, [3, 500, 530]] = np.inf, np.nan, np.nan
    x = np.ascontiguousarray(x if axis else x.T)
    small = np.where(x > 0, -128, 127).astype(np.int8)
    device.check(function, x, small, x > 0, exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 40])
def test_one_symbolic_search_serves_every_length(rows):
    def function(x):
        return x.argmax(1), (x > 98).any(1)

    compiled = treadle.jit(function, dynamic={"x": 1})
    for length in (2, 15, 17, 1025, 40_001):
        x = np.clip(normal(rows, length) * 30, -128, 100).astype(np.int8)
        x[::2, :-1] = -128
        Target("cpu").check(function, x, compiled=compiled)


def test_a_search_that_may_fail_reads_every_element():
    places = np.arange(1000)
    places[-1] = 1000
    with pytest.raises(treadle.InputError, match="out of range"):
        treadle.jit(lambda flags, at: flags[at].any())(np.ones(1000, bool), places)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 70_001), (70_001, 3)], ids=str)
def test_parts_of_columns_that_are_not_contiguous(device, shape):
    device.check(lambda x: (x[:, 1:].mean(), (x - x[0]).argmax()), normal(*shape))


def test_any_axes_with_or_without_kept_dims(target):
    def function(x):
        return (
            *(x.sum(()), x.sum((0, 2), keepdims=True), x.max((3, 0)), x.sum().max()),
            *(x.argmax(2, keepdims=True), x.std((1, 3), ddof=1), x[0, 0, 0, 0].cumsum()),
        )

    target.check(function, normal(3, 2, 5, 7))


def test_empty_axes(target):
    def function(x):
        return x.sum(1), x.prod(1), x.any(1), x.all(), x.max(0), x.cumsum(0), x.cumsum(1)

    target.check(function, normal(3, 0), exact=True)


def test_integer_and_boolean_scans_are_exact(target):
    def function(x):
        return x.cumsum(), (x | 1).cumprod(1), np.logical_or.accumulate(x > 100, 0)

    target.check(function, (normal(5, 300) * 50).astype(np.int8), exact=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_special_values_reach_the_result(device):
    def function(x):
        return *treadle.reduce(ops.Welford(), x, axis=1)[:2], np.logaddexp.reduce(x, 1)

    x = np.repeat(normal(1, 70), 6, 0)
    x[0, 3], x[1, 69], x[2, :2], x[3], x[4] = np.nan, np.inf, (np.inf, -np.inf), -np.inf, 1e30
    wide = x.astype(float)
    expected = wide.mean(1), wide.var(1), np.logaddexp.reduce(wide, 1)
    np.testing.assert_allclose(device.jit(function)(x), expected, rtol=1e-5)
    mean, variance, total = device.jit(function)(x[:1, :0])
    assert np.isnan([mean, variance]).all()
    assert total == -np.inf


def test_variance_does_not_cancel(device):
    def function(x):
        return x.var(), treadle.reduce(ops.Welford(), x)[1]

    x = (1e5 + np.tile([-1, 1], 512)).astype(np.float32)
    np.testing.assert_allclose(device.jit(function)(x), 1, rtol=1e-5)


@attrs.frozen
class TopTwo(Reducer):
    def identity(self, dtypes):
        return (Literal(-np.inf, dtypes[0]),) * 2

    def lift(self, elements, position):
        return elements[0], Literal(-np.inf, elements[0].dtype)

    def combine(self, left, right):
        second = apply(Op.MAX, apply(Op.MIN, left[0], right[0]), apply(Op.MAX, left[1], right[1]))
        return apply(Op.MAX, left[0], right[0]), second


class Recurrence(Reducer):
    """y = a * y + b, which does not commute."""

    def identity(self, dtypes):
        return Literal(1, dtypes[0]), Literal(0, dtypes[0])

    def combine(self, left, right):
        return left[0] * right[0], left[1] * right[0] + right[1]

    def finish(self, state):
        return state[1:]


@pytest.mark.parametrize("shape", [(4, 1025), (1, 140_001)], ids=str)
def test_a_reducer_of_the_users(device, shape):
    x = normal(*shape)
    got = device.jit(lambda x: treadle.reduce(TopTwo(), x, axis=1))(x)
    np.testing.assert_array_equal(got, np.sort(x)[:, :-3:-1].T)


@pytest.mark.parametrize("shape", [(17000,), (300, 3)], ids=str)
def test_a_scan_keeps_the_order(device, shape):
    a, b = np.tanh(normal(*shape) + 3), normal(*shape, seed=1)
    expected = b.astype(float)
    for k in range(1, len(a)):
        expected[k] += a[k] * expected[k - 1]
    got = device.jit(lambda a, b: treadle.scan(Recurrence(), a, b, axis=0))(a, b)
    np.testing.assert_allclose(got, expected, atol=5e-5)


def test_what_a_reducer_reads_is_never_stale():
    class Powers(Reducer):
        def identity(self, dtypes):
            return (Literal(0, dtypes[0]),)

        def lift(self, elements, position):
            return (elements[0] * scale,)

        def combine(self, left, right):
            return (left[0] + right[0],)

    compiled = treadle.jit(lambda x: treadle.reduce(Powers(), x))
    for scale in (1, 2):
        assert compiled(np.ones(5)) == treadle.reduce(Powers(), np.ones(5)) == 5 * scale


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"identity": lambda self, dtypes: (0, 0)}, "identity must return a tuple of values"),
        (
            {"lift": Reducer.lift},
            r"lift gives \(float32\), but the identity is \(float32, float32\)",
        ),
        ({"combine": Reducer.combine}, "combine is not defined"),
        ({"combine": lambda self, a, b: (max(a[0], b[0]), a[1])}, "Python cannot branch"),
        ({"combine": lambda self, a, b: (abs(a[0]) * (a[0] != b[0]), a[1])}, "Op.EQ or Op.NE"),
        ({"finish": lambda self, s: ((s[0] > 0) & (s[0] == s[1]),)}, "Op.EQ or Op.NE"),
        ({"identity": lambda self, dtypes: (Literal(0, np.float32),)}, "needs a DType"),
    ],
)
def test_a_faulty_reducer_is_refused(methods, message):
    with pytest.raises(treadle.IRError, match=message):
        treadle.reduce(type("Faulty", (TopTwo,), methods)(), normal(4))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: treadle.reduce(ops.ArgExtreme(Op.ADD), x), "Op.MIN or Op.MAX"),
        (lambda x: treadle.reduce(ops.Fold("add"), x), "takes an Op"),
        (lambda x: treadle.scan(TopTwo(), x, axis=0.0), "axis must be an integer"),
        (lambda x: x.sum([0]), "axis must be an integer"),
    ],
)
def test_a_bad_argument_is_refused(function, message):
    with pytest.raises(treadle.TreadleError, match=message):
        treadle.jit(function)(normal(4))


ROW_NORMS = {
    "softmax": softmax,
    "layer norm": lambda x: layer_norm(x, x[0], x[1]),
    "rms norm": lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * x[0],
    "mean and variance": lambda x: (x.mean(-1), x.var(-1)),
    "welford": lambda x: treadle.reduce(ops.Welford(), x, axis=-1),
    "siblings": lambda x: (x.mean(-1), np.sqrt((x * x).sum(-1)), x.argmax(-1)),
    "scan": lambda x: np.exp(x).cumsum(-1) / x[0],
}


@pytest.mark.parametrize("pipeline", ["default", "gpu-schedules"])
@pytest.mark.parametrize("name", ROW_NORMS)
def test_rows_take_one_kernel(name, pipeline):
    for length, dynamic in [(33, False), (1024, {"x": 0}), (8192, False)]:
        compiled = treadle.jit(ROW_NORMS[name], pipeline=pipeline, dynamic=dynamic)
        assert len(compiled.lower(normal(64, length)).plan.run) == 1


@pytest.mark.parametrize("axis", [0, 1, None])
def test_siblings_read_their_input_once(axis):
    def function(x):
        return x.sum(axis), (x * x).mean(axis), x.max(axis), x.argmin(axis)

    lowered = treadle.jit(function, pipeline={"remove": ["unroll"]}).lower(x := normal(512, 512))
    every = [s for kernel in lowered.kernels for s in statements(kernel.ir.body)]
    assert sum(a.buffer.shape == x.shape for s in every for a, _ in accesses(s)) == 1
    Target("cpu").check(function, x, tolerance=1e-4)


@pytest.mark.parametrize("rows", [131, pytest.param(8191, marks=pytest.mark.slow)])
def test_rows_of_eight_bytes_are_added_several_to_a_vector(target, rows):
    def function(x, y):
        return np.packbits(x > 0, -1), (y * y[0, 0]).sum(-1, np.int8) * 0.5

    x = np.random.default_rng(rows).integers(-128, 128, (2, 8 * rows), np.int8)
    given = x, x.reshape(2, rows, 8).copy()
    target.check(function, *given)
    kernels = treadle.jit(function, backend="cpu").lower(*given).kernels
    every = [s for kernel in kernels for s in statements(kernel.ir.body)]
    assert min(a.lanes for s in every for a, _ in accesses(s) if a.buffer.shape == x.shape) >= 16
