"""Give graph passes the values of weights, and record which ones they have read."""

import hashlib
from collections.abc import Mapping

import attrs
import numpy as np

from treadle._errors import IRError, UnsupportedError
from treadle.ir import Array, Graph, Input, Value, fixed_values
from treadle.ir._graphs._host_call import holds_host_call


@attrs.define
class WeightReader:
    """The weights of one compile, by their position among the graph's inputs.

    No pass may change those positions, so they hold from the first pass to the last.
    """

    arrays: Mapping[int, Array] = attrs.Factory(dict)
    digests: dict[int, str] = attrs.field(factory=dict, init=False)
    """Of each weight that has been read, directly or through a value computed from it."""
    ran_host_call: bool = attrs.field(default=False, init=False)
    """Whether some value that was read came out of a host call."""

    def read(self, graph: Graph, value: Value) -> Array | None:
        """The answer of `Context.values` for a pass that was given `graph`."""
        cone = Graph(graph.inputs, (value,))
        if any(isinstance(node, Input) for node in cone.nodes):
            raise IRError(
                "it asked for the values of something that does not come from the graph's inputs."
                " For an input of a group's body, ask for the group's operand."
            )
        if value not in fixed_values(cone):
            return None
        used = {value, *(operand for node in cone.nodes for operand in node.inputs)}
        leaves = {k: leaf for k, leaf in enumerate(graph.inputs) if leaf in used}
        if not leaves.keys() <= self.arrays.keys():
            raise UnsupportedError(
                "it reads the values of weights, and IR text holds none. Run it on a model."
            )
        for position in leaves.keys() - self.digests.keys():
            self.digests[position] = digest_of_array(self.arrays[position])
        self.ran_host_call |= any(map(holds_host_call, cone.nodes))
        arrays = [np.asarray(self.arrays[k], leaf.dtype.numpy) for k, leaf in leaves.items()]
        (result,) = Graph(tuple(leaves.values()), (value,)).evaluate(arrays, {})
        view = np.asarray(result).view()
        view.flags.writeable = False
        return view


def digest_of_array(array: Array) -> str:
    """Of its elements. The graph's own hash covers the shape."""
    digest = hashlib.sha256(array.dtype.str.encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
