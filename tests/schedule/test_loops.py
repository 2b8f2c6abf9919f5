"""The loops and branches that hand-built kernels share."""

import numpy as np
import pytest

import treadle
from treadle.ir import Size, evaluate_index
from treadle.schedule import covering_sizes, vector_loop


@pytest.mark.parametrize(("extent", "stop"), [(8, None), (10, None), (10, 5), (10, 11), (10, 0)])
def test_a_vector_loop_visits_each_index_before_its_end_once(extent, stop):
    @treadle.kernel
    def add(k, x):
        y = k.output(x.dtype, x.shape)
        with vector_loop(k, extent, 4, stop=stop) as i:
            k.store(y[i], k.load(y[i]) + k.load(x[i]))
        return y

    x = np.arange(1, 13, dtype=np.float32)
    expected = np.where(np.arange(12) < min(extent, extent if stop is None else stop), x, 0)
    np.testing.assert_array_equal(treadle.jit(add, backend="reference")(x), expected)


def test_just_the_least_size_that_covers_is_chosen():
    n = Size("n")
    cases = list(covering_sizes([6, 1, 3, 6], n))
    chosen = [
        [size for size, mask in cases if all(evaluate_index(c, {n: needed}) >= 0 for c in mask)]
        for needed in range(9)
    ]
    assert chosen == [[1], [1], [3], [3], [6], [6], [6], [6], [6]]
