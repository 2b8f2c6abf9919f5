"""A write to an argument reaches the caller's array, or is refused before anything runs."""

import numpy as np
import pytest
from targets import normal

import treadle


def accumulate(x, y):
    x += y
    return x.sum()


compiled = treadle.jit(accumulate, backend="reference")


def test_any_strides_and_byte_order_are_written_and_nothing_beside_them():
    for dtype in ("=f4", ">f4"):
        got, expected = (normal(4, 6).astype(dtype) for _ in range(2))
        compiled(got[::-1, ::2], got[:, 1::2])
        accumulate(expected[::-1, ::2], expected[:, 1::2])
        np.testing.assert_array_equal(got, expected, strict=True)


def test_a_write_that_could_not_be_seen_as_in_numpy_is_refused():
    x, strided = np.ones(8, np.float32), np.lib.stride_tricks.as_strided
    cases = [
        (np.broadcast_to(x, 8), x.copy(), "is read-only"),
        (x[1:], x[:-1], "overlaps argument 'y'"),
        (x, x, "overlaps argument 'y'"),
        (strided(x, (3, 3), (8, 4)), x[:3].copy(), "has elements that share memory"),
    ]
    for target, other, problem in cases:
        with pytest.raises(treadle.InputError, match=f"writes to argument 'x', which {problem}"):
            compiled(target, other)
    assert x.tolist() == [1] * 8
    compiled(strided(x, (3, 2), (8, 12)), np.ones(2, np.float32))  # axes interleave, but are apart
    assert x.tolist() == [2, 1, 2, 2, 2, 2, 1, 2]
