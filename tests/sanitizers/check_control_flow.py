"""Plans with loops, branches and run-time sizes, and their driver, for `tox -e sanitizers`."""

import numpy as np
import pytest
from by_hand import Written
from children import in_children
from targets import DRIVEN, Target

import treadle
from treadle import ops
from treadle.ir import DType, Graph, Input, Op, Size, TensorType
from treadle.plugins.cpu._bytecode import Bytecode
from treadle.testing import random_control_flow


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= 4)) for seed in range(60)]
)
@pytest.mark.parametrize("pipeline", [None, DRIVEN], ids=["default", "driven"])
def test_random_control_flow(seed, pipeline):
    Target("cpu", pipeline).check_sample(random_control_flow(seed))


def test_a_loop_in_one_kernel_stays_in_its_buffers():
    rows = Size("rows")
    x = Input(TensorType(DType.INT32, (rows, 19))).output()

    def step(i, total):
        total = ops.add(total, ops.view(x, [19], lambda at: (i, *at)))
        return total, total

    _, totals = ops.loop(step, [ops.constant(np.zeros(19, np.int32))], trips=rows)
    run = treadle.compile(Graph((x,), (totals,), (rows,)))
    for count in (7, 0, 1):
        given = np.arange(count * 19, dtype=np.int32).reshape(count, 19)
        np.testing.assert_array_equal(run(given)[0], given.cumsum(0))
    assert "sequential" in [kernel.ir.label for kernel in run.lower(given).kernels]


def shrinking(extra):
    """A loop whose kernel writes 9, 8 and 7 elements, and in its later trips `extra` more."""

    def write(k, source, result):
        with k.loop(9, stop=result.size + extra) as i:
            k.store(result[i], k.load(source[0]))

    def step(i, y):
        return [ops.elementwise(Op.NEG, ops.view(y, [9 - i], lambda _: [0]))]

    x = Input(TensorType(DType.FLOAT32, (9,))).output()
    (result,) = ops.loop(step, [x], trips=3)
    pipeline = {"passes": ["fuse", "plan-memory"], "schedulers": [Written(write)]}
    run = treadle.compile(Graph((x,), (result,)), pipeline=pipeline)
    return lambda: run(np.ones(9, np.float32))[0]


def test_an_overrun_into_what_an_earlier_trip_used_is_caught(capfd):
    assert shrinking(0)().tolist() == [1] * 7
    assert in_children(shrinking(1)) == [1]
    assert "ERROR: AddressSanitizer" in capfd.readouterr().err


def test_an_overrun_of_the_drivers_own_tables_is_caught(capfd, monkeypatch):
    monkeypatch.setattr(Bytecode, "end", lambda _: None)
    assert in_children(shrinking(0)) == [1]
    assert "READ of size 8" in capfd.readouterr().err
