"""A handler runs just when Python would run it, and NumPy's error settings hold."""

import contextlib
import decimal
import json
import math
import warnings

import numpy as np
import pytest
from beside_python import Compared, jit

from treadle import InputError, UnsupportedError
from treadle.ir import Check

X = np.array([1.0, 2, 3])


def named(risky, *args):
    try:
        return risky(*args)
    except (ArithmeticError, ValueError, RuntimeWarning):
        return -1.0


def bare(risky, *args):
    try:
        risky(*args)
    except:  # noqa: E722
        return -1.0
    return 1.0


def suppressed(risky, *args):
    with contextlib.suppress(Exception):
        return risky(*args)
    return -1.0


def with_an_effect(risky, *args):
    print(end="")
    return named(risky, *args)


HANDLERS = [named, bare, suppressed, with_an_effect]


@pytest.mark.parametrize("handler", HANDLERS)
@pytest.mark.parametrize(
    ("risky", "good", "bad"),
    [
        (lambda x: 6 / int(x.sum()), X, X * 0),
        (lambda x: float(int(x[0])), X, X * np.nan),
        (lambda k: 1 / k, 2.0, 0.0),
        (lambda k: math.log(k), 2.0, -1.0),
    ],
)
def test_an_error_of_pythons_numbers_reaches_its_handler(handler, risky, good, bad):
    compared = Compared(lambda value: handler(risky, value))
    for value in (good, bad, good):
        compared(value)
    assert compared.traces == (3 if handler is with_an_effect else 1)


def by_class(risky, *args):
    try:
        return risky(*args)
    except (IndexError, ValueError):
        return -1.0


def written(x, i):
    y = x.copy()
    return by_class(y.__setitem__, i, 0), y


@pytest.mark.parametrize("handler", [bare, suppressed, by_class])
@pytest.mark.parametrize(
    "risky",
    [
        lambda x, i: x[i][0],
        lambda x, i: np.take(x, i)[0],
        lambda x, i: np.take_along_axis(x, i, 0)[0],
        lambda x, i: (2 ** (2 - i))[0],
        written,
    ],
)
def test_bad_data_reaches_its_handler_though_no_output_needs_it(handler, risky):
    compared = Compared(lambda x, i: handler(risky, x, i), pipeline="default")
    for i in ([1, 2], [1, 3], [0, -3], [0, -4]):
        compared(X, np.array(i))
    assert compared.traces == 1


@pytest.mark.parametrize("is_first", [True, False])
def test_a_tried_index_repeats_no_effect(is_first):
    log = []

    def function(x, i):
        if is_first:
            log.append(print(end=""))
        result = by_class(lambda: x[i])
        log.append(print(end=""))
        return result

    compiled = jit(function)
    assert [compiled(X, np.int64(i)) for i in (1, 3)] == [2, -1]
    assert len(log) == 2 + 2 * is_first


def test_a_bad_index_that_no_handler_takes_is_an_input_error():
    with pytest.raises(InputError, match="out of"):
        jit(lambda x, i: named(lambda: x[i]))(X, np.int64(3))


def test_a_float_may_fail_in_the_first_call():
    compared = Compared(lambda x, k: x * named(lambda: 1 / k) + named(lambda: k * 10**400))
    compared(X, 0.0), compared(X, 2.0), compared(X[:2], 0.0)


@pytest.mark.parametrize(
    "risky", [lambda x: x[7], lambda x: x.reshape(2, -1), lambda x: x.nope, lambda x: len(x[0])]
)
def test_a_handler_sees_the_class_and_text_of_numpys_error(risky):
    def function(x):
        try:
            return risky(x)
        except Exception as error:
            return type(error).__name__, str(error)

    Compared(function)(X)


def added_at(x):
    y = x.copy()
    np.add.at(y, [0], x[0])
    return y


def masked_log(x):
    y = x.copy()
    y[x > 0] = np.log(y[x > 0])
    return y


def in_place(x):
    y = x.copy()
    y *= y
    return y


def assigned(x):
    y = np.zeros(3, np.float32)
    y[:] = x
    return y


