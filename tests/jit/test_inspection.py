"""`is`, `id`, `type`, `match` and text see the real objects, and not their stand-ins."""

import cProfile
import dataclasses
import operator
import sys
import traceback
import typing
from collections import abc

import numpy as np
import pytest
from beside_python import Compared, jit, script

from treadle import UnsupportedError

X = np.array([1.0, 2, 3])
DEFAULTS = [X]


@pytest.mark.parametrize("static", [(), ["p"]])
def test_a_float_argument_is_the_object_that_was_passed(static):
    compared = Compared(lambda x, p: abs(x).max() if p is np.inf else x.sum(), static=static)
    for p in (np.inf, float("inf"), 2.0, np.inf, 2.0):
        compared(X, p)
    assert compared.traces == (3 if static else 2)


@pytest.mark.parametrize(
    "same",
    [lambda a, b: a is b, lambda a, b: not operator.is_not(a, b), lambda a, b: id(a) == id(b)],
)
def test_arrays_are_the_objects_that_were_passed(same):
    compared, other = Compared(lambda a, b: (same(a, b), same([a][0], X), same(a + 0, a))), X.copy()
    for arguments in [(X, X), (X, other), (other, other), (other, X), (X, X)]:
        compared(*arguments)


def test_none_and_sentinels_need_one_trace():
    missing = object()
    compared = Compared(lambda x, y=missing, z=None: [x is None, y is missing, z is None, x is y])
    compared(X), compared(X + 1)
    assert compared.traces == 1


def test_a_known_flag_is_true():
    flags = np.array([True, False])
    Compared(lambda x: (np.array_equal(flags, flags) is True, (x > 0).any() is True))(X)


def matched_flag(x, rest):
    match np.allclose(x, x):
        case True:
            return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, rest: x * 0 if np.allclose(x, x) is True else x, "cannot branch"),
        (lambda x, rest: x.any() is np.True_, "cannot branch"),
        (matched_flag, "cannot branch"),
        (lambda x, rest: rest is DEFAULTS, "'is' cannot tell"),
        (lambda x, rest: np.ascontiguousarray(x) is x, "'is' cannot tell"),
        (lambda x, rest: id(float(x[0])), "no id"),
    ],
)
def test_what_is_cannot_tell_is_refused(function, message):
    with pytest.raises(UnsupportedError, match=message):
        jit(function)(X, DEFAULTS)


@dataclasses.dataclass
class Scale:
    by: float


def kind_of(value):
    match value:
        case Scale(by):
            return by
        case bool() | None:
            return "flag"
        case np.ndarray(ndim=1):
            return "vector"
        case abc.Sized():
            return "sized"
        case np.floating():
            return "NumPy's"
        case float() | int():
            return "Python's"


def test_patterns_and_types_see_what_python_sees():
    def function(x, k, scale):
        values = [x, x[None], x.sum(), float(x.sum()), k, k > 0, x.shape[0], scale]
        kind = type
        return (
            [kind_of(value) for value in values],
            [found.__name__ for found in map(type, values)],
            (kind(k) is float, isinstance(float, type), type(float) is type, type(np) is type(abc)),
        )

    compared = Compared(function, dynamic=True)
    compared(X, 0.5, Scale(2.0)), compared(X[:2], 1.5, Scale(2.0))
    assert compared.traces == 1


class Norms(dict):
    """Its methods run as they are, since it is a dict."""

    def by_identity(self, x, p):
        return x.max() if p is np.inf else x.sum()

    def by_type(self, x, p):
        return x * 2 if type(p) is float else x

    def by_value(self, x, p, mask=DEFAULTS):
        return x * p if mask is DEFAULTS else x * mask


class Order(typing.NamedTuple):
    p: float

    def is_largest(self):
        return self.p is np.inf


def test_code_that_is_not_followed_cannot_inspect_a_stand_in():
    norms, profiler = Norms(), sys.getprofile()
    for function in (lambda x, p: norms.by_identity(x, p), lambda x, p: norms.by_type(x, p)):
        with pytest.raises(UnsupportedError, match=r"Norms\.by_\w+ uses 'is', 'type' or 'id'"):
            jit(function)(X, np.inf)
    with pytest.raises(UnsupportedError, match="is_largest uses 'is'"):
        jit(lambda order: order.is_largest())(Order(np.inf))
    Compared(lambda x, p: norms.by_identity(x, np.inf) + norms.by_value(x, p, x > 1))(X, 2.0)
    assert sys.getprofile() is profiler


