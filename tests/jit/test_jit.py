import collections
import logging
import pickle
import types

import numpy as np
import pytest
from targets import Target, normal

import treadle
from treadle import InputError, UnsupportedError

X = normal(3, 4)
REFERENCE = Target("reference")
SCALE = 2
Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (
            x[1],
            x[:, -1],
            x[None, ..., ::-2],
            x[1:100, [0, -1]],
            x[2:1],
            x[np.array([[0], [2]]), 1],
        ),
        lambda x: (
            x.reshape(2, -1),
            x.T.ravel(),
            x.flatten(),
            x[:1].squeeze(),
            np.expand_dims(x, (0, 2)),
        ),
        lambda x: (
            np.stack([x, x + 1], -1),
            np.concatenate([x, x[:1]]),
            np.broadcast_to(x, (2, 3, 4)),
        ),
        lambda x: (
            x.sum(),
            x.prod(0),
            x.min((0, 1), keepdims=True),
            x.std(1, ddof=1),
            (x > 0).all(1),
            (x > 0).mean(),
        ),
        lambda x: (
            x.clip(-1, 0.5),
            np.clip(x, None, 0),
            x.dot(x.T),
            x.mT @ x,
            np.zeros_like(x),
            np.take(x, 5),
        ),
        lambda x: (
            np.abs(x) ** 0.5,
            2**x,
            np.expm1(x),
            np.log1p(x * x),
            np.sin(x) + np.cos(x),
            np.ceil(x),
        ),
        lambda x: (
            np.logical_and(x, x > 0),
            ~(x > 0) + (x > 1),
            np.isfinite(x),
            np.square(x),
            np.reciprocal(x),
        ),
        lambda x: sum(row * k for k, row in enumerate(x)) / len(x) / x.size,
    ],
)
def test_numpy_code_means_what_numpy_means(function):
    REFERENCE.check(function, X)
    Target("cpu").check(function, X, compiled=treadle.jit(function, dynamic=True))


def test_promotion_is_numpy_2s():
    def mix(small, single):
        return (
            small + 1,
            small / 2,
            small * single,
            single + np.float64(1),
            small > 300,
            small.sum(),
            small * 1.5,
        )

    REFERENCE.check(mix, np.int8([1, 127]), np.float32([1, 2]), exact=True)
    with pytest.raises(InputError, match="300 does not fit in int8"):
        REFERENCE.jit(lambda x: x + 300)(np.int8([1]))


def test_arguments_and_results_may_nest():
    @treadle.jit(backend="reference")
    def nested(pair, *rest, options, mode="sum"):
        return {
            "total": [pair.a + pair.b + rest[0] + options["bias"]],
            "mode": mode,
            "pair": Pair(pair.a, None),
        }

    result = nested(Pair(X, X), X, options={"bias": X})
    np.testing.assert_allclose(result["total"][0], 4 * X)
    assert (result["mode"], result["pair"].b) == ("sum", None)


def compilations(caplog):
    return sum("optimising" in record.message for record in caplog.records)


def test_floats_are_run_time_values_unless_static(caplog):
    caplog.set_level(logging.INFO, "treadle")
    scaled = REFERENCE.jit(lambda x, k, power: (x * (1 / k)) ** power)
    for k in (2.0, 4.0):
        np.testing.assert_allclose(scaled(X, k, 2), (X / k) ** 2)
    assert compilations(caplog) == 1
    np.testing.assert_allclose(scaled(X, 2.0, 3), (X / 2) ** 3, rtol=1e-6)

    def branching(x, k):
        return x.sum(0 if k > 0 else 1)

    with pytest.raises(UnsupportedError, match="must be known while tracing"):
        REFERENCE.jit(branching)(X, 1.0)
    np.testing.assert_array_equal(REFERENCE.jit(branching, static=["k"])(X, -1.0), X.sum(1))


@pytest.mark.parametrize(("dynamic", "expected"), [(False, 4), (True, 1), (None, 2)])
def test_how_often_each_dynamic_mode_compiles(caplog, dynamic, expected):
    caplog.set_level(logging.INFO, "treadle")
    compiled = REFERENCE.jit(lambda x, y: (x + y).sum(0) / x.shape[0], dynamic=dynamic)
    for rows in (3, 5, 3, 1, 9):
        x = normal(rows, 4)
        np.testing.assert_allclose(compiled(x, x), 2 * x.mean(0), atol=1e-6)
    assert compilations(caplog) == expected


def scale_by_global(x):
    return x * SCALE