RISKS = {
    "overflow": (np.exp, X, X * 1000),
    "hidden overflow": (lambda x: 1 / (1 + np.exp(x)), X, X * 1000),
    "in place": (in_place, X, X * 1e200),
    "a reduction": (lambda x: x.prod(), X, X * 1e200),
    "division": (lambda x: 1 / x, X, X * 0),
    "integer division": (lambda x: 7 // x, X.astype(int), np.zeros(3, int)),
    "integer scalars": (lambda x: x[0] * x[1], X.astype(int), np.full(3, 2**40)),
    "a cast": (lambda x: x.astype(np.int32), X, X * np.nan),
    "an assignment": (assigned, X, X * 1e200),
    "a scalar's conversion": (lambda x: np.float32(x[0]), X, X * 1e200),
    "a comparison": (lambda x: x.astype(np.float32) < float(x[0]) * 1e36, X, X * 1000),
    "a NaN that came in": (lambda x: x + 1, X * np.nan, X),
    "an overflow in a divisor": (lambda x: 1 / (x * x), X, X * 1e200),
    "an overflow that a mask drops": (lambda x: np.sum((x * x)[x < 9]), X, X * 1e200),
    "an overflow that a slice drops": (lambda x: (x * x)[:1] + 1, X, X**400),
    "an overflow beside a NaN": (lambda x: x.sum(), X * np.nan, np.array([1e308, 1e308, np.nan])),
    "an update in place": (added_at, X, np.full(3, 1e308)),
    "a negated scalar": (lambda x: -x[0], np.uint8([0]), np.uint8([1])),
    "the least scalar": (lambda x: abs(x[0]), np.int8([-127]), np.int8([-128])),
    "a difference in isclose": (lambda x: np.isclose(x, -x), X, np.full(3, 1e308)),
    "elements that a mask leaves out": (masked_log, X, X - 2),
}


@pytest.mark.parametrize("name", RISKS)
def test_errstate_raises_as_in_numpy(name):
    risky, good, bad = RISKS[name]

    def function(x):
        with np.errstate(over="raise", divide="raise", invalid="raise"):
            return named(risky, x)

    compared = Compared(function)
    for x in (good, bad, good):
        compared(x)
    assert compared.traces == 1


def test_what_only_passes_through_needs_no_second_trace(caplog):
    compared = Compared(np.errstate(all="raise")(lambda x: np.exp(x * 2 + 1).astype(np.float32)))
    compared(np.array([0, np.nan, np.inf]))
    assert (compared.traces, caplog.text) == (1, "")


def divided_where(x):
    return np.divide(1, x, out=np.full(3, np.nan), where=x != 0)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (masked_log, X - 2),
        (divided_where, X - 2),
        (lambda x: np.mean([x, x]) + np.linalg.norm(x.round(1)), X * [1, np.nan, 1]),
        (lambda x: np.clip(x, 0, None).mean() + x @ x, X * [1, np.nan, 1]),
        (lambda x: np.exp(np.where(x > 1, x, -np.inf) - x.max()).sum(), X),
        (lambda x: (np.log(x) + np.floor(x / 8)).std() + np.outer(x, x - 1) @ x, X),
    ],
)
def test_code_that_meets_no_error_stays_compiled_when_all_would_raise(function, x, caplog):
    compared = Compared(function)
    with np.errstate(all="raise"):
        for _ in range(4):
            compared(x)
    assert compared.traces <= 2
    assert caplog.text == ""


def test_a_chain_of_arithmetic_is_checked_once():
    compiled = jit(np.errstate(over="raise")(lambda x: ((x + 1) * x - x**2 / 3).sum()))
    assert sum(isinstance(node, Check) for node in compiled.lower(X).graph.nodes) == 1


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_float_that_overflows_in_an_assignment_raises(is_constant):
    def assign(k):
        y = np.zeros(3, np.float32)
        y[0] = 1e300 if is_constant else k
        return y

    compared = Compared(np.errstate(over="raise")(lambda k: named(assign, k)))
    compared(1.0), compared(1e300)


