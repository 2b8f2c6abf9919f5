import numpy as np
import pytest
from by_hand import dot8
from targets import normal

import treadle
from treadle import IRError, ScheduleError
from treadle.ir import Op, apply, format_kernel
from treadle.schedule import Bind, Merge, Reorder, Split, Tensorize, Unroll


@treadle.intrinsic(np.matmul, normal(2, 3), normal(3, 4))
def product234(k, a, b):
    y = k.output(a.dtype, (2, 4))
    with k.loop(3) as r, k.loop(2) as i, k.loop(4) as j:
        k.store(y[i, j], apply(Op.FMA, k.load(a[i, r]), k.load(b[r, j]), k.load(y[i, j])))
    return y


@treadle.intrinsic(lambda x: x * 2, normal(4))
def double4(k, x):
    y = k.output(x.dtype, x.shape)
    with k.loop(4) as i:
        k.store(y[i], k.load(x[i]) + k.load(x[i]))
    return y


def dot(a, b):
    return (np.abs(a) * b[::-1]).sum()


DOT = [Split("reduce0", "r0", 8, "a", "b"), Tensorize("reduce0", "b", dot8)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_reduction_of_rank_0(target, dynamic):
    compiled = target.jit(dot, dynamic=dynamic).with_schedule(DOT)
    for length in (8, 70):
        target.check(dot, normal(length), normal(length, seed=1), compiled=compiled)


def test_the_intrinsic_is_what_runs():
    """It adds pairwise, so these terms cancel; in a loop, the ones would be lost."""
    x, ones = np.float32([1e8, 1, 1, 1, -1e8, 0, 0, 0]), np.ones(8, np.float32)
    plain = treadle.jit(lambda a, b: (a * b).sum())
    assert plain.with_schedule([])(x, ones) == 0
    assert plain.with_schedule([Tensorize("reduce0", "r0", dot8)])(x, ones) == 3


def tiled(*order):
    return [
        Split("reduce0", "i0", 2, "rows", "i"),
        Split("reduce0", "i1", 4, "columns", "j"),
        Split("reduce0", "r0", 3, "depth", "k"),
        Reorder("reduce0", ["rows", "columns", "depth", *order]),
        Bind("reduce0", "rows", "group"),
        Bind("reduce0", "columns", "thread.x"),
        Tensorize("reduce0", order[0], product234),
    ]


@pytest.mark.parametrize("order", ["ijk", "kij"])
def test_a_tile_of_a_product_with_ragged_edges(target, order):
    compiled = target.jit(np.matmul).with_schedule(tiled(*order))
    target.check(np.matmul, normal(7, 11), normal(11, 13), compiled=compiled)


def test_an_elementwise_stage(target):
    def function(x):
        return np.exp(x.T) * 2

    steps = [Split("out", "i1", 4, "a", "b"), Bind("out", "a", "thread.x")]
    compiled = target.jit(function).with_schedule([*steps, Tensorize("out", "b", double4)])
    target.check(function, normal(10, 3), compiled=compiled)


def test_tiles_that_divide_need_no_other_loops():
    compiled = treadle.jit(dot).with_schedule(DOT)
    whole, ragged = (compiled.lower(normal(n), normal(n)).kernels[0].ir for n in (64, 65))
    assert ("if " in format_kernel(whole), "if " in format_kernel(ragged)) == (False, True)


@pytest.mark.parametrize(
    ("function", "steps", "message"),
    [
        (
            lambda x: (x * x).sum(1),
            [Tensorize("reduce0", "i0", dot8)],
            r"'i0'.*kept extents are \(2,\)",
        ),
        (
            lambda x: (x + x).sum(1),
            [Tensorize("reduce0", "r0", dot8)],
            "'r0'.*'add' where it has 'mul'",
        ),
        (lambda x: (x * x).max(1), [Tensorize("reduce0", "r0", dot8)], "'r0'.*reduction by max"),
        (lambda x: x[0, :4] * 3, [Tensorize("out", "i0", double4)], "'i0'.*constant 3"),
        (
            lambda x: np.square(x.astype(float)).sum(1),
            [Tensorize("reduce0", "r0", dot8)],
            "'r0'.*float64 where it takes float32",
        ),
        (
            lambda x: (x * x).sum(1),
            [Unroll("reduce0", "r0"), Tensorize("reduce0", "r0", dot8)],
            "'r0'.*marked unroll",
        ),
        (
            lambda x: (x * x).sum(1),
            [Tensorize("reduce0", "r0", dot8), Reorder("reduce0", ["r0", "i0"])],
            "'r0'.*part of an intrinsic",
        ),
        (
            lambda x: np.square(x[:, :4, None] + x[0, :3]).sum(2),
            [Tensorize("reduce0", "i0", product234)],
            "operand 1 changes along axis 'i0'",
        ),
        (
            lambda x: x[:, :5] * 2,
            [
                Split("out", "i1", 3, "a", "b"),
                Merge("out", ["i0", "a", "b"], "c"),
                Split("out", "c", 4, "d", "e"),
                Tensorize("out", "e", double4),
            ],
            "'e'.*a merge lies",
        ),
    ],
)
def test_a_nest_that_does_not_match_is_refused_by_axis(function, steps, message):
    with pytest.raises(ScheduleError, match=message):
        treadle.jit(function).with_schedule(steps).lower(normal(2, 8))


def first_element(k, x):
    y = k.output(x.dtype, ())
    k.store(y[()], k.load(x[0]))
    return y


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (np.sum, "disagrees with its definition"),
        (np.exp, r"gives float32\(\), but its definition gives float32\(4,\)"),
        (np.mean, "has a reduce inside"),
    ],
)
def test_an_intrinsic_that_is_not_its_definition_is_refused(definition, message):
    with pytest.raises(IRError, match=message):
        treadle.intrinsic(definition, normal(4))(first_element)
