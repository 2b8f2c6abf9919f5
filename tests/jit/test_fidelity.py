"""Python that looks at its arrays, and not only computes with them, sees what NumPy would show."""

import collections
import copy
import math
import textwrap
import types
import typing
from collections import abc

import numpy as np
import pytest

import treadle
from treadle import InputError, UnsupportedError

X = np.arange(6.0).reshape(2, 3)
TABLE = np.array([2, 1, 0])


def jit(function, **options):
    return treadle.jit(function, backend="reference", pipeline="minimal", **options)


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


def small(x):
    return (x * 20).astype(np.int8)


SAME = {
    "isinstance": lambda x: [
        isinstance(value, kind)
        for value in (x, x.sum(), x.argmax(), float(x.sum()), x[x > 0], x.shape[0])
        for kind in (abc.Sized, abc.Iterable, abc.Hashable, typing.SupportsIndex, np.ndarray)
    ],
    "attributes": lambda x: (hasattr(x[x > 0], "shape"), getattr(x.sum(), "__len__", None)),
    "a scalar's methods": lambda x: TABLE.sum().bit_count(),
    "flat": lambda x: (x.flat == 0, x.flat > 2, x.flat != x.T.flat, x.item((1, 1))),
    "repeated lists": lambda x: ([1, 2] * TABLE[0], TABLE.sum() * (0,)),
    "rank 0": lambda x: (
        *(np.copy(s := x.sum()), np.roll(s, 1), np.tile(s, ()), np.pad(s, 0), s.imag),
        *(np.tensordot(x, x), np.select([s > 0], [s]), np.expand_dims(s, ())),
    ),
    "Python's bools": lambda x: (np.allclose(x, x) + np.array_equal(x, x), np.allclose(x, 1)),
    "NumPy's bools": lambda x: ~(x.shape[0] < np.int64(3)),
    "keys": lambda x: {TABLE[0]: x},
    "no value": lambda x: np.sum(x, keepdims=np._NoValue),
    "a wider out": lambda x: (
        np.prod(x.astype(int) * 2**20 + (x == 0), out=np.zeros(())),
        np.multiply.accumulate(x[1].astype(int) * 2**30, out=np.zeros(3)),
        np.sum((x * 8192).astype(np.float16), out=np.zeros((), np.float32)),
        np.einsum("ij,ij->i", small(x), small(x), out=np.zeros(2, int)),
        np.sum(small(x), 1, np.int8, out=np.zeros(2, np.int8)),
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_it_matches_numpy(name):
    assert_same(jit(SAME[name], dynamic=True)(X), SAME[name](X))


def test_a_float_argument_stands_for_an_array():
    def function(a):
        return np.zeros_like(a), np.imag(a), abs((-a) ** 0.5)

    assert_same(jit(function)(4.0), function(4.0))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, a: x * (-a) ** 0.5, UnsupportedError, "complex"),
        (lambda x, a: x.shape[0] * (a > 0), UnsupportedError, "static="),
        (lambda x, a: [1, 2] * x.argmax(), UnsupportedError, "cannot be a size"),
        (lambda x, a: np.shares_memory(TABLE, TABLE[1:]), UnsupportedError, "shares_memory"),
        (lambda x, a: x.unsqueeze(0), UnsupportedError, "no attribute 'unsqueeze'"),
        (lambda x, a: np.sum(x, out=np.zeros(3)), InputError, "rank 1"),
        (lambda x, a: np.add(x[:1], 1, out=np.zeros(3)), InputError, "rank 2"),
        (lambda x, a: np.arange(0, x.shape[0], 0), ZeroDivisionError, "zero"),
        (lambda x, a: x[::1.5], TypeError, "integer"),
    ],
)
def test_it_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        jit(function, dynamic=True)(X, 2.0)


