"""The elementwise scheduler moves every element to its place, however it tiles them."""

import numpy as np
import pytest
from targets import normal

import treadle


@pytest.mark.parametrize(("dynamic", "rows"), [(False, 135), (True, 135), (False, 1024)])
def test_a_transpose_is_right_where_its_tiles_do_not_divide_it(dynamic, rows):
    def function(x, y):
        return x.transpose(0, 2, 1)[:, ::-1] + y

    x, y = normal(2, 150, rows), normal(rows, 150)
    np.testing.assert_array_equal(treadle.jit(function, dynamic=dynamic)(x, y), function(x, y))
