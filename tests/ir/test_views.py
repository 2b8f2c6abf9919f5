"""What passes can ask about views."""

from treadle import ops
from treadle.ir import Constant, DType, Graph, Input, Op, TensorType, Var, count_divisions, minimum
from treadle.schedule import Element

X = Input(TensorType(DType.FLOAT32, (3, 4))).output()


def test_a_constant_is_behind_a_broadcast_but_not_behind_padding():
    one = ops.constant(1.0)
    ones = ops.transpose(ops.broadcast_to(one, (3, 4)), (1, 0))
    assert Constant.behind(ones) is one.node
    assert Constant.behind(ops.pad(ones, [(0, 1), (0, 0)])) is None
    assert Constant.behind(X) is None


def test_an_element_skips_views_as_far_as_a_mask():
    padded = ops.pad(X, [(0, 1), (0, 0)])
    flipped = ops.flip(ops.transpose(padded, (1, 0)), [0])
    assert Element(flipped, (0, 2)).skip_views() == Element(padded, (2, 3))


def test_only_long_unread_axes_are_broadcast():
    view = ops.broadcast_to(X, (5, 1, 3, 4)).node
    assert view.broadcast_axes == view.axes[:1]


def test_the_graph_of_a_node_takes_each_operand_once():
    y = ops.elementwise(Op.EXP, X)
    square = ops.elementwise(Op.MUL, y, y).node
    assert (Graph.of(square).inputs, Graph.of(square).nodes) == ((y,), (square,))


def test_a_minimum_counts_as_two_divisions():
    i = Var(100)
    assert count_divisions((i + 1, i // 7, i % 7, minimum(i, 5))) == 4
