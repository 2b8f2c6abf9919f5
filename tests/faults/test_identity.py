"""An output is one object at every rank, and no cycle keeps it alive (TVM #9829 and #10540).

The conformance suite checks that device buffers are freed, and `schedule/test_tensorize.py` that a
reduction of rank 0 tensorizes, on every backend.
"""

import gc
import weakref

import numpy as np
import pytest

import treadle
from treadle import ops
from treadle.ir import DType, Graph, Input, Map, Op, Reduce, TensorType


def argument(*shape):
    return Input(TensorType(DType.FLOAT32, shape)).output()


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_an_output_is_the_same_object_each_time(shape):
    node = Map(Op.NEG, (argument(*shape),))
    assert node.output(0) is node.output(0)


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=["rank 0", "rank 1"])
def test_identity_survives_replacing_a_tensor(shape):
    x, kept, other = argument(*shape), argument(*shape), argument(*shape)
    mean, variance, _ = Reduce(ops.Welford(), (x,), (len(shape) - 1,)).outputs
    untouched = ops.reduce(ops.Fold(Op.ADD), kept, [len(shape) - 1])
    graph = Graph((x, kept), (mean, variance, Map(Op.ADD, (mean, mean)).output(), untouched))
    new_mean, new_variance, twice, same = graph.rewrite(lambda node: None, [other, kept]).outputs
    assert same is untouched
    assert new_mean is not mean
    assert new_mean.node.inputs[0] is other
    assert new_variance is new_mean.node.output(1)
    assert all(operand is new_mean for operand in twice.node.inputs)


def test_identity_survives_inlining():
    def centred(x):
        total = treadle.jit(lambda x: x.sum())(x)
        return total, total * total

    total, square = treadle.jit(centred, backend="reference").lower(np.ones(3)).graph.outputs
    assert total.shape == ()
    assert total is total.node.output(0)
    assert all(operand is total for operand in square.node.inputs)


def test_equal_looking_nodes_are_distinct():
    assert len({argument(2).node, argument(2).node}) == 2


def test_a_dropped_graph_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        x = argument(3)
        graph = Graph((x,), (ops.mean(x, [0]),))
        watched = [weakref.ref(node) for node in graph.nodes]
        del graph, x
        assert [ref() for ref in watched] == [None] * len(watched)
    finally:
        gc.enable()


def test_two_calls_of_one_kernel_have_distinct_outputs(device):
    @treadle.kernel
    def doubled(k, x):
        y = k.output(x.dtype, ())
        k.store(y[()], k.load(x[()]) * 2)
        return y

    compiled = device.jit(lambda a, b: (doubled(a), doubled(b), doubled(a)))
    found = compiled(np.array(1, np.int32), np.array(5, np.int32))
    assert found == (2, 10, 2)
    assert not np.shares_memory(found[0], found[2])
