"""Loops, branches, updates and run-time sizes, which need nothing of a backend but its memory."""

import concurrent.futures

import numpy as np
import pytest

import treadle
from treadle import BackendError, ops
from treadle.ir import CheckError, DType, Graph, Input, Size, TensorType, Value, below, require
from treadle.testing import random_control_flow
from treadle.testing.conformance._target import Target


def _running_totals() -> Graph:
    """The sums of the first rows of a matrix, for a number of rows that the data gives."""
    rows = Size("rows")
    x = Input(TensorType(DType.INT32, (rows, 37))).output()
    count = Input(TensorType(DType.INT64, ())).output()

    def step(i: Size, total: Value) -> list[Value]:
        require(below(i, rows), "there is no such row")
        total = ops.add(total, ops.view(x, [37], lambda axes: (i, *axes)))
        return [total, total]

    zeros = ops.broadcast_to(ops.constant(0, x.dtype), [37])
    return Graph(
        (x, count), tuple(ops.loop(step, [zeros], trips=ops.run_time_size(count))), (rows,)
    )


class ControlTests:
    @pytest.mark.parametrize("seed", range(6))
    def test_random_control_flow_agrees_with_numpy(self, target: Target, seed: int) -> None:
        target.check_sample(random_control_flow(seed))

    def test_calls_of_a_loop_do_not_disturb_each_other(self, device: Target) -> None:
        """They fail, overlap in time, take strided arguments and keep their outputs."""
        device.require(np.int64)
        run = treadle.compile(_running_totals(), **device.options())
        x = np.arange(9 * 74, dtype=np.int32).reshape(9, 74)[::-1, ::2]
        with pytest.raises(BackendError, match="out of memory"):
            run(x, np.array(2**45))
        with pytest.raises(CheckError, match="no such row"):
            run(x, np.array(10))
        counts = [9, 0, 1, 5] * 3
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            calls = [pool.submit(run, x, np.array(n), keep_on_device=[n % 2]) for n in counts]
        for count, call in zip(counts, calls, strict=True):
            last, totals = map(np.asarray, call.result())
            np.testing.assert_array_equal(last, x[:count].sum(0))
            np.testing.assert_array_equal(totals, x[:count].cumsum(0))