@pytest.mark.parametrize(
    "copied",
    [
        lambda x: np.broadcast_to(x * 2, (2, 2, 3)).reshape(-1),
        lambda x: np.broadcast_to(x, (2, 2, 3)).reshape(-1)[1:],
        lambda x: np.broadcast_arrays(x[0] * 2, x)[0].ravel(),
        lambda x: np.ascontiguousarray(np.diagonal(x + 1)),
    ],
)
def test_a_copy_of_a_read_only_view_can_be_written(copied):
    def function(x):
        y = copied(x)
        y[0] = 7
        return y

    assert_same(jit(function)(X), function(X))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.float64(x).fill(9),
        lambda x: np.asarray(x.T, order="c").fill(9),
        lambda x: np.minimum.at(x, [1], np.int64([256, 2, 300])),
        lambda x: np.add(x, 0.5, out=x, casting="unsafe"),
        lambda x: np.put_along_axis(x, np.array([4]), 9, None),
    ],
)
def test_a_write_reaches_what_it_does_in_numpy(write):
    def function(x):
        write(narrow := small(x))
        write(x)
        return narrow, x

    assert_same(jit(function)(X.copy()), function(X.copy()))


def test_a_view_that_numpy_made_while_tracing_is_not_written_as_a_copy():
    with pytest.raises(InputError, match="read-only"):
        jit(lambda: np.meshgrid([1, 2], [3, 4], copy=False)[0].fill(9))()
    with pytest.raises(UnsupportedError, match="could not show through"):
        jit(lambda: np.asfortranarray(np.ones((2, 3)).T).fill(9))()


def test_a_reshape_that_is_a_view_stays_read_only():
    with pytest.raises(InputError, match="read-only"):
        jit(lambda x: np.broadcast_to(x * 2, (1, 2, 3)).reshape(-1).fill(0))(X)


def row_or_default(x, i):
    try:
        with np.errstate(all="ignore"):
            return x[i]
    except KeyError:
        return None
    except (TypeError, IndexError):
        return x[[0]] - 1


@pytest.mark.parametrize("index", [2, [0, 2], (0, 0, 0)])
def test_an_index_error_can_be_caught_if_shapes_decide_it(index):
    compiled = jit(row_or_default, dynamic=True)
    for x in (X.T, X, X.T):
        assert_same(compiled(x, index), row_or_default(x, index))


def test_an_index_from_the_data_fails_the_call_outside_a_try():
    def after_the_try(x, i):
        try:
            first = x[5]
        except IndexError:
            first = x[i]
        try:
            return first + x[i]
        except Exception:
            return None

    for i in map(np.int64, (0, 7)):
        assert_same(jit(row_or_default)(X, i), row_or_default(X, i))
    assert_same(jit(after_the_try)(X, np.int64(1)), 2 * X[1])
    with pytest.raises(InputError, match="out of range"):
        jit(after_the_try)(X, np.int64(2))


def test_the_attributes_of_a_key_are_never_stale():
    class Layer:
        scale = 2

    compiled = jit(lambda weights: [layer.scale * w for layer, w in weights.items()])
    weights = {Layer(): X}
    compiled(weights)
    Layer.scale = 3
    assert_same(compiled(weights), [3 * X])


def test_a_subclass_is_refused_if_it_has_rules_of_its_own(tmp_path):
    class Labelled(np.ndarray):
        def __array_finalize__(self, source):
            self.label = "x"

    class Kilometres(Labelled):
        def __mul__(self, other):
            return np.asarray(self) * other * 1000

    double, distances = jit(lambda x: x * 2), X.view(Kilometres)
    mapped = np.memmap(tmp_path / "x", X.dtype, "w+", shape=X.shape)
    assert_same((double(X.view(Labelled)), double(mapped)), (X * 2, X * 0))
    for compiled, argument in ((double, distances), (jit(lambda x: x * distances), X)):
        with pytest.raises(UnsupportedError, match="Kilometres"):
            compiled(argument)


def reciprocal_or_zero(x, k):
    try:
        scale = 1 / k + math.sqrt(k)
    except (ArithmeticError, ValueError):
        scale = 0.0
    return x * scale


