import numpy as np
import pytest
from targets import Target, normal

import treadle
from treadle import ScheduleError, ops
from treadle.ir import DType, Graph, Input, Op, Size, TensorType
from treadle.schedule import (
    Bind,
    ComputeAt,
    Group,
    Inline,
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
    "staged, then inlined again": [StageValue("row", "%0"), Inline("row")],
    "a packed panel": [
        StageValue("panel", "%0"),
        Split("panel", "r0", 8, "a", "b"),
        Reorder("panel", ["a", "i0"]),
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
    compiled = treadle.jit(centre, backend=backend).with_schedule(SCHEDULES[name])
    Target(backend).check(centre, normal(13, 37), compiled=compiled)


@pytest.mark.parametrize("name", ["nested splits that do not divide", "two launches"])
def test_a_schedule_works_on_symbolic_extents(name):
    compiled = treadle.jit(centre, dynamic=True).with_schedule(SCHEDULES[name])
    for shape in [(13, 37), (1, 1), (6, 8), (0, 3)]:
        Target("cpu").check(centre, normal(*shape), compiled=compiled)


def test_no_step_is_needed_whichever_axes_are_reduced():
    def columns(x):
        return x.sum(0), x.max((0, 2))

    compiled = treadle.jit(columns, dynamic=True).with_schedule([])
    Target("cpu").check(columns, normal(4, 5, 6), compiled=compiled)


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
        ([Inline("reduce0")], "it is a reduction"),
        ([RFactor("out", [], "p")], "no reduction"),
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


def test_a_factor_may_come_from_numpy_but_a_name_may_not_be_empty():
    assert type(Split("out", "i0", np.int64(2), "a", "b").factor) is int
    with pytest.raises(ScheduleError, match="the outer of split must be named"):
        Split("out", "i0", 2, "", "b")


def test_values_keep_their_identity_through_staging_and_inlining():
    plain = treadle.jit(lambda x: np.exp(x).sum() * 2).schedule(normal(5))
    before, text = dict(plain.group.values), str(plain)
    plain.apply(StageValue("copy", "%1"), Inline("copy"))
    assert str(plain) == text
    for name, value in plain.group.values.items():
        assert value is before[name] is value.node.output(value.index)


def test_a_symbolic_axis_cannot_be_unrolled():
    with pytest.raises(ScheduleError, match="extent rows is not constant"):
        schedule(Size("rows")).apply(Unroll("out", "i0"))


def test_propagate_follows_an_axis_that_goes_by_another_name():
    result = schedule().apply(
        Split("out", "i0", 2, "a", "b"), Split("out", "i1", 2, "c", "d"), Propagate("out")
    )
    assert result.axes("reduce0") == {"a": 4, "b": 2, "c": 4, "d": 2}
    assert result.apply(Propagate("reduce0"), Propagate("out")).notes == []


def test_propagate_says_where_it_stopped():
    result = schedule().apply(Merge("out", ["i0", "i1"], "all"), Propagate("out"))
    assert result.axes("reduce0") == {"i0": 8, "r0": 8}
    (note,) = result.notes
    assert "stage 'reduce0'" in note
    assert "axis 'r0'" in note


def test_propagate_factors_the_other_reductions():
    def both(x):
        return x.sum(1), x.max(1)

    result = treadle.jit(both).schedule(x := normal(5, 37))
    result.apply(Split("reduce0", "r0", 8, "a", "b"), RFactor("reduce0", ["b"], "p"))
    result.apply(Propagate("reduce0"))
    assert result.axes("p.reduce1") == result.axes("p") == {"i0": 5, "a": 5, "b": 8}
    Target("cpu").check(both, x, compiled=treadle.jit(both).with_schedule(result))


def test_an_illegal_step_changes_nothing():
    result = schedule().apply(Unroll("out", "i0"))
    before = str(result)
    with pytest.raises(ScheduleError):
        result.apply(Merge("out", ["i1", "i0"], "all"))
    assert (str(result), len(result.steps)) == (before, 1)


def test_the_loop_nests_print():
    result = treadle.jit(centre, dynamic={"x": 0}).schedule(normal(3, 37))
    result.apply(*SCHEDULES["threads and lanes combine"])
    assert str(result).splitlines()[-9:] == [
        "stage out (global):",
        "  for i0 < n0_0:  # group",
        "    stage reduce0 (private):",
        "      for step < 4:  # reduced",
        "        for thread < 3:  # reduced, thread.x",
        "          for lane < 4:  # reduced, vector",
        "            %1",
        "    for i1 < 37:",
        "      %4",
    ]


def test_a_scheduled_function_returns_whatever_the_plain_one_does():
    def several(x, w):
        y = x @ w + np.float32([2])
        return y, x, y, x.T

    compiled = treadle.jit(several).with_schedule([Bind("reduce0", "r0", "thread.x")])
    Target("cpu").check(several, normal(3, 5), normal(5, 4), compiled=compiled)


def test_steps_are_part_of_the_key():
    plain, x = treadle.jit(centre), normal(13, 37)
    keys = {plain.with_schedule(steps).lower(x).key for steps in SCHEDULES.values()}
    assert len(keys - {None, plain.lower(x).key}) == len(SCHEDULES)


def test_a_step_that_does_not_fit_the_arguments_is_refused_by_name():
    with pytest.raises(ScheduleError, match="no axis 'i1'"):
        treadle.jit(np.exp).with_schedule([Unroll("out", "i1")])(normal(4))
