"""After a call has failed on an index, find the input that holds it."""

import numpy as np

from treadle._errors import InputError
from treadle.ir import Constant, Gather, Graph, Input, Iota, Map, View, evaluate_index
from treadle.runtime._compiling._compiler import Request


def stray_index(request: Request) -> InputError | None:
    """An error that names the input. Only indices that are cheap to compute are searched."""
    graph = request.graph
    sizes = dict(zip(graph.sizes, request.sizes, strict=True))
    for gather in (node for node in graph.nodes if isinstance(node, Gather)):
        cone = Graph((), (gather.indices,)).nodes
        names = [repr(n.label) for n in cone if isinstance(n, Input) and not n.fixed]
        if not names or not all(isinstance(n, Input | Constant | Iota | Map | View) for n in cone):
            continue
        (indices,) = request.evaluate(Graph(graph.inputs, (gather.indices,), graph.sizes))
        extent = evaluate_index(gather.table.shape[gather.axis], sizes)
        if (stray := np.extract((indices < -extent) | (indices >= extent), indices)).size:
            return InputError(
                f"index {stray[0]}, from input {' and '.join(names)}, is out of range for an axis"
                f" of length {extent}"
            )
    return None
