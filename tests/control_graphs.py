"""Small graphs with loops, for the tests of control flow."""

from treadle import ops
from treadle.ir import DType, Graph, Input, Op, Size, TensorType


def graph_of(build, *arrays, open_rows=False):
    """With `open_rows`, the first axis of the first array is a size."""
    sizes = (Size("n"),) if open_rows else ()
    shapes = [array.shape for array in arrays]
    shapes[0] = (*sizes, *shapes[0][len(sizes) :])
    pairs = zip(arrays, shapes, strict=True)
    inputs = tuple(Input(TensorType(DType.of(a.dtype), shape)).output() for a, shape in pairs)
    return Graph(inputs, tuple(build(*inputs)), sizes)


def row(x, position):
    return ops.view(x, x.shape[1:], lambda axes: (position, *axes))


def total(x):
    return ops.reduce(ops.Fold(Op.ADD), x, range(len(x.shape)))


def recurrence(x, w):
    def step(t, hidden):
        hidden = ops.elementwise(Op.TANH, ops.add(row(x, t), ops.matmul(hidden, w)))
        return hidden, hidden

    zeros = ops.broadcast_to(ops.constant(0, x.dtype), x.shape[1:])
    return ops.loop(step, [zeros], trips=x.shape[0])
