"""A large table that is only reduced is computed in blocks, and never stored."""

import numpy as np
import pytest
from targets import Target, normal

import treadle
from treadle.ir import Loop

SMALL_BLOCKS = {"options": {"fuse": {"max_square": 8000}}}


def distances(p, q):
    return ((p[:, None] - q) ** 2).sum(-1)


def nearest(p, q):
    return distances(p, q).argmin(1)


def both_ways(p, q):
    d = distances(p, q)
    return d.min(0), d.min(1), d.argmin(1)


def softmax_weighted(p, q):
    d = -distances(p, q)
    peak = d.max(1, keepdims=True)
    weights = np.exp(d - peak)
    return weights @ q / weights.sum(1, keepdims=True), peak


def closest_pair(p, q):
    d = distances(p, q)
    return np.where(d > 0.5, d, np.inf).argmin(), d.mean()


def expanded(p, q):
    return ((q * q).sum(1) - 2 * p @ q.T).argmin(1)


def under_the_greatest(p, q):
    d = distances(p, q)
    return (d / d.max(1).max()).cumsum(1).max(1)


def close_pairs(p, q):
    return np.triu(distances(p, q) < 1, 1).sum()


def spread(p, q):
    d = distances(np.tile(p, (2, 1)), q) + 100  # enough elements for a variance in one pass
    return d.mean(), d.std(ddof=1000)


LOOPS = {nearest: 1, both_ways: 2, softmax_weighted: 1, closest_pair: 1, expanded: 1}
LOOPS |= {close_pairs: 1, under_the_greatest: 2, spread: 1}


def loops_of(lowered):
    return sum(isinstance(node, Loop) for node in lowered.graph.nodes)


@pytest.mark.parametrize(
    "function", [pytest.param(f, marks=[pytest.mark.slow] * (f is not nearest)) for f in LOOPS]
)
def test_blocks_give_the_same_results(function):
    p, q = normal(203, 3), normal(171, 3, seed=1)
    compiled = treadle.jit(function, pipeline=SMALL_BLOCKS)
    Target("cpu").check(function, p, q, compiled=compiled)
    assert loops_of(compiled.lower(p, q)) == LOOPS[function]


@pytest.mark.slow
def test_blocks_of_a_symbolic_size(device):
    pipeline = {"extends": device.pipeline or "default"}
    compiled = treadle.jit(
        nearest, backend=device.backend, pipeline=pipeline, dynamic={"p": 0, "q": 0}
    )
    for rows, columns in ((300, 41), (7, 70), (0, 5)):
        p, q = normal(rows, 3), normal(columns, 3, seed=1)
        device.check(nearest, p, q, compiled=compiled)
    assert loops_of(compiled.lower(normal(300, 3), q)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", ["default", "gpu-schedules"])
@pytest.mark.parametrize(
    ("function", "coordinates"), [(nearest, 64), (softmax_weighted, 3), (close_pairs, 3)]
)
def test_a_hundred_thousand_points_need_little_memory(function, coordinates, pipeline):
    points = np.empty((10**5, coordinates), np.float32)
    plan = treadle.jit(function, pipeline=pipeline).lower(points, points.copy()).plan
    assert sum(slot.nbytes for slot in plan.slots) < 3e8


def test_a_square_that_is_returned_or_often_read_is_stored():
    def returned(p, q):
        d = distances(p, q)
        return d, d.min(1)

    def iterated(p, q):
        d, v = distances(p, q), q[:, 0]
        for _ in range(4):
            v = (d * v).max(1)
        return v

    for function in (returned, iterated):
        lowered = treadle.jit(function, pipeline=SMALL_BLOCKS).lower(normal(99, 3), normal(99, 3))
        assert loops_of(lowered) == 0
