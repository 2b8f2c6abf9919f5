import numpy as np
import pytest

from treadle import IRError, ops
from treadle.ir import (
    DType,
    Graph,
    Input,
    Map,
    Op,
    Size,
    TensorType,
    format_graph,
    parse_graph,
)
from treadle.ir._verify import verify_graph
from treadle.pipeline import digest


def argument(*shape, dtype=DType.FLOAT32):
    return Input(TensorType(dtype, shape)).output()


def test_nothing_recurses_over_depth():
    x = y = argument(2)
    for _ in range(2000):  # twice the depth to which Python recurses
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
