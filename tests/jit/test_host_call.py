"""`treadle.host_call`, which learns a function's result types from a trial call."""

import collections
import pickle

import numpy as np
import pytest

import treadle
from treadle import UnsupportedError

Summary = collections.namedtuple("Summary", "head total count")
A = np.array([[4.0, 1], [1, 3]])


def jit(function, **options):
    return treadle.jit(function, backend="reference", **options)


def summarise(x, length, *, scale, weights):
    assert (type(x), type(length), type(scale)) == (np.ndarray, int, float)
    return Summary(x[:length] * scale, (x @ weights["w"]).sum(), int((x > 1).sum()))


@treadle.host_call
def positive(x):
    return np.asarray(x)[np.asarray(x) > 0]


cholesky = treadle.host_call(np.linalg.cholesky)


def test_arguments_and_results_keep_their_structure_and_classes(caplog):
    def using(helper):
        return lambda x, scale: helper(x + 1, len(x) - 1, scale=scale, weights={"w": A})

    plain, compiled = using(summarise), jit(using(treadle.host_call(summarise)), dynamic=True)
    for rows, scale in [(3, 0.5), (3, 2.0), (3, 3.0), (3, 4.0), (5, 1.0)]:
        x = np.arange(rows * 2, dtype=np.float32).reshape(-1, 2) - scale
        got, expected = compiled(x, scale), plain(x, scale)
        assert [*map(type, (got, *got))] == [*map(type, (expected, *expected))]
        for pair in zip(got, expected, strict=True):
            np.testing.assert_array_equal(*pair, strict=True)
    assert "traced" not in caplog.text


@pytest.mark.slow
def test_it_calls_scipy_between_kernels():
    linalg = pytest.importorskip("scipy.linalg")
    expm = treadle.host_call(linalg.expm)
    result = treadle.jit(lambda a: expm(a / 2) + 1, backend="cpu")(A)
    np.testing.assert_allclose(result, linalg.expm(A / 2) + 1)


def test_a_result_of_another_shape_than_the_trials_is_still_right(caplog):
    compiled = jit(lambda x: positive(x) * 2)
    assert compiled(np.array([1, -1, 2])).tolist() == [2, 4]
    assert compiled(np.array([1, 3, 2])).tolist() == [2, 6, 4]
    assert "other dtypes or shapes than in its trial call" in caplog.text


def test_an_error_reaches_a_handler_or_the_caller():
    def is_definite(a):
        try:
            cholesky(a)
        except np.linalg.LinAlgError:
            return False
        return True

    compiled = jit(is_definite)
    assert [compiled(a) for a in (-A, A, -A)] == [False, True, False]
    with pytest.raises(np.linalg.LinAlgError):
        jit(lambda a: cholesky(a))(-A)


def test_it_is_the_plain_function_outside_jit_and_can_be_pickled():
    assert pickle.loads(pickle.dumps(positive)) is positive
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(cholesky))(A), np.linalg.cholesky(A))


text, failing = treadle.host_call(str), treadle.host_call(lambda x: x[99])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: text(x), "returns a str"),
        (lambda x: failing(x), r"IndexError.*Declare the results"),
        (lambda x: positive(x, lambda: 0), "cannot take a function"),
        (lambda x: x + positive(3), "needs an array"),
        (lambda x: treadle.host_call(np.sort)(x), "outside the jit function"),
    ],
)
def test_what_cannot_be_a_host_call_is_refused(function, message):
    with pytest.raises(UnsupportedError, match=message):
        jit(function)(A)


def test_results_follow_a_run_time_size():
    outer = treadle.host_call(lambda x: np.outer(x, [1, 2]))
    compiled = jit(lambda x, n: outer(x[:n]))
    for n in (2, 5):
        expected = np.outer(np.arange(n), [1, 2])
        np.testing.assert_array_equal(compiled(np.arange(6), np.int64(n)), expected)
    differences = treadle.host_call(np.diff)
    with pytest.raises(UnsupportedError, match="follows a run-time size"):
        jit(lambda x, n: differences(x[:n]))(np.arange(6), np.int64(3))
