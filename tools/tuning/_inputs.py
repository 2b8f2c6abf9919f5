"""Make up inputs for a group: indices in range, and floats of the kinds that functions take."""

from collections.abc import Iterator, Mapping

import numpy as np

from treadle.ir import Array, Gather, Graph, Scatter, Size, Value, evaluate_index

_INTEGERS = 100  # how many values those that index nothing take


def made_up(graph: Graph, sizes: Mapping[Size, int]) -> Iterator[tuple[Array, ...]]:
    """Sets of inputs, each tamer than the last. The same group always gets the same ones."""
    indexing = (node for node in graph.nodes if isinstance(node, Gather | Scatter))
    extents = [evaluate_index(node.inputs[0].shape[node.axis], sizes) for node in indexing]
    wide, random = (0, max(1, min(extents, default=_INTEGERS))), np.random.default_rng(0)

    def draw(value: Value, signed: bool, low: int, high: int) -> Array:
        shape, dtype = [evaluate_index(extent, sizes) for extent in value.shape], value.dtype.numpy
        if value.dtype.kind == "f":
            floats = np.asarray(random.standard_normal(shape, np.float32))
            return np.asarray(floats if signed else np.abs(floats) / 4 + 0.01, dtype)
        high = min(high, 2 if value.dtype.kind == "b" else np.iinfo(dtype).max)
        return np.asarray(random.integers(low, high, shape), dtype)

    kinds = (True, wide), (True, (0, 2)), (False, wide), (False, (1, 2)), (False, (0, 1))
    for signed, integers in kinds:
        yield tuple(draw(value, signed, *integers) for value in graph.inputs)
