"""A pandas Series as an argument gives pandas' answer, or is refused."""

import numpy as np
import pytest
from beside_python import Compared, assert_same, jit

from treadle import UnsupportedError

pd = pytest.importorskip("pandas")


def same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        if isinstance(theirs, pd.Series):
            pd.testing.assert_series_equal(ours, theirs, check_exact=False, rtol=1e-6)
        else:
            assert_same(ours, theirs)


PROGRAMS = {
    "values": lambda s, t: (np.asarray(s), s.values * 2, s.to_numpy(float), np.array([s, t])),
    "arithmetic": lambda s, t: (s * 2.5 + 1, 1 / t, s - t, s + s, t % 2, -s, s > t, t.values * s),
    "ufuncs": lambda s, t: (np.sqrt(t), np.maximum(s, t), np.isnan(s), abs(s)),
    "reductions": lambda s, t: (s.sum(), s.mean(), s.min(), s.max(), s.prod(), s.median()),
    "spread": lambda s, t: (s.std(), s.var(ddof=0), s.std(ddof=9), s.sum(skipna=False), s.count()),
    "NumPy's reductions": lambda s, t: (np.sum(s), np.mean(s), np.std(s), np.max(s), np.median(t)),
    "functions": lambda s, t: (np.where(s > 1, s, 0), np.dot(t, t), t @ t, np.diff(s), len(s)),
    "methods": lambda s, t: (s.fillna(0), s.isna(), s.cumsum(), s.round(1), s.any(), s.all()),
    "standardised": lambda s, t: ((s - s.mean()) / s.std(), isinstance(s, pd.Series)),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_matches_pandas(name, dtype):
    compared = Compared(PROGRAMS[name], same)
    missing = 0 if dtype is np.int64 else np.nan
    for index, label in (([3, 1, 2, 0], "s"), (list("abcd"), "t")):
        s = pd.Series(np.array([1.25, missing, 4, -2], dtype), index, name=label)
        compared(s, pd.Series(np.array([1, 2, 3, 5], dtype), index, name="t"))


def test_series_with_other_labels_are_not_paired_by_position():
    compared, s = Compared(lambda a, b: (a + b,), same), pd.Series([1.0, 2])
    compared(s, s * 2), compared(s + 1, s)
    assert compared.traces == 1
    with pytest.raises(UnsupportedError, match="different indexes"):
        compared.compiled(s, s[::-1])
    assert_same(jit(lambda a, b: a.values + b.values)(s, s[::-1]), np.array([3.0, 3]))


def doubled_in_place(s):
    s *= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda s: s[0],
        lambda s: s.shift(1),
        lambda s: s.index,
        lambda s: 0 in s,
        lambda s: 7 // s,
        lambda s: np.argmax(s),
        lambda s: s.values.fill(0),
        doubled_in_place,
    ],
)
def test_what_needs_labels_or_pandas_own_rules_is_refused(function):
    with pytest.raises(UnsupportedError, match="Series"):
        jit(function)(pd.Series([5, 0], [1, 0]))
