import gc
import weakref

import numpy as np
import pytest

import treadle
from treadle import IRError, ops
from treadle.ir import (
    DType,
    Graph,
    Input,
    Map,
    Op,
    Reduce,
    Size,
    TensorType,
    format_graph,
    parse_graph,
)
from treadle.ir._verify import verify_graph
from treadle.pipeline import digest


def argument(*shape, dtype=DType.FLOAT32):
    return Input(TensorType(dtype, shape)).output()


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


def test_nothing_recurses_over_depth():
    x = y = argument(2)
    for _ in range(10_000):
        y = Map(Op.NEG, (y,)).output()
    graph = Graph((x,), (y,))
    verify_graph(graph)
    assert len(repr(y.node)) < 200
    assert digest(graph.rewrite(lambda node: None, [argument(2)])) == digest(graph)
    assert digest(parse_graph(format_graph(graph))) == digest(graph)
    assert graph.evaluate([np.float32([1, 2])], {})[0].tolist() == [1, 2]


def test_a_graph_prints_with_its_symbolic_types():
    n = Size("rows")
    x = argument(n, 4)
    total = ops.reduce(ops.Fold(Op.ADD), ops.elementwise(Op.EXP, x), [1])
    assert format_graph(Graph((x,), (total,), (n,))).splitlines() == [
        "version 1",
        "size rows",
        "graph(%0: float32(rows, 4)) {",
        "  %1: float32(rows, 4) = exp(%0)",
        "  %2: float32(rows) = reduce(%1, reducer=fold(add), axes=[1])",
        "  return %2",
        "}",
    ]


def test_ill_typed_nodes_cannot_be_made():
    with pytest.raises(IRError, match="one shape"):
        Map(Op.ADD, (argument(2), argument(3)))
    with pytest.raises(IRError, match="cannot take float32, int32"):
        Map(Op.ADD, (argument(2), argument(2, dtype=DType.INT32)))


def test_the_verifier_refuses_an_open_graph():
    with pytest.raises(IRError, match="does not list"):
        verify_graph(Graph((), (argument(2),)))
    x = argument(Size("n"))
    with pytest.raises(IRError, match="size 'n'"):
        verify_graph(Graph((x,), (Map(Op.NEG, (x,)).output(),)))


def test_a_rewrite_may_not_change_a_type():
    x = argument(2)
    with pytest.raises(IRError, match=r"replaced by type float32\(3,\)"):
        Graph((x,), (Map(Op.NEG, (x,)).output(),)).rewrite(lambda node: argument(3))
