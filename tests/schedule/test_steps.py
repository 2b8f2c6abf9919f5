import pytest
from by_hand import Stepped
from targets import Target, normal

import treadle
from treadle import ScheduleError, ops
from treadle.ir import DType, Graph, Input, Op, Size, TensorType
from treadle.schedule import (
    Bind,
    ComputeAt,
    Group,
    Merge,
    Propagate,
    Reorder,
    RFactor,
    Schedule,
    Split,
    StageValue,
    Unroll,
    Vectorize,
)


def centre(x):
    return x - x.sum(1, keepdims=True)


SCHEDULES = {
    "none": [],
    "nested splits that do not divide": [
        Split("out", "i0", 6, "a", "b"),
        Split("out", "b", 4, "c", "d"),
        Propagate("out"),
        Bind("out", "a", "group"),
        ComputeAt("reduce0", "out", "d"),
    ],
    "two launches": [
        Split("reduce0", "r0", 8, "a", "b"),
        RFactor("reduce0", ["b"], "partial"),
        Bind("partial", "b", "group"),
    ],
    "rfactor twice": [
        Split("reduce0", "r0", 8, "a", "b"),
        RFactor("reduce0", ["a"], "first"),
        Split("reduce0", "a", 2, "c", "d"),
        RFactor("reduce0", ["d"], "second"),
    ],
    "threads and lanes combine": [
        Bind("out", "i0", "group"),
        Split("reduce0", "r0", 4, "a", "lane"),
        Split("reduce0", "a", 3, "step", "thread"),
        Bind("reduce0", "thread", "thread.x"),
        Vectorize("reduce0", "lane"),
        ComputeAt("reduce0", "out", "i0"),
    ],
    "a tile inside the reduction": [
        Split("reduce0", "i0", 4, "a", "b"),
        Reorder("reduce0", ["r0", "b"]),
        Unroll("reduce0", "b"),
    ],
    "local memory between threads": [
        Split("reduce0", "i0", 8, "a", "b"),
        Bind("reduce0", "b", "thread.x"),
        Merge("out", ["i0", "i1"], "all"),
        Split("out", "all", 8, "c", "d"),
        Bind("out", "d", "thread.x"),
        ComputeAt("reduce0", "out", None, "local"),
    ],
    "a staged input": [
        StageValue("row", "%0"),
        ComputeAt("row", "out", "i0"),
        ComputeAt("reduce0", "out", "i0"),
    ],
}


@pytest.mark.parametrize("backend", ["reference:kernels", "cpu"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_keeps_the_values(name, backend):
    pipeline = {"schedulers": [Stepped(SCHEDULES[name])]}
    compiled = treadle.jit(centre, backend=backend, pipeline=pipeline)
    Target(backend).check(centre, normal(13, 37), compiled=compiled)


@pytest.mark.parametrize("name", ["nested splits that do not divide", "two launches"])
def test_a_schedule_works_on_symbolic_extents(name):
    compiled = treadle.jit(
        centre, pipeline={"schedulers": [Stepped(SCHEDULES[name])]}, dynamic=True
    )
    for shape in [(13, 37), (1, 1), (6, 8), (0, 3)]:
        Target("cpu").check(centre, normal(*shape), compiled=compiled)


def schedule(rows=8):
    x = Input(TensorType(DType.FLOAT32, (rows, 8))).output()
    total = ops.reduce(ops.Fold(Op.ADD), x, [1])
    return Schedule(Group(Graph((x,), (ops.elementwise(Op.SUB, x, ops.expand_dims(total, [1])),))))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Split("out", "i2", 2, "a", "b")], "no axis 'i2'"),
        ([Split("otu", "i0", 2, "a", "b")], "Did you mean 'out'"),
        ([Split("out", "i0", 0, "a", "b")], "axis 'i0'.*factor 0"),
        ([Split("out", "i0", 2, "a", "i1")], "already has or had an axis 'i1'"),
        ([Merge("reduce0", ["i0", "r0"], "a")], "axis 'r0'.*only one"),
        ([Bind("reduce0", "r0", "group")], "axis 'r0'.*rfactor"),
        ([RFactor("reduce0", ["i0"], "p")], "axis 'i0'.*not reduced"),
        ([Split("out", "i1", 3, "a", "b"), Vectorize("out", "b")], "axis 'b'.*1, 2, 4"),
        ([Unroll("out", "i0"), Split("out", "i0", 2, "a", "b")], "axis 'i0'.*marked unroll"),
        ([ComputeAt("reduce0", "out", "i1")], "kept axis 'i1'"),
        ([ComputeAt("out", "reduce0", "i0")], "later stage"),
        (
            [
                Bind("reduce0", "i0", "thread.x"),
                Bind("out", "i1", "thread.x"),
                ComputeAt("reduce0", "out", None),
            ],
            "other iterations of axis 'i0'",
        ),
    ],
)
def test_an_illegal_step_is_refused_by_name(steps, message):
    with pytest.raises(ScheduleError, match=message):
        schedule().apply(*steps).lower()


def test_a_symbolic_axis_cannot_be_unrolled():
    with pytest.raises(ScheduleError, match="extent rows is not constant"):
        schedule(Size("rows")).apply(Unroll("out", "i0"))


def test_propagate_says_where_it_stopped():
    result = schedule().apply(
        Split("out", "i0", 2, "a", "b"), Split("out", "i1", 2, "c", "d"), Propagate("out")
    )
    assert result.axes("reduce0") == {"a": 4, "b": 2, "r0": 8}
    assert len(result.notes) == 1
    assert "no axis 'i1'" in result.notes[0]
