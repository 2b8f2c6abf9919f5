"""State that the trace does not follow is seen afresh in each call, or the function is refused."""

import collections
import copy
import sys
import types

import numpy as np
import pytest
from beside_python import Compared, assert_same, jit, script

from treadle import UnsupportedError

X = np.array([1.0, 2, 3])

CHANGES = {  # the source of `f`, and a change to make after two calls
    "a special method is added": (
        """
        class Base: pass
        class A(Base): pass
        a = A()
        def f(x): return x if a else -x
        """,
        "Base.__bool__ = lambda self: False",
    ),
    "a named tuple gains an operator": (
        """
        P = collections.namedtuple("P", "a")
        p = P(2)
        def f(x): return x * len(p * 2)
        """,
        "P.__mul__ = lambda self, n: ()",
    ),
    "a key changes its type": (
        """
        D = {1: 0}
        def f(x): return [np.int8([1]) * key for key in D]
        """,
        "D = {1.0: 0}",
    ),
    "a member changes its sign": (
        """
        S = {0.0}
        def f(x): return [np.copysign(x, member) for member in S]
        """,
        "S = {-0.0}",
    ),
    "eval reads globals": (
        """
        K = 2
        def f(x): return eval("np.sqrt(x) * K + int(x is x)")
        """,
        "K = 3",
    ),
    "print options": (
        "def f(x): return np.array2string(np.ones(1) / 3), np.array_str(np.ones(1) / 7)",
        "pass",
    ),
    "a seeded generator is copied": (
        """
        rng = np.random.default_rng(0)
        def f(x): return x + copy.deepcopy(rng).normal(size=3)[x.argmax()], rng.random()
        """,
        "rng.random()",
    ),
    "a deque keeps what is known": (
        """
        class A: pass
        Q, a = collections.deque(), A()
        def f(x):
            kinds = [type(item).__name__ for item in Q], [item is a for item in Q]
            Q.extend([np.zeros(2), a, x.shape[0]])
            return kinds
        """,
        "assert type(Q[0]) is np.ndarray and Q[1] is a",
    ),
    "an object is read just before it is written to": (
        """
        class A:
            @functools.cached_property
            def first(self): return self.u * 2
        a = A()
        a.u = np.ones(3)
        def f(x): old = copy.deepcopy(a).u + a.first; a.u += x; return old
        """,
        "del a.first",
    ),
    "a cache beside other state": (
        """
        W, LOG, K = np.zeros(3), [], 2
        @functools.lru_cache
        def table(n): return np.arange(n) * K
        def f(x): W[:] += x; LOG.append(1); return W * table(len(LOG)).sum()
        """,
        "K = 3",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    source, change = CHANGES[name]
    ours, theirs = script(source), script(source)
    compiled = jit(ours.f)
    for step in ("pass", "pass", change):
        for module in (ours, theirs):
            exec(step, vars(module))
        assert_same(compiled(X), theirs.f(X))


def test_changes_before_an_error_are_kept():
    module = script("LOG, N = [], 0\ndef f(x):\n global N; N += 1; LOG.append(N); raise KeyError")
    compiled = jit(module.f)
    for length in (3, 2):
        with pytest.raises(KeyError):
            compiled(X[:length])
    assert (module.N, module.LOG) == (2, [1, 2])


def test_print_options_are_not_frozen():
    compared = Compared(lambda: np.array2string(np.ones(1) / 3))
    compared()
    with np.printoptions(precision=2):
        compared()


def test_equal_keys_of_an_argument_are_told_apart():
    compared = Compared(lambda table: {key: np.int8([1]) * key for key in table})
    for key in (1, 1.0, True, 1):
        compared({key: X})


def test_a_replaced_module_is_seen(monkeypatch):
    def function(x):
        from replaced import scale

        return x * scale

    compared = Compared(function)
    for scale in (2, 3):
        monkeypatch.setitem(sys.modules, "replaced", module := types.ModuleType("replaced"))
        module.scale = scale
        compared(X), compared(X)
    assert compared.traces == 2


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("name", ["rand", "randn"])
def test_random_numbers_outside_numpy_random_are_not_frozen(name):
    from numpy import matlib

    compiled = jit(lambda x: x + np.asarray(getattr(matlib, name)(3)))
    assert len({compiled(X).tobytes() for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("state", "helper", "body"),
    [
        ("S = np.zeros(3)", "return S.sum()", "S[:] = x; return helper()"),
        ("S = np.zeros(3)", "S[0] = 5", "y = x * S; helper(); return y"),
        ("S = [1]", "return len(S)", "S.append(2); return helper()"),
        ("S = [1]", "S.append(2)", "len(S); helper(); return len(S)"),
        ("S = 1", "return S", "global S; S = 2; return helper()"),
        ("S = 1", "global S; S += 1", "first = S; helper(); return first, S"),
        ("S = types.SimpleNamespace(a=np.ones(3))", "return S.a[0]", "S.a += x; return helper()"),
    ],
)
def test_code_that_would_see_old_contents_is_refused(state, helper, body):
    module = script(f"{state}\n@functools.cache\ndef helper(): {helper}\ndef f(x): {body}")
    with pytest.raises(UnsupportedError, match="helper is not followed"):
        jit(module.f)(X)


def test_a_cached_property_that_would_miss_a_write_is_refused():
    module = script(
        """
        class A:
            @functools.cached_property
            def doubled(self): return self.u * 2
        a = A()
        a.u = np.ones(3)
        def f(x): a.u += x; return a.doubled
        """
    )
    with pytest.raises(UnsupportedError, match="would see old contents"):
        jit(module.f)(X)


def test_a_write_to_an_argument_that_another_object_holds_is_refused():
    held = collections.deque([X.copy()])

    def function(x):
        x += 1
        return float(held[0][0])

    with pytest.raises(UnsupportedError, match="deque is not followed"):
        jit(function)(held[0])
    assert jit(function)(X.copy()) == 1


@pytest.mark.parametrize(
    "keep",
    [
        lambda state, x: state.recent.append(x),
        lambda state, x: state.groups["a"].append((1, x.sum())),
        lambda state, x: setattr(state, "new", collections.deque([x])),
    ],
)
def test_a_traced_array_is_not_kept_in_another_container(keep):
    state = types.SimpleNamespace(recent=collections.deque(), groups=collections.defaultdict(list))
    with pytest.raises(UnsupportedError, match="cannot be kept"):
        jit(lambda x: keep(state, x))(X)


class Slotted:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


def test_an_object_of_the_functions_own_holds_traced_arrays():
    Compared(lambda x: Slotted(x).item + eval("y * 2", {"y": x}))(X)
    Compared(lambda x: sum(collections.deque([x, x * 2, copy.copy(x)], 2)))(X)


@pytest.mark.parametrize(
    "body",
    [
        "a = np.zeros(2); np.ma.array(a)[0] = 5; return np.ones(2) * a",
        "a = np.zeros(2); m = np.ma.array(a); a[0] = 5; return m.sum()",
        "m = np.ma.zeros(2); a = np.asarray(m); m[0] = 5; return x[:2] * a",
        "a = np.zeros(2); next(np.nditer(a, op_flags=['readwrite']))[...] = 5; return a",
        "np.ma.array(W)[0] = 5; return x * W",
    ],
)
def test_a_write_through_an_alias_that_is_not_traced_is_refused(body):
    with pytest.raises(UnsupportedError, match="share its memory"):
        jit(script(f"W = np.zeros(3)\ndef f(x): {body}").f)(X)


def test_an_alias_that_is_only_read_is_fine():
    def function(x):
        a = np.arange(3.0)
        mean = np.ma.array(a, mask=[True, False, False]).mean()
        a[0] = mean
        return x * a

    Compared(function)(X)
