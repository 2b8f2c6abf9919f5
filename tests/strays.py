"""One program with every way to index by data, and the indices that it must refuse."""

import numpy as np
import pytest

from treadle import InputError

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


def strays(dtype, extent):
    """Just past each end, the ends of the type, and what 32 bits would take for a good index."""
    limits = np.iinfo(dtype)
    wanted = {extent, -extent - 1, limits.min, limits.max, 2**31, 2**32, -(2**32), 2**63}
    return sorted(n for n in wanted if limits.min <= n <= limits.max and not -extent <= n < extent)


def assert_strays_refused(call, indices, extent, error=InputError):
    """`call` takes a list like `indices`. Each array in turn gets a bad index, first and last."""
    for k, good in enumerate(indices):
        for turn, stray in enumerate(strays(good.dtype, extent)):
            bad = good.copy()
            bad.flat[-(turn % 2)] = stray
            with pytest.raises(error, match=f"out of range for an axis of length {extent}$"):
                call([*indices[:k], bad, *indices[k + 1 :]])


def _indexing(x, indices):
    *each, taken, along, row, column, put, added, one = indices
    read = sum(x[rows] for rows in each) + np.take(x, taken, 0)
    read += np.take_along_axis(x, along[:, None], 0) + x[row, column][:, None]
    changed = x.copy()
    changed[put] = 1
    np.add.at(changed, added, 2)
    changed[one] = 3
    return read, changed


def check_indexing(target):
    compiled, x = target.jit(_indexing), np.arange(49, dtype=np.int32).reshape(7, 7)
    indices = [
        np.array([6, -7 if np.dtype(dtype).kind == "i" else 0, 3], dtype)
        for dtype in (*INTEGERS, "u8", "i8", "i4", "u8", "i1", "u8")
    ]
    indices.append(np.array(-2))
    assert_strays_refused(lambda given: compiled(x, given), indices, 7)
    expected = _indexing(x, [index.astype(np.int64) for index in indices])
    for got, wanted in zip(compiled(x, indices), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def check_empty_axis(target):
    compiled = target.jit(lambda x, rows: x[rows], dynamic=True)
    assert compiled(np.ones((0, 3), np.int32), np.zeros(0, np.int64)).shape == (0, 3)
    for stray in (0, -1):
        with pytest.raises(InputError, match="out of range for an axis of length 0"):
            compiled(np.ones((0, 3), np.int32), np.array([stray]))
