"""Programs that a driver or a C compiler once built wrongly. CI repeats them on PoCL 7.1."""

import numpy as np
import pytest
from lasting import CPU, EMULATOR, OPENCL
from targets import normal

import treadle

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("backend", [CPU, OPENCL, EMULATOR])]


def test_no_turn_of_a_loop_runs_twice(backend):
    """PoCL 7.1 stored a whole vector where a row ended in part of one."""
    x = (normal(9, 70) * 50).astype(np.int8)
    np.testing.assert_array_equal(treadle.jit(lambda x: x.T @ x, backend=backend)(x), x.T @ x)


def test_the_lanes_of_an_index_keep_their_order(backend):
    """LLVM 19 mixed up those that follow from one another, under Clang and under PoCL."""
    x = np.arange(1, 8, dtype=np.int32)
    np.testing.assert_array_equal(
        treadle.jit(lambda x: np.diag(x, -2), backend=backend)(x), np.diag(x, -2)
    )
