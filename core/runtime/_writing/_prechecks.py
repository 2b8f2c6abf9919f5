"""Tell on the host that a call cannot fail, so that it need not save what it overwrites.

That is possible if only indices can make it fail, and they are arguments, as in `x[rows] = y`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle.ir import Gather, Index, Map, Op, Scatter, Value, View, evaluate_index, nonnegative
from treadle.runtime._compiling._compiler import Request
from treadle.runtime._memory._arrays import Argument
from treadle.runtime._writing._forms import failing_nodes

_FEW = 1 << 13  # elements, which are saved in less time than NumPy takes to look at any indices


class Bound(NamedTuple):
    """An argument whose elements index an axis of this extent."""

    argument: int
    extent: Index


def index_bounds(request: Request) -> list[Bound] | None:
    """All that a call needs to succeed. None if the host cannot tell, or would gain nothing."""
    inputs = (v for k, v in enumerate(request.graph.inputs) if k not in request.weights.arrays)
    arguments = {value: k for k, value in enumerate(inputs)}
    bounds, is_large = list[Bound](), False
    for node in failing_nodes(request.graph):
        if not isinstance(node, Gather | Scatter):
            return None
        if (argument := arguments.get(_origin(node.indices))) is None:
            return None
        indexed = node.base if isinstance(node, Scatter) else node.table
        bounds.append(Bound(argument, indexed.shape[node.axis]))
        moved = node.updates if isinstance(node, Scatter) else node.output()
        is_large |= not nonnegative(_FEW - moved.type.size)
    return [*dict.fromkeys(bounds)] if is_large else None


def _origin(indices: Value) -> Value:
    """A value that has every number that the indices have."""
    while True:
        node = indices.node
        is_widened = (
            isinstance(node, Map)
            and node.op is Op.CAST
            and node.inputs[0].dtype.kind in "iu"
            and np.can_cast(node.inputs[0].dtype.numpy, indices.dtype.numpy)
        )
        if not (is_widened or (isinstance(node, View) and not node.mask)):
            return indices
        indices = node.inputs[0]


def are_in_range(
    bounds: Sequence[Bound], request: Request, arguments: Sequence[Argument], sizes: Sequence[int]
) -> bool:
    known = dict(zip(request.graph.sizes, sizes, strict=True))
    for argument, extent in bounds:
        if type(indices := arguments[argument]) is not np.ndarray or not indices.size:
            return False
        length = evaluate_index(extent, known)
        # As unsigned numbers, negative ones are the greatest. So mostly one pass is enough.
        unsigned = indices.view(indices.dtype.str.replace("i", "u"))
        if int(unsigned.max()) < min(length, 1 << 8 * indices.itemsize - 1):
            continue
        if int(indices.min()) < -length or int(indices.max()) >= length:
            return False
    return True