def test_python_arithmetic_fails_where_it_can_be_caught():
    state = [1.0]
    compiled = jit(lambda x: reciprocal_or_zero(x, state[0]))
    for state[0] in (1.0, 4.0, 0.0, -1.0, 4.0):
        assert_same(compiled(X), reciprocal_or_zero(X, state[0]))
    compiled = jit(reciprocal_or_zero)
    for k in (1.0, 0.0, -1.0, 4.0):
        assert_same(compiled(X, k), reciprocal_or_zero(X, k))


STATE = {  # the source of `f`, and a change to make after two calls
    "objects, functions and classes as keys": (
        """
        class A: k = 2
        a = A()
        def g(): pass
        D, S = {a: 2, g: 3, np.sum: 5, A: 7}, {a, g}
        def f(x): return [D.get(k) for k in (a, g, np.sum, A)], a in S, g in S, list(D)[3].k
        """,
        "A.k = D[g] = 11; S.remove(g)",
    ),
    "objects in what is not followed": (
        """
        class A: pass
        a = A()
        Q, I = collections.deque([a]), {id(a): 2}
        def f(x): return a in Q, I.get(id(a))
        """,
        "Q.clear()",
    ),
    "a set that grows": (
        """
        def g(): return S
        S = {g}
        def f(x): S.add(len(g())); return len(S)
        """,
        "pass",
    ),
    "a module's variable, from both sides": (
        """
        m = types.ModuleType("settings")
        exec("K = 2\\ndef read(): return K\\ndef bump():\\n global K; K += 1", vars(m))
        def f(x):
            before = m.read(); m.K *= 2; after = m.read(); m.bump()
            return before, after, m.K
        """,
        "m.K = 1",
    ),
    "an object's dict": (
        """
        a = types.SimpleNamespace(k=1)
        def f(x): a.__dict__["k"] += 1; a.k *= 2; return a.k, a.__dict__["k"]
        """,
        "a.k = 0",
    ),
    "bound methods": (
        """
        L, W = [], np.ones(3)
        push, total = L.append, W.sum
        def f(x): len(L); push(1); W[0] += 1; return len(L), total()
        """,
        "L.clear()",
    ),
    "a named tuple's default": (
        """
        W = np.ones(3)
        P = collections.namedtuple("P", "w", defaults=[W])
        def f(x): return x * P().w
        """,
        "W[:] = 2",
    ),
    "a named tuple's class attribute": (
        """
        class P(collections.namedtuple("P", "w")): k = 2
        p = P(1)
        def f(x): return x * p.k
        """,
        "P.k = 3",
    ),
    "an inherited __setattr__": (
        """
        K = 2
        class Base:
            def __setattr__(self, name, value): object.__setattr__(self, name, value * K)
        class A(Base):
            def __init__(self): self.k = 1
        def f(x): return x * A().k
        """,
        "K = 3",
    ),
    "a dtype by its name": (
        """
        NAME = "float32"
        def f(x): return x.astype(getattr(np, NAME))
        """,
        "NAME = 'int8'",
    ),
}


@pytest.mark.parametrize("name", STATE)
def test_captured_state_behaves_as_in_python(name):
    source, change = STATE[name]
    ours, theirs = ({**globals(), "collections": collections, "types": types} for _ in range(2))
    for scope in (ours, theirs):
        exec(textwrap.dedent(source), scope)
    compiled = jit(ours["f"])
    for step in ("pass", "pass", change):
        for scope in (ours, theirs):
            exec(step, scope)
        assert_same(compiled(X), theirs["f"](X))


def test_a_deep_copy_that_would_miss_a_write_is_refused():
    class Layer:
        weight = None

    def copied(x):
        layer.weight += 1
        return copy.deepcopy(layer).weight

    layer = Layer()
    layer.weight = np.ones(3)
    with pytest.raises(UnsupportedError, match="deep copy"):
        jit(copied)(X)


def test_a_reshape_to_none_is_a_view_of_the_same_shape():
    def function(x):
        y = x * 2
        y.reshape(None)[0] = 0
        return y

    assert_same(jit(function)(X), function(X))
