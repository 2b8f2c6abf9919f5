"""Threads that share memory wait for each other, also where a row is wider than a warp."""

import numpy as np
import pytest
from by_hand import Written
from corpus import row_sums, zero_then_add

import treadle
from treadle import RaceError
from treadle.ir import Barrier, statements

WIDE = np.ones((64, 8192), np.float32)


def barriers(kernel):
    return sum(isinstance(statement, Barrier) for statement in statements(kernel.ir.body))


# Fuser #489
def two_centred_rows(a):
    b = 2 * a
    return (a - a.sum(1, keepdims=True)) + (b - b.sum(1, keepdims=True))


# hidet #325
@pytest.mark.parametrize(
    ("function", "x", "value"),
    [(row_sums, WIDE, 8192), (two_centred_rows, np.ones((128, 1024), np.float32), -3069)],
    ids=["one sum", "two sums"],
)
def test_several_warps_add_up_a_row_in_one_kernel(device, function, x, value):
    pipeline = None if device.backend.startswith("cuda") else "gpu-schedules"
    compiled = treadle.jit(function, backend=device.backend, pipeline=pipeline)
    np.testing.assert_array_equal(compiled(x), value)
    if not device.device.runs_graphs:
        (kernel,) = compiled.lower(x).kernels
        assert kernel.ir.thread_count > 32
        assert barriers(kernel)


def test_zero_then_add_gets_its_barriers_and_is_refused_without_them(target):
    def lower(**more):
        options = target.options(schedulers=[Written(zero_then_add)], **more)
        if target.device.runs_graphs:
            options["backend"] = "reference:kernels"
        return treadle.jit(row_sums, **options).lower(WIDE)

    assert barriers(lower().kernels[0]) == 2
    with pytest.raises(RaceError, match="race on local buffer 'total'"):
        lower(remove=["barriers"])