def test_a_rebound_global_is_seen_through_a_helper(monkeypatch):
    compiled = REFERENCE.jit(lambda x: scale_by_global(x) + 0)
    np.testing.assert_array_equal(compiled(X), X * 2)
    monkeypatch.setitem(globals(), "SCALE", 5)
    np.testing.assert_array_equal(compiled(X), X * 5)


def test_captured_state_is_never_stale(caplog):
    caplog.set_level(logging.INFO, "treadle")
    table, settings = np.ones(4, np.float32), types.SimpleNamespace(shift=1)
    compiled = REFERENCE.jit(lambda x: x * (table * 2) + settings.shift)
    compiled(X)
    table[:] = 3
    np.testing.assert_array_equal(compiled(X), X * 6 + 1)
    assert compilations(caplog) == 1
    settings.shift = 2
    np.testing.assert_array_equal(compiled(X), X * 6 + 2)


def test_a_pure_function_is_traced_once(monkeypatch):
    compiled = REFERENCE.jit(lambda x: np.tanh(scale_by_global(x)))
    expected = compiled(X)
    monkeypatch.setattr(compiled, "_trace", None)
    np.testing.assert_array_equal(compiled(X), expected)


def test_compiled_functions_nest_and_bind():
    inner = REFERENCE.jit(scale_by_global)

    class Layer:
        shift = 1

        @treadle.jit(backend="reference")
        def forward(self, x):
            return inner(x) + self.shift

    np.testing.assert_array_equal(Layer().forward(X), X * 2 + 1)


def accumulate(x):
    y = x * 2
    alias = y
    y += 1
    return alias


def write_through_view(x):
    y = x * 2
    view = y.T
    y += 1
    return view


def test_in_place_operators_work_on_locals():
    REFERENCE.check(accumulate, X)
    REFERENCE.check(write_through_view, X)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (eval("lambda x: x if x.sum() > 0 else -x"), UnsupportedError, "source is in a file"),
        (lambda x: np.i0(x), UnsupportedError, "'i0' cannot be compiled"),
        (lambda x: np.exp(x, subok=False), UnsupportedError, "'subok'"),
        (lambda x: x.astype("m8[s]"), UnsupportedError, "timedelta64"),
        (lambda x: x @ x, InputError, r"cannot multiply matrices \(3, 4\) and \(3, 4\)"),
        (lambda x: x.reshape(5, -1), InputError, "cannot reshape"),
        (lambda x: x.sum(2), InputError, "axis 2 is out of range"),
        (lambda x: x[3], InputError, "index 3 is out of range"),
        (lambda x: x[:0].max(), InputError, "empty axis"),
        (lambda x, y: x, InputError, "missing a required argument: 'y'"),
    ],
)
def test_what_cannot_be_compiled_is_a_clear_error(function, error, message):
    with pytest.raises(error, match=message):
        REFERENCE.jit(function)(X)


def test_options_name_real_arguments():
    with pytest.raises(InputError, match="Did you mean 'alpha'"):
        treadle.jit(lambda alpha: alpha, static=["alhpa"])
    with pytest.raises(InputError, match="axis 2 of 'x'"):
        treadle.jit(lambda x: x, dynamic={"x": [2]})(X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x * isinstance(x, np.ndarray) + isinstance(x.sum(), np.float64),
        lambda x, k: x + isinstance(k, float) + np.isscalar(k) + isinstance(x.shape[0], int),
        lambda x, k: x + np.arange(x.shape[0]) + k // 2 + k % 2,
        lambda x, k: x[: int(x.size / 2)] * round(x.size / 3) + (x.size << 1 | x.size & 1),
        lambda x, k: x + divmod(x.size, 2)[1] + len(f"{x.size:03d}") + np.tri(x.size, 2).sum(),
    ],
)
def test_stand_ins_behave_as_what_they_stand_for(function):
    compiled = treadle.jit(function, backend="reference")
    for length in (2, 3, 6):
        np.testing.assert_array_equal(
            compiled(np.ones(length), 4.5), function(np.ones(length), 4.5)
        )


def test_in_place_changes_an_array_of_rank_0_but_not_a_scalar():
    def function(x):
        array, scalar = np.zeros_like(x[0]), x.sum()
        before = array, scalar
        array += 1
        scalar += 1
        return before

    assert treadle.jit(function)(np.ones(2)) == function(np.ones(2)) == (1, 2)


@treadle.jit(backend="reference")
def doubled(x):
    return x * 2


def test_a_function_pickles_for_a_pool_of_processes():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    wrapped = treadle.jit(np.round, backend="reference")
    wrapped(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(wrapped))(X), np.round(X))