def test_a_profiler_changes_nothing():
    norms = Norms()
    with cProfile.Profile():
        Compared(lambda x, p: norms.by_value(x, p))(X, 2.0)
        with pytest.raises(UnsupportedError, match="by_type uses"):
            jit(lambda x, p: norms.by_type(x, p))(X, 2.0)


def test_a_number_has_no_attribute_of_an_array():
    def function(x):
        number = float(x[0])
        try:
            return number.shape
        except AttributeError:
            return hasattr(number, "__dict__"), number == [1.0], dir(number) == dir(1.0)

    Compared(function)(X)


def test_the_text_of_a_float_argument_is_traced_for_each_value():
    compared = Compared(lambda x, step: np.round(x / 3, len(str(step).split(".")[-1])))
    for step in (0.01, 0.001, 0.01):
        compared(X, step)
    assert compared.traces == 2


def test_the_text_of_an_array_holds_its_contents():
    def function(x, k):
        return (
            repr(x),
            str(x[x > 1]),
            f"{x.sum():.2f} {int(x[0])!r} {k:g}",
            format(X),
            {str(x[0]): x},
        )

    compared = Compared(function, dynamic=True)
    compared(X, 0.5), compared(X[:2] / 8, 2.0)
    with np.printoptions(precision=1):
        compared(X / 3, 0.5)


def test_print_shows_each_step(capsys):
    def function(x):
        for _ in range(20):
            x = x * 2
            print(x)
        return x

    function(X)
    expected = capsys.readouterr().out
    jit(function)(X)
    assert capsys.readouterr().out == expected


def test_long_jumps_handlers_and_lines_survive_the_hooks():
    body = "".join(f"            n += (a is b) + (item is not None) * {k}\n" for k in range(150))
    module = script(
        "def f(a, b, fails):\n    n = 0\n    for item in (a, None, b):\n        try:\n"
        + body
        + "            {}[n]\n        except KeyError:\n            n += 1\n"
        "    assert not fails\n    return n"
    )
    compared = Compared(module.f)
    compared(X, X, False), compared(X, X + 1, False)
    places = []
    for function in (module.f, compared.compiled):
        with pytest.raises(AssertionError) as caught:
            function(X, X, True)
        last = traceback.extract_tb(caught.tb)[-1]
        places.append((last.lineno, last.colno, last.end_colno))
    assert places[0] == places[1]


def resumed(x):
    flat = x.flat
    return next(flat), flat.index, list(flat), flat[0], next(flat), flat.base is x


@pytest.mark.parametrize(
    "function",
    [
        resumed,
        lambda x: (type(x.flat).__name__, isinstance(x.flat, np.flatiter), str(x.flat)[:15]),
        lambda x: [(repr(f), f.__name__) for f in (len, isinstance, max, np.zeros, operator.is_)],
        lambda x: [isinstance(f, type(abs)) for f in (len, np.zeros, np.sum, np.ones)],
        lambda x: [hasattr(x, name) for name in ("__array_interface__", "__dlpack__", "__nope__")],
        lambda x: getattr(x, "__array_priority__", -1.0),
    ],
)
def test_iterators_functions_and_protocols_look_like_the_real_ones(function):
    Compared(function)(X)


def executed(x, p):
    names = {"x": x}
    exec("kinds = [type(v).__name__ for v in (x, x[0])]", names)
    return names["kinds"], names["__builtins__"]["type"].__name__


@pytest.mark.parametrize(
    "function",
    [
        executed,
        lambda x, p: eval("p is inf, x is y", {"p": p, "inf": np.inf, "x": x, "y": X}),
        lambda x, p: eval("type(x).__name__, hasattr(x[0], '__len__')", {}, {"x": x}),
        pytest.param(  # these globals reach every module that the tests have loaded
            lambda x, p: eval("type(x).__name__, x is X", globals(), {"x": x}),
            marks=pytest.mark.long,
        ),
    ],
)
def test_text_that_runs_with_globals_of_its_own_sees_the_real_objects(function):
    compared = Compared(function)
    compared(X, np.inf), compared(X + 1, 2.0)