def test_an_effect_after_a_handler_happens_once():
    log = []

    def function(x, k):
        results = named(lambda: 6 / int(x.sum())), named(lambda: 1 / k)
        log.append(len(log))
        return results

    compiled = jit(function)
    assert [compiled(X, 0.5), compiled(X * 0, 0.5), compiled(X, 0.0)] == [(1, 2), (-1, 2), (1, -1)]
    assert log == [0, 1, 2]


def test_errstate_on_a_device(device):
    @np.errstate(over="raise")
    def risky(x):
        return np.exp(x)

    compiled = device.jit(lambda x: named(risky, x))
    assert compiled(np.float32([1, 1000])) == -1.0
    np.testing.assert_allclose(compiled(np.float32([0, 1])), [1, math.e], rtol=1e-6)


@pytest.mark.parametrize(
    "function", [lambda x: x * x, lambda x: x @ x, np.linalg.norm, np.var, np.prod]
)
def test_an_underflow_raises_if_it_is_set_to(function):
    compared = Compared(np.errstate(all="raise")(function))
    for x in (X, X * 1e-200, X * 0):
        compared(x)


@contextlib.contextmanager
def warnings_as_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


@pytest.mark.parametrize("settings", [lambda: np.errstate(divide="raise"), warnings_as_errors])
def test_the_callers_settings_hold_inside(settings):
    compared = Compared(lambda x: 1 / x)
    compared(X)
    for x in (X, X * 0, X):
        with settings():
            compared(x)
    with np.errstate(divide="ignore"):
        compared(X * 0)
    assert compared.traces == 3


def test_the_callers_settings_leave_schedules_alone():
    compiled = jit(lambda x: 1 / x)
    with warnings_as_errors():
        assert len(compiled.lower(X).graph.outputs) == 1
        scheduled = compiled.with_schedule(compiled.schedule(X))
        np.testing.assert_array_equal(scheduled(X), 1 / X)
        with pytest.raises(RuntimeWarning, match="divide by zero"):
            scheduled(X * 0)


def test_settings_that_the_function_changes_hold():
    def by_seterr(x):
        before = np.seterr(divide="raise")
        try:
            return named(np.log, x)
        finally:
            np.seterr(**before)

    def by_filter(x):
        with warnings_as_errors():
            return named(np.log, x)

    def by_counting(x):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return np.log(x), len(caught)

    for function in (by_seterr, by_filter, by_counting):
        compared = Compared(function)
        compared(X), compared(X * 0)


def test_harmless_blocks_add_nothing_to_the_graph():
    def function(x):
        try:
            with np.errstate(divide="ignore"):
                return 1 / x[np.argsort(x)]
        finally:
            x = None

    compared = Compared(function)
    compared(X), compared(X * 0)
    assert (compared.traces, len(compared.compiled.lower(X).graph.outputs)) == (1, 1)


@pytest.mark.parametrize("handler", [bare, suppressed])
@pytest.mark.parametrize(
    "risky",
    [lambda x, k: memoryview(x), lambda x, k: decimal.Decimal(k), lambda x, k: json.dumps(k)],
)
def test_an_error_that_a_stand_in_caused_is_never_handled(handler, risky):
    with pytest.raises(UnsupportedError, match=r"test_handlers\.py:\d+"):
        jit(lambda x, k: handler(risky, x, k))(X, 0.5)


@pytest.mark.parametrize(
    "risky", [lambda x: x & x, lambda x: x.sum(3), lambda x: x + X[:2], lambda x: np.int8(x) + 300]
)
def test_a_bad_call_reaches_the_handler_for_numpys_error(risky):
    def function(x):
        try:
            return risky(x)
        except IndexError:
            return "index"
        except ValueError:
            return "value"
        except (OverflowError, TypeError):
            return "other"

    Compared(function)(X)
    with pytest.raises(InputError):
        jit(np.errstate(all="ignore")(risky))(X)


def test_a_protocol_can_be_tried():
    def function(x):
        try:
            return len(x)
        except TypeError:
            return 0

    compared = Compared(function)
    compared(X), compared(0.5), compared(np.float32(1))
