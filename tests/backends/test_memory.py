"""What a call may assume of its arguments, and what it promises of its results."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from targets import normal, softmax

from treadle import InputError


def test_any_strides_byte_order_and_alignment(device):
    compiled, x = device.jit(lambda x: x + 1), normal(6, 40)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in (
        np.asfortranarray(x),
        x[::-1],
        x.astype(">f4"),
        unaligned,
        np.broadcast_to(x[0], x.shape),
    ):
        np.testing.assert_array_equal(compiled(given), given + 1)


def test_results_belong_to_the_caller(device):
    def twice(x):
        y = x * 2
        return y, y, y.reshape(-1), x

    compiled, x = device.jit(twice), normal(3, 5)
    results = compiled(x)
    compiled(x + 1)
    for k, (got, expected) in enumerate(zip(results, twice(x), strict=True)):
        np.testing.assert_array_equal(got, expected)
        assert not any(np.shares_memory(got, other) for other in (x, *results[:k]))


def test_an_index_out_of_range_is_an_error_and_the_next_call_works(device):
    compiled, table = device.jit(lambda table, rows: table[rows] * 2), normal(7, 33)
    for bad in (7, -8, 2**40):
        with pytest.raises(InputError, match="out of range for an axis of length 7"):
            compiled(table, np.array([0, bad, 1]))
    np.testing.assert_array_equal(compiled(table, np.array([6, -7, -1])), table[[6, -7, -1]] * 2)


def test_threads_may_call_at_once_and_get_the_same_bits(device):
    compiled, w = device.jit(lambda x, w: softmax(x @ w)), normal(30, 200)
    inputs = [normal(70, 30, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: compiled(x, w), inputs * 2))
    np.testing.assert_array_equal(together, [compiled(x, w) for x in inputs * 2])
