"""Short ways to build the scalar loops that the `sequential` scheduler takes."""

from treadle import ops
from treadle.ir import (
    DeviceClass,
    DType,
    Gather,
    Graph,
    Input,
    Op,
    Size,
    TensorType,
    Traits,
    at_most,
    require,
)

CPU, GPU = (Traits(device_class=kind) for kind in (DeviceClass.CPU, DeviceClass.GPU))


def graph_of(build, *arrays, open_extent=None):
    """Every axis of length `open_extent` gets one size."""
    n = Size("n")
    shapes = [tuple(n if e == open_extent else e for e in array.shape) for array in arrays]
    pairs = zip(arrays, shapes, strict=True)
    inputs = tuple(Input(TensorType(DType.of(a.dtype), shape)).output() for a, shape in pairs)
    return Graph(inputs, tuple(build(*inputs)), () if open_extent is None else (n,))


def item(x, *at):
    return ops.view(x, x.shape[len(at) :], lambda axes: (*at, *axes))


def put(x, value, *at):
    return ops.update(x, value, lambda axes: (*at, *axes))


def span(x, start, length, *at):
    return ops.view(x, [length], lambda axes: (*at, start + axes[0]))


def total(x, axis=0):
    return ops.reduce(ops.Fold(Op.ADD), x, [axis])


def sparse_product(starts, columns, values, x):
    def each_row(i):
        start, end = (ops.run_time_size(item(starts, k)) for k in (i, i + 1))
        require(at_most(start, end) + at_most(end, values.shape[0]), "a row is out of range")
        picked = Gather(x, span(columns, start, end - start), 0).output()
        return [total(ops.multiply(span(values, start, end - start), picked))]

    return ops.loop(each_row, [], trips=starts.shape[0] - 1)
