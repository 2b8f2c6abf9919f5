"""The converters give NumPy's values, shapes and dtypes, and refuse what they do not honour."""

import math
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from numpy_calls import ARRAYS, CALLS, check, function_of

import treadle
from treadle import InputError, UnsupportedError
from treadle.plugins.numpy import SECTIONS

UFUNCS = [getattr(np, name) for name in SECTIONS["Ufuncs"] if "." not in name]
FOLDS = [
    getattr(np, name[:-7]) for name in SECTIONS["Reductions and scans"] if name.endswith(".reduce")
]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("text", CALLS, ids=lambda text: text[:40])
def test_a_function_matches_numpy(text, dynamic):
    function, arguments = function_of(text)
    check(function, *arguments, dynamic=dynamic)


def test_every_function_is_called_by_some_test():
    text = " ".join(CALLS)
    tested_apart = (
        "Ufuncs",
        "Fourier transforms",
        "`scipy.special`",
        "Creating arrays",
        "Linear algebra",
    )
    names = [n for title, part in SECTIONS.items() if title not in tested_apart for n in part]
    names = [
        name
        for name in names
        if not name.endswith((".reduce", ".reduceat", ".accumulate", "_like"))
    ]
    assert {name for name in names if f"np.{name}" not in text} <= {"shape", "ndim"}


@pytest.mark.parametrize("name", ["s", "i", "b"])
def test_every_ufunc_matches_numpy(name):
    x = ARRAYS[name].ravel()[:13]

    def takes(ufunc):
        if name != "s" and ufunc in (np.power, np.reciprocal):
            return False
        try:
            return ufunc.resolve_dtypes((*[x.dtype] * ufunc.nin, *[None] * ufunc.nout))
        except TypeError:
            return False

    ufuncs = tuple(filter(takes, UFUNCS))

    def function(a, b):
        results = [ufunc(*(a, b)[: ufunc.nin]) for ufunc in ufuncs]
        return [part for r in results for part in (r if isinstance(r, tuple) else [r])]

    check(function, x, x[:, None])


def test_bit_level_ufuncs_have_numpys_bits():
    def function(a, b):
        return np.nextafter(a, b), np.copysign(a, b), np.trunc(a), *np.modf(a)

    x = ARRAYS["s"][:-1]
    results = treadle.jit(function, backend="reference")(x, x[:, None])
    with np.errstate(all="ignore"):
        assert [r.tobytes() for r in results] == [r.tobytes() for r in function(x, x[:, None])]


@pytest.mark.parametrize("ufunc", FOLDS, ids=lambda ufunc: ufunc.__name__)
def test_a_ufunc_reduces_and_accumulates(ufunc):
    def function(x, mask):
        scanned, parts = ufunc.accumulate(x, -1), ufunc.reduceat(x, [0, 3, 1], 1)
        return ufunc.reduce(x), ufunc.reduce(x, 1, where=mask, initial=1), scanned, parts

    check(function, ARRAYS["i" if "bitwise" in ufunc.__name__ else "n"], ARRAYS["b"])


def test_one_program_serves_many_sizes(compiles):
    def function(x):
        rolled, padded = np.roll(x, 1, 0), np.pad(x, 1, "symmetric")
        return rolled, padded, np.gradient(x, axis=1), np.tril(x), np.nanstd(x, 0), np.tile(x, 2)

    compiled = treadle.jit(function, backend="reference", dynamic=True)
    for shape in (5, 4), (9, 7), (4, 11):
        x = np.random.default_rng(0).normal(size=shape)
        for got, wanted in zip(compiled(x), function(x), strict=True):
            np.testing.assert_allclose(got, wanted)
    assert compiles() == 1


