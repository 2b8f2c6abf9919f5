"""The channels-last pass keeps each axis in its place (hidet #444 and TVM #11337)."""

import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from targets import Target, normal, softmax
from windows import conv, max_pool

import treadle
from treadle.ir import Map, View, format_graph
from treadle.ops import Convolution
from treadle.pipeline import digest

PASSES = ["decompose", "channels-last"]


def rewritten(function, *arguments, passes=PASSES):
    """The graph after these passes, once it has been checked against NumPy."""
    pipeline = {"passes": passes, "remove": ["direct-convolution"]}  # so that a lone layer moves
    compiled = treadle.jit(function, backend="reference", pipeline=pipeline)
    Target("reference").check(function, *arguments, compiled=compiled)
    return compiled.lower(*arguments).graph


def permutation(value):
    """Which axis of the value each axis of its storage is."""
    view = value.node
    return [view.axes.index(index) if index != 0 else None for index in view.indices]


@pytest.mark.parametrize("swapped", [False, True])
def test_a_bias_of_lower_rank_leaves_the_result_channels_last(swapped):
    def biased(x, w, b):
        return b + conv(x, w) if swapped else conv(x, w) + b

    graph = rewritten(biased, normal(1, 2, 64, 64), normal(256, 2, 1, 1), normal(256, 1, 1))
    (result,) = graph.outputs
    assert isinstance(result.node.source.node, Map)
    assert result.node.source.shape == (1, 64, 64, 256)
    assert permutation(result) == [None, 2, 3, 1]  # an axis of 1 has no variable


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (3, 3, 3, 3)])
@pytest.mark.parametrize("rank", range(5))
def test_every_rank_order_and_broadcast_of_an_operand_keeps_its_values(shape, rank):
    x, w = normal(*shape), normal(shape[1], shape[1], 1, 1)
    for kept, order in itertools.product(itertools.product([0, 1], repeat=rank), [1, -1]):
        b = normal(*(n if keep else 1 for n, keep in zip(shape[4 - rank :], kept, strict=True)))
        graph = rewritten(lambda x, w, b, k=order: np.subtract(*[conv(x, w), b][::k]), x, w, b)
        assert permutation(graph.outputs[0]) == [0, 2, 3, 1]


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (3, 3, 3, 3)])
def test_an_operand_of_each_rank_meets_the_right_axis(device, shape):
    def function(x, w, *operands):
        y = conv(x, w)
        for b in operands:
            y = (b - y) - b / 2  # in either order
        return y

    operands = [normal(3, 1, 1), *(normal(*shape[4 - rank :], seed=1) for rank in range(5))]
    device.check(function, normal(*shape), normal(3, 3, 1, 1), *operands)


AXES = strategies.lists(strategies.integers(0, 3), unique=True).map(tuple)
STEPS = strategies.one_of(
    strategies.tuples(
        strategies.integers(0, 5), strategies.integers(0, 31), strategies.booleans()
    ).map(lambda drawn: lambda y: combined(y, *drawn)),
    strategies.permutations(range(4)).map(lambda order: lambda y: y.transpose(order)),
    AXES.map(lambda axes: lambda y: y - y.mean(axes, keepdims=True)),
    AXES.map(lambda axes: lambda y: y.max(axes, keepdims=True)),
    strategies.integers(0, 3).flatmap(
        lambda axis: strategies.sampled_from(
            [
                lambda y: softmax(y, axis),
                lambda y: np.cumsum(y, axis),
                lambda y: np.concatenate([y, -y], axis),
                lambda y: np.take(y, [0, -1, 0], axis),
                lambda y: y + y.argmax(axis, keepdims=True).astype(y.dtype),
                lambda y: y + y.argmax().astype(y.dtype),
                lambda y: y.reshape(y.shape[0], -1, *y.shape[2:][::-1]),
                lambda y: conv(y, normal(3, y.shape[1], 2, 2).astype(y.dtype), pad=1),
            ]
        )
    ),
)


def combined(y, rank, pattern, first):
    """An operand of some rank, repeated along the axes that the bits of `pattern` choose."""
    shape = [1 if pattern >> k & 1 else n for k, n in enumerate((2, *y.shape)[5 - rank :])]
    other = normal(*shape)
    result = other - y if first else y - other
    return result.sum(0) if rank == 5 else result


@pytest.mark.slow
@hypothesis.settings(max_examples=100, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    strategies.sampled_from([(2, 3, 5, 7), (3, 3, 3, 3)]), strategies.lists(STEPS, max_size=5)
)
def test_random_regions_keep_their_values_and_a_second_run_changes_nothing(shape, steps):
    def program(x, w):
        y = conv(x, w)
        for step in steps:
            y = step(y)
        return y

    arguments = normal(*shape), normal(3, 3, 1, 1)
    once = rewritten(program, *arguments)
    assert digest(rewritten(program, *arguments, passes=[*PASSES, "channels-last"])) == digest(once)


def test_running_it_twice_equals_running_it_once(device):
    def shifted(x, w):
        return conv(x, w) + np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1)

    twice = device.options(insert=[{"pass": "channels-last", "after": "channels-last"}])
    arguments = normal(1, 4, 4, 4), normal(4, 4, 1, 1)
    device.check(shifted, *arguments, compiled=treadle.jit(shifted, **twice))


def test_a_region_converts_only_at_its_edges():
    def network(x, w, v):
        y = np.maximum(conv(x * 2, w, pad=1), 0)
        y = (y - y.mean((2, 3), keepdims=True)) / np.sqrt(y.var((2, 3), keepdims=True) + 1)
        small = max_pool(y, 2)
        doubled = np.take(np.take(small, np.arange(10) // 2, 2), np.arange(14) // 2, 3)
        return conv(softmax(np.concatenate([y, doubled], 1), 1), v)

    graph = rewritten(network, normal(2, 3, 10, 14), normal(6, 3, 3, 3), normal(9, 12, 1, 1))
    for node in graph.nodes:
        shape = node.types[0].shape
        if not isinstance(node, View) and len(shape) == 4:
            assert shape[-1] in (1, 3, 6, 12, 9), format_graph(graph)


def test_transposes_around_convolutions_cancel():
    def channels_last_by_hand(x, w):
        for _ in range(2):
            x = np.tanh(conv(x.transpose(0, 3, 1, 2), w).transpose(0, 2, 3, 1))
        return x

    graph = rewritten(channels_last_by_hand, normal(2, 5, 7, 3), normal(3, 3, 2, 2))
    assert [type(node) for node in graph.nodes] == [Convolution, Map] * 2
