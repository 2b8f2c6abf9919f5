"""Subclasses of `ndarray`, other libraries' arrays and their functions keep their own meaning."""

import numpy as np
import pytest
from beside_python import Compared, jit

from treadle import UnsupportedError

X = np.array([1.0, 2, 3])
pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")


class Scaled(np.ndarray):
    def __array_finalize__(self, source):
        self.scale = getattr(source, "scale", 1000)


def test_a_matrix_multiplies_as_a_matrix():
    m = np.matrix([[1.0, 2], [3, 4]])
    Compared(lambda: np.ones(2) @ np.asarray(np.eye(2) * m))()
    Compared(lambda: np.asarray(np.ones((2, 2)) * np.matrix("1 2; 3 4")))()
    Compared(lambda: (np.arange(3.0) / np.ma.array([1.0, 0, 2])).sum())()
    with pytest.raises(UnsupportedError, match="a matrix has operators of its own"):
        jit(lambda x: np.asarray(x * m))(np.eye(2))


@pytest.mark.parametrize(
    "question",
    [
        lambda a: getattr(a, "scale", 1.0),
        lambda a: hasattr(a * 2, "scale"),
        lambda a: a.scale,
        lambda a: isinstance(a, Scaled),
        lambda a: type(a) is np.ndarray,
        lambda a: a.__class__.__name__,
    ],
)
def test_a_question_about_a_subclass_is_refused(question):
    scaled = X.view(Scaled)
    for function, argument in ((question, scaled), (lambda x: question(x * scaled), X)):
        with pytest.raises(UnsupportedError, match="Scaled may have passed on"):
            jit(function)(argument)


def test_what_a_subclass_leaves_alone_compiles():
    compared = Compared(lambda a: float((a * 2)[0]) if isinstance(a, np.ndarray) else None)
    compared(X.view(Scaled)), compared(X.view(Scaled))
    assert compared.traces == 1
    scaled = X.view(Scaled)
    Compared(lambda x: x * scaled.scale)(X)


class Wrapper:
    def __init__(self, data):
        self.data = data

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.data, dtype)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x * w,
        lambda x, w: np.asarray(w)[x.argmax()] + np.array(w, np.float32),
        lambda x, w: np.dot(w, x) + np.sum(w) + np.exp(w),
        lambda x, w: np.concatenate([x, w]),
        lambda x, w: x + np.poly1d(w)(2),
    ],
)
def test_an_object_with_an_array_method_is_read_afresh(use):
    wrapper = Wrapper(X.copy())
    compared = Compared(lambda x: use(x, wrapper))
    compared(X)
    wrapper.data += 1
    compared(X)


def test_an_object_that_overrides_operators_is_asked():
    class ByPriority(Wrapper):
        __array_priority__ = 100

        def __rmul__(self, other):
            return other - self.data

    class ByUfunc(Wrapper):
        def __array_ufunc__(self, ufunc, method, first, _):
            return ufunc(first, self.data) * 10

    class OptsOut(ByPriority):
        __array_ufunc__ = None

    for kind in (ByPriority, ByUfunc, OptsOut):
        Compared(lambda x, w=kind(X + 1): x * w)(X)  # noqa: B008


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_scipys_softmax_and_its_relatives_compile_once(name, dtype):
    function = getattr(pytest.importorskip("scipy.special"), name)
    compared = Compared(lambda x: (function(x), function(x, axis=-1)))
    compared(np.array([[1, 2, 2], [0, -40, 5]], dtype))
    compared(np.array([[0, -40, -50], [7, 7, 7]], dtype))
    if dtype is np.float32:
        with np.errstate(all="ignore"):
            compared(np.array([[-np.inf] * 3, [np.inf, 0, 1]], dtype))
    assert compared.traces == (2 if dtype is np.float32 else 1)


@pytest.mark.parametrize(
    ("module", "name"),
    [("scipy.linalg", "norm"), ("scipy.ndimage", "sobel")],
)
def test_a_library_that_cannot_take_a_stand_in_is_named_with_the_users_line(module, name):
    function = getattr(pytest.importorskip(module), name)
    with pytest.raises(UnsupportedError, match=r"test_foreign_arrays\.py:\d+: .*host_call"):
        jit(lambda x: function(x))(X)
