"""The elementwise scheduler moves every element to its place, however it tiles them."""

import numpy as np
import pytest
from targets import normal

import treadle


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transpose_is_right_where_its_tiles_do_not_divide_it(dynamic):
    def function(x, y):
        return x.transpose(0, 2, 1)[:, ::-1] + y

    x, y = normal(2, 150, 135), normal(135, 150)
    np.testing.assert_array_equal(treadle.jit(function, dynamic=dynamic)(x, y), function(x, y))