@pytest.mark.parametrize(
    "text",
    [
        "np.bitwise_xor.reduce(i), np.nanmax(n, 1), np.roll(x, 2, 1), np.pad(x, 3, 'symmetric')",
        "np.convolve(v, k[:3]), np.interp(x, [-1, 0, 2], v[:3]), u > k, np.hypot(x, v), np.log2(f)",
        pytest.param("np.argsort(long, stable=True), np.nanmedian(n, 1)", marks=pytest.mark.slow),
    ],
    ids=["moves", "computes", "sorts"],
)
def test_generated_code_matches_numpy(text):
    function, arguments = function_of(text)
    check(function, *arguments, backend="cpu")


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("erf", math.erf),
        ("erfc", math.erfc),
        ("ndtr", lambda x: (1 + math.erf(x / 2**0.5)) / 2),
        ("expit", lambda x: (1 + math.tanh(x / 2)) / 2),
        ("log_expit", lambda x: -math.log(1 + math.exp(-x))),
        ("logit", lambda x: 2 * math.atanh(2 * x - 1)),
        ("xlogy", lambda x: math.log(x**x)),
        ("xlog1py", lambda x: math.log((1 + x) ** x)),
    ],
)
def test_special_functions_arrive_by_name(name, oracle):
    def function(x):
        ufunc = types.SimpleNamespace(__name__=name, nin=1 + name.startswith("x"), nout=1)
        return x.__array_ufunc__(ufunc, "__call__", *[x] * ufunc.nin)

    x = np.linspace(0 if name[0] == "x" else 0.01, 0.99, 9)
    got = treadle.jit(function, backend="reference")(x)
    np.testing.assert_allclose(got, list(map(oracle, x)), 1e-13, 1e-15)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("np.pad(x, 1, 'median')", UnsupportedError, "mode='median'"),
        ("np.pad(x, 1, 'reflect', reflect_type='odd')", UnsupportedError, "reflect_type"),
        ("np.interp(x, v, v, period=0)", InputError, "period"),
        ("np.quantile(x, 0.5, method='hazen')", UnsupportedError, "method"),
        ("np.quantile(x, v)", InputError, "between 0 and 1"),
        ("np.repeat(v, -k)", InputError, "negative"),
        ("np.bincount(k - 1)", InputError, "negative"),
        ("np.bincount(k, v[1:])", InputError, "wrong shape"),
        ("np.histogram(x, 'auto')", UnsupportedError, "bins='auto'"),
        ("np.histogram(n)[0]", InputError, "not finite"),
        ("np.histogram(x, 3, (z, 0))[0]", InputError, "ends before"),
        ("np.histogram(x, v)[0]", InputError, "must rise"),
        ("np.digitize(x, v)", InputError, "only rise or only fall"),
        ("np.partition(v, 5)", InputError, "out of range"),
        ("np.insert(v, k + 3, 0)", IndexError, "out of range"),
        ("np.add.reduceat(v, k + 2)", IndexError, "out of range"),
        ("np.unravel_index(k, (3, 1))", InputError, "out of range"),
        ("np.ravel_multi_index((k, k), (4, 3))", InputError, "out of range"),
        ("np.arange(0, 1, k[1])", ZeroDivisionError, "step"),
        ("x.view('f4')", UnsupportedError, "same width"),
        ("x.view('i8').fill(0)", UnsupportedError, "show through"),
        ("setattr(x, 'shape', -1)", UnsupportedError, "caller"),
        ("x[x > 9].max()", ValueError, "empty axis"),
        ("x[x > 9].argmin()", ValueError, "empty axis"),
        ("x[b][v > 0]", IndexError, "boolean index"),
        ("np.cov(x, aweights=v)", UnsupportedError, "aweights"),
        ("np.nan_to_num(x, copy=False)", UnsupportedError, "copy"),
        ("np.max(x, where=b)", InputError, "needs 'initial'"),
        ("np.sum(x, where=i)", InputError, "must be boolean"),
        ("np.add(x, 1, dtype=int)", InputError, "same_kind"),
        ("np.split(v, 2)", InputError, "evenly"),
        ("np.pad(x, -1)", InputError, "negative"),
        ("np.tensordot(x, v, ([0], [0]))", InputError, "cannot sum axes"),
        ("k ** -1", InputError, "negative power"),
        ("2 ** i", InputError, "negative power"),
        ("np.nanargmax(n, 1)", InputError, "all NaN"),
        ("np.average(v, weights=v * 0)", InputError, "sum to zero"),
        ("np.choose(-k, [1, 2, 3, 4])", InputError, "out of range"),
    ],
)
def test_what_is_not_honoured_is_an_error(text, error, message):
    function, arguments = function_of(text)
    with pytest.raises(error, match=message):
        treadle.jit(function, backend="reference")(*arguments)


def test_the_table_in_the_docs_is_current():
    script = Path(__file__).parents[2] / "scripts" / "numpy_functions.py"
    done = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
